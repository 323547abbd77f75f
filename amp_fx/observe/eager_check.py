"""Find the first NaN or infinity that an op outside the graphs produces."""

import dataclasses
from typing import Any

import torch

from amp_fx import compat
from amp_fx.observe import places, samples
from amp_fx.passes.graph import stack


@dataclasses.dataclass(frozen=True)
class EagerFault:
    op: str
    what: str  # "NaN" or "infinite"
    module: str
    source: str
    given: torch.Tensor | None  # an input that was not finite either
    is_overflow: bool  # it is +inf, which no mask is


class EagerCheck:
    """Checks the result of each eager op."""

    def __init__(self) -> None:
        self.first: EagerFault | None = None
        self.saw_nan = False  # an infinity alone may be a mask
        self._names = stack.Names()

    def after_op(self, op: Any, arguments: Any, result: Any, exact: samples.Exact) -> None:
        if places.is_uninitialised(op):
            if compat.has_data(result) and result.is_floating_point():
                result.zero_()
            return
        if self.saw_nan or (bad := samples.first_nonfinite(result, exact)) is None:
            return
        given, self.saw_nan = samples.first_nonfinite(arguments, exact), bool(bad.isnan().any())
        is_mask = not self.saw_nan and (given is not None or places.names_infinity(arguments))
        if self.first is None and not is_mask:
            frames = stack.frames()
            users = (frame for frame in frames if stack.is_users(frame.f_code.co_filename))
            source = next((f"{f.f_code.co_filename}:{f.f_lineno}" for f in users), "")
            module = self._names.of(stack.modules_in(frames))
            name = (compat.qualified_name(op) or str(op)).removeprefix("aten::")
            self.first = EagerFault(
                name, samples.kind(bad), module, source, given, bool(bad.isposinf().any())
            )
