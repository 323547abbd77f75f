"""The backend that gets the rewritten graph, and how it is set up."""

from collections.abc import Sequence
from typing import Any

import torch

from amp_fx import compat, sources
from amp_fx.errors import OptionError
from amp_fx.options import Options
from amp_fx.passes import cpu, gpu, sliced_casts
from amp_fx.passes.plan import Plan
from amp_fx.passes.verify import verified
from amp_fx.policy import Role


def build(
    options: Options, plan: Plan, inputs: Sequence[Any]
) -> tuple[compat.Compiler, dict[str, Any]]:
    """The inner backend and its keywords, which are those that ``torch.compile`` would pass."""
    if options.inner == "inductor":
        try:
            return compat.inductor(options.mode, inductor_settings(options, plan, inputs)), {}
        except RuntimeError as error:  # a value of the wrong type
            raise OptionError(f"Inductor refuses an option: {error}.") from None
    keywords = {"mode": options.mode != "default" and options.mode, "options": options.inductor}
    return compat.lookup_backend(options.inner), {k: v for k, v in keywords.items() if v}


def inductor_settings(options: Options, plan: Plan, inputs: Sequence[Any]) -> dict[str, Any]:
    """The user's Inductor options, with the settings and graph passes that the plan needs."""
    from amp_fx.compat import lowering

    devices = {t.device for t in inputs if isinstance(t, torch.Tensor)}
    added = [cpu.additions(plan, options, inputs), gpu.additions(plan, options, devices)]
    added.append(sliced_casts.additions(plan))  # last, for the casts that no kernel absorbed
    settings = {name: value for each in added for name, value in each.settings.items()}
    settings |= {name.replace("-", "_"): value for name, value in options.inductor.items()}

    # Inductor (2.11 to 2.14) fuses a cast into its CPU flex_attention kernel, and then raises.
    has_flex = any(d.op == "flex_attention" and d.role is not Role.KEEP for d in plan.walk())
    if has_flex and all(device.type == "cpu" for device in devices):
        settings["epilogue_fusion"] = False

    stages = [stage for each in added for stage in each.stages]
    for hook in {stage.hook for stage in stages}:
        theirs = settings.get(hook) or lowering.setting(hook) or []
        ours = [stage for stage in stages if stage.hook == hook]
        settings[hook] = lowering.GraphPasses(
            theirs if isinstance(theirs, list | tuple) else [theirs],
            [verified([stage.run for stage in ours])],
            " ".join([sources.digest(), *(stage.key for stage in ours)]),
        )
    return settings
