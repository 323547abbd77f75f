"""What the program does with a graph's results, where a graph break hides the rest of it."""

from typing import NamedTuple

from torch import fx

from amp_fx import compat
from amp_fx.passes.graph import stack

_SINES = frozenset(("sin", "cos", "sin_", "cos_", "polar"))


class Exit(NamedTuple):
    goes_on: bool = False  # more of the compiled program reads the results
    to_sine: bool = False  # and that part calls sin or cos


def of(gm: fx.GraphModule) -> Exit:
    """Read from the Python stack what follows the graph that Dynamo is handing over."""
    frames = stack.frames()[1:]  # a list that held this frame would be a reference cycle
    entries = [at for at, frame in enumerate(frames) if compat.backend_entered_by(frame)]
    inside = [at for at, frame in enumerate(frames) if compat.converts_a_frame(frame)]
    program = frames[max(inside, default=0) : max(entries, default=0)]
    codes = [frame.f_code for frame in program]
    if compat.in_resumed_frame():  # its own earlier pieces are on the stack, and only return
        while codes and not compat.is_generated(codes[0]):
            del codes[0]
        while codes and compat.is_resumed(codes[0]):
            del codes[0]
        del codes[:1]
    callers = [code for code in codes if stack.is_users(code.co_filename)]
    names = {name for code in callers for name in code.co_names}
    breaks = compat.break_after(gm) is not None
    if breaks:
        names |= compat.names_ahead()
    return Exit(breaks or bool(callers), not _SINES.isdisjoint(names))
