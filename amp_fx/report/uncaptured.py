"""Code that Dynamo did not capture: where it is, why, and what to do about it."""

import dataclasses
import math
import re
from collections.abc import Iterable
from types import FrameType

import torch
from torch import nn

from amp_fx import compat
from amp_fx.observe.record import Record
from amp_fx.passes.graph import stack
from amp_fx.policy import formats
from amp_fx.report.data import Uncaptured

_AUTOCAST = "use amp_fx.compile or torch.autocast, which reach layers outside the graphs"
_ADVICE = {
    "graph break": (
        "Values cross a break in float32. Remove its cause; fullgraph=True gives Dynamo's advice."
    ),
    "skipped function": f'Remove the cause, which TORCH_LOGS="graph_breaks" shows, or {_AUTOCAST}.',
    "disabled function": f"Remove torch.compiler.disable, or {_AUTOCAST}.",
    "recurrent layer": f"To run it in 16 bits, {_AUTOCAST}.",
}
_MIN_REPORTED_BYTES = 1_000_000
_LIMIT = "Raise torch._dynamo.config.recompile_limit, or pass dynamic=True if sizes change."
_RESUME = re.compile(r"^(?:torch_dynamo_resume_in_)+|_at_\d+$")


def function_name(name: str) -> str:
    """Return the original name of a function that Dynamo resumed after a graph break."""
    return _RESUME.sub("", name)


def _place(kind: str, source: str, cause: str, module: str = "") -> Uncaptured:
    return Uncaptured(kind, source, cause, _ADVICE[kind], module)


def _cause(stop: compat.Stop) -> str:
    """Shorten Dynamo's message, which has a title, then an explanation, then hints."""
    title = stop.message.strip().partition("\n")[0]
    if title.startswith("generic_jump"):
        title = "a branch on a tensor's value"
    if title == "step_unsupported":
        title = "Dynamo cannot trace this line"
    explanation = re.search(r"Explanation: (.*?)(?:\. |\.?$)", stop.message, re.MULTILINE)
    text = f"{title}: {explanation[1]}" if explanation else title
    return re.sub(r" at 0x[0-9a-f]+", "", text)[:240]


def of_stop(stop: compat.Stop) -> Uncaptured | None:
    """Describe a stop. One in torch's own code gives None, since it follows from a user's."""
    lines = [f"{file}:{line}" for file, line in stop.stack if stack.is_users(file)]
    if not lines:
        return None
    if stop.skipped:
        name = function_name(stop.skipped)
        part = name if name == stop.skipped else f"after its graph break, the rest of {name}"
        cause = f"{part} runs eagerly: {_cause(stop)}"
        place = _place("skipped function", lines[-1], cause)
        return dataclasses.replace(place, advice=_LIMIT) if stop.is_at_limit else place
    return _place("graph break", lines[-1], _cause(stop))


def after_graph(record: Record) -> Uncaptured | None:
    """Describe the break that ends a graph, with the cost of upcasting its 16-bit results."""
    if record.ends_at is None or (place := of_stop(record.ends_at)) is None:
        return None
    entries, extra = record.after.entries, 0
    for name in (name for e in entries.values() if e.kind == "output" for name in e.inputs):
        entry = entries[name]
        given = entries[entry.inputs[0]].values if entry.target == "to" else ()
        if given and given[0].dtype in formats.HALF and entry.values[0].dtype == torch.float32:
            extra += 2 * math.prod(size or 0 for size in given[0].shape)
    if extra < _MIN_REPORTED_BYTES:
        return place
    advice = (
        f"Its 16-bit results cross it in float32, which is {extra / 1e6:,.0f} MB more to write, "
        "read and keep for backward. Keep torch.autocast around the call, and they cross in 16 "
        "bits. Or remove its cause; fullgraph=True gives Dynamo's advice."
    )
    return dataclasses.replace(place, advice=advice)


def of_eager_work(frames: list[FrameType], modules: list[nn.Module], name: str) -> Uncaptured:
    """Say why a matrix op is in no graph. `frames` lead from the op up to the compiled call."""
    users = [frame for frame in frames if stack.is_users(frame.f_code.co_filename)]
    source = f"{users[0].f_code.co_filename}:{users[0].f_lineno}" if users else ""
    if modules and isinstance(modules[0], nn.RNNBase):
        cause = f"Dynamo does not trace nn.{type(modules[0]).__name__}"
        return _place("recurrent layer", source, cause, name)
    if any(map(compat.disables_dynamo, frames)):
        return _place("disabled function", source, "it runs under torch.compiler.disable", name)
    for frame in users:
        if stop := compat.why_skipped(frame.f_code):
            skipped = of_stop(stop)
            assert skipped is not None
            return dataclasses.replace(skipped, module=name)
        if compat.is_generated(frame.f_code):
            if frame is not users[0]:
                break
            if compat.resumes(frame.f_code):
                return _place("graph break", source, "this call runs between two graphs", name)
            function = function_name(frame.f_code.co_name)
            cause = (
                f"the rest of {function} runs eagerly, since Dynamo cannot resume after its break"
            )
            return _place("skipped function", source, cause, name)
    function = function_name(users[0].f_code.co_name) if users else "this code"
    return _place("skipped function", source, f"{function} runs eagerly", name)


def merged(
    work: Iterable[Uncaptured], records: Iterable[Record], stops: Iterable[compat.Stop]
) -> tuple[Uncaptured, ...]:
    """List each place once: those with matrix work, the largest first, then the other stops."""
    found = sorted(work, key=lambda place: (-place.flops, place.source, place.module))
    known = {place.source for place in found}
    skipped = known - {place.source for place in found if place.kind != "skipped function"}
    others: dict[str, Uncaptured] = {}
    breaks = list(filter(None, map(after_graph, records)))
    recurrent = {place.source for place in found if place.kind == "recurrent layer"}
    known -= recurrent & {place.source for place in breaks}  # a graph really ends there
    for place in filter(None, [*breaks, *map(of_stop, stops)]):
        if place.source not in (known - skipped if place in breaks else known):
            others.setdefault(place.source, place)
    return (*found, *sorted(others.values(), key=_by_place))


def _by_place(place: Uncaptured) -> tuple[str, int]:
    file, _, line = place.source.rpartition(":")
    return file, int(line)
