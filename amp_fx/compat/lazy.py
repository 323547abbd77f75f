"""sympy, imported on first use. It takes as long as all of amp_fx, and a package needs none."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["sympy"]


class _Sympy:
    def __getattr__(self, name: str) -> Any:
        return vars(self).setdefault(name, getattr(importlib.import_module("sympy"), name))


if TYPE_CHECKING:
    import sympy
else:
    sympy = _Sympy()
