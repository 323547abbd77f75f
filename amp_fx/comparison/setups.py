"""The setups that `compare` runs the batches in. Each call starts from the same state."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import fx, nn

from amp_fx import compat, library, timing
from amp_fx.backend import Backend
from amp_fx.comparison.attachments import Attachment
from amp_fx.comparison.workload import Workload
from amp_fx.compat import constants, frozen_weights
from amp_fx.errors import OptionError
from amp_fx.freezing import store
from amp_fx.library import losses
from amp_fx.library.calls import part_of
from amp_fx.observe import calls, dropout
from amp_fx.observe.metrics import error, relative_l2
from amp_fx.options import Freeze, Options

_MAX_WARM_UPS = 8  # passes over the batches


@dataclasses.dataclass(frozen=True)
class Setup:
    name: str
    options: Mapping[str, Any] | None = None  # amp_fx's, or None for eager mode
    autocast: torch.dtype | None = None  # with it, Inductor gets its part of `options` directly
    keywords: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # of `amp_fx.compile`

    @property
    def is_ours(self) -> bool:
        return self.options is not None and self.autocast is None

    @property
    def freezes(self) -> bool:
        return self.keywords.get("freeze", False)


@dataclasses.dataclass
class Step:
    """The workload, compiled for one setup."""

    work: Workload
    setup: Setup
    program: Callable[..., Any]
    stance: Mapping[str, Any]
    attachment: Attachment | None = None
    graphs: collections.Counter[Any] = dataclasses.field(default_factory=collections.Counter)
    generated: list[ModuleType] = dataclasses.field(default_factory=list)  # by Inductor

    @contextlib.contextmanager
    def ready(self) -> Iterator[None]:
        with contextlib.ExitStack() as blocks:
            blocks.enter_context(self.work.saved)
            blocks.enter_context(torch.compiler.set_stance(**self.stance))
            blocks.enter_context(compat.failing_at_recompile_limit())
            if self.setup.freezes and not self.setup.is_ours:
                blocks.enter_context(compat.freezing())
            if self.attachment:
                blocks.enter_context(self.attachment.applied())
            yield

    def measured(self, index: int, measure: Callable[[Callable[[], Any]], Any]) -> Any:
        """Return what `measure` makes of a function that runs one batch."""
        with self.ready():
            return measure(lambda: self.work.run(index, self.program, self.setup.autocast))

    def each(self, measure: Callable[[Callable[[], Any]], Any]) -> list[Any]:
        return [self.measured(index, measure) for index in range(len(self.work.batches))]

    def seconds(self) -> float:
        return sum(self.each(lambda run: timing.wall_seconds(run, self.work.device)))

    def warm_up(self) -> float:
        """Run the batches until they compile nothing, and return the seconds that compiles took."""
        earlier, passes = set(constants.generated_modules()), []
        try:
            for _ in range(_MAX_WARM_UPS):
                graphs = self.graphs.total()
                passes.append(self.seconds())
                if len(passes) > 1 and self.graphs.total() == graphs:
                    return max(sum(passes) - len(passes) * passes[-1], 0.0)
        finally:
            self.generated += [m for m in constants.generated_modules() if m not in earlier]
        raise OptionError(
            f"Dynamo compiles the model again in each of {_MAX_WARM_UPS} passes over the same "
            "inputs, so it cannot be timed. TORCH_LOGS=recompiles shows why."
        )

    def error(self, index: int) -> float:
        want, metric = self.work.reference(index), relative_l2 if self.work.trains else error
        return self.measured(index, lambda run: metric(run(), want))

    def weight_bytes(self) -> int:
        copies = [t for module in self.generated for t in constants.constants_of(module)]
        with self.ready():
            if self.attachment and self.setup.freezes:
                copies += store.packed_tensors(self.work.model)
            held = [t for t in self.work.weights() if not frozen_weights.is_freed(t)]
        return constants.stored_bytes([*held, *copies])


@contextlib.contextmanager
def compiled(
    work: Workload, setup: Setup, own: Backend, *, like_eager: bool = False
) -> Iterator[Step]:
    """Yield the step of a setup, which shares no graph with any other compile.

    With `like_eager`, dropout drops nothing and other random numbers are eager mode's.
    """
    if setup.options is None and not like_eager:
        yield Step(work, setup, work.model, {"stance": "force_eager"})
        return
    graphs = collections.Counter[Any]()
    backend = _backend(setup, own, graphs, like_eager)
    with compat.isolated(backend) as compile_:
        # Forcing a backend slows each call, and only a compiled part of the model needs it.
        stance = {"force_backend": backend} if _has_compiled_parts(work) else {}
        step = Step(work, setup, work.model, stance, graphs=graphs)
        if setup.is_ours and isinstance(work.model, nn.Module):
            attach = functools.partial(_attach, setup, compile_)
            step.attachment = Attachment(work.model, attach, keeps_aliases=setup.freezes)
        else:
            drops = setup.keywords.get("loss_only")
            program = _returning_loss(work.model) if drops else work.model
            step.program = compile_(program, dynamic=setup.keywords.get("dynamic"))
        try:
            yield step
        finally:
            for module in () if setup.is_ours else step.generated:
                constants.release_frozen(module)


def _backend(
    setup: Setup, own: Backend, graphs: collections.Counter[Any], like_eager: bool
) -> Callable[..., Any]:
    """Return a backend that counts each function's graphs. Dynamo may keep it, but no model."""
    parsed, given = Options.parse(setup.options or {}), setup.options
    if setup.is_ours and setup.freezes:  # a backend that is forced gets no options from `compile`
        frees = not setup.keywords.get("keep_weights", True)
        given = {**(given or {}), "freeze": Freeze.FREE_WEIGHTS if frees else Freeze.KEEP_WEIGHTS}
    more = {"fallback_random": True} if like_eager else {}

    def backend(gm: fx.GraphModule, inputs: Sequence[Any], options: Any = None) -> Any:
        frame = compat.frame_being_compiled()
        graphs[frame and frame[0]] += 1
        if like_eager:
            dropout.disable(gm)
        if given is None:
            return gm.forward
        if setup.autocast is not None:
            return compat.inductor_backend(parsed.mode, {**parsed.inductor, **more})(gm, inputs)
        options = {**(options or given), **(more if parsed.inner == "inductor" else {})}
        return own(gm, inputs, options=options)

    backend.__name__ = calls.BACKEND_NAME if setup.is_ours else setup.name
    return backend


def _has_compiled_parts(work: Workload) -> bool:
    return any(map(compat.is_compiled, work.saved.modules))


def _attach(setup: Setup, compile_: Callable[..., Any], model: nn.Module) -> None:
    library.compile(model, **setup.keywords, **(setup.options or {}))
    for part in filter(None, map(part_of, model.modules())):
        part.graphs.compile = compile_


def _returning_loss(model: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: losses.only(model(*args, **kwargs))
