"""The caller's state: all that a plan needs to know about the program around a graph.

`Caller.capture` is the only step of planning that reads the Python stack, the frame that Dynamo is
compiling or the state of the thread, and the only one that installs Dynamo guards on them.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator

import torch
from torch import fx, nn

from amp_fx import compat
from amp_fx.passes.graph import autocast, examples, stack
from amp_fx.passes.graph.autocast import AutocastScope, Switches
from amp_fx.passes.graph.module_names import ModuleNames
from amp_fx.policy.hardware import Target, onednn_is_on


@dataclasses.dataclass(frozen=True)
class Caller:
    """The state around a graph, captured once so that the graph can be planned again later.

    It holds no frame and no input, but it keeps the model's modules alive.
    """

    autocast: AutocastScope
    modules: ModuleNames
    exit: stack.Exit
    is_dynamo_frame: bool  # False for a graph from torch.export or symbolic_trace
    is_outermost: bool  # the graph is of the function that the user compiled
    grad_enabled: bool
    inference_mode: bool
    autocast_switches: Switches
    onednn: bool  # torch.backends.mkldnn is available and enabled
    cpu: Target  # this machine's CPU, as far as oneDNN may use it
    freezing: bool  # Inductor's global settings of these two names
    fallback_random: bool

    @classmethod
    def capture(
        cls,
        gm: fx.GraphModule,
        *,
        root: object = None,
        running: nn.Module | None = None,
        target: Target | None = None,
    ) -> "Caller":
        """Read the state around `gm`, and make Dynamo compile again where that state differs.

        Args:
            gm: The graph, whose nodes have example values.
            root: The model that module names start from. Modules that call it are ignored.
            running: Outside Dynamo, the module that the graph's paths know as ``L['self']``.
            target: The `target` option, so that the state of its device is guarded too.
        """
        is_dynamo_frame = compat.frame_being_compiled() is not None
        if is_dynamo_frame:
            _install_guards(gm, target)
        return cls(
            autocast=autocast.current_scope(),
            modules=ModuleNames(gm, running, root),
            exit=stack.exit_of(gm) if is_dynamo_frame else stack.Exit(),
            is_dynamo_frame=is_dynamo_frame,
            is_outermost=stack.is_outermost_frame(),
            grad_enabled=torch.is_grad_enabled(),
            inference_mode=torch.is_inference_mode_enabled(),
            autocast_switches=autocast.current_switches(),
            onednn=onednn_is_on(),
            cpu=Target.of(torch.device("cpu")),
            freezing=compat.inductor_setting("freezing"),
            fallback_random=compat.inductor_setting("fallback_random"),
        )

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Put this thread in the captured state, which ops on example values depend on."""
        with contextlib.ExitStack() as modes:
            modes.enter_context(compat.without_modes())
            if torch.is_inference_mode_enabled() != self.inference_mode:
                modes.enter_context(torch.inference_mode(self.inference_mode))
            modes.enter_context(torch.set_grad_enabled(self.grad_enabled))
            modes.enter_context(autocast.switched_to(self.autocast_switches))
            yield


def _install_guards(gm: fx.GraphModule, target: Target | None) -> None:
    """Guard what Dynamo does not: it checks autocast's dtype only inside an enabled block."""
    compat.guard_on(autocast.inside_disabled_block, "inside autocast(enabled=False)")
    devices = {t.device.type for node in gm.graph.nodes for t in examples.tensors_of(node)}
    devices |= {target.device} if target else set()
    for device in sorted(devices.intersection(compat.autocast_devices())):
        compat.guard_on(functools.partial(torch.get_autocast_dtype, device), "autocast's dtype")
    if "cpu" in devices:
        compat.guard_on(onednn_is_on, "oneDNN is on")
