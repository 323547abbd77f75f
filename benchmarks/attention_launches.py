"""A dispatch mode that shows what the attention kernels of compiled code are given."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class AttentionLaunches(TorchDispatchMode):
    """Records the arguments of each forward attention kernel that is launched."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.launches: list[dict[str, Any]] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @torch.compiler.disable
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__.partition(".")[0]
        if name.startswith("_scaled_dot_product") and "backward" not in name:
            given = dict(zip((a.name for a in func._schema.arguments), args, strict=False))
            given |= kwargs or {}
            self.launches.append(
                {
                    "has_mask": given.get("attn_bias", given.get("attn_mask")) is not None,
                    "is_causal": given.get("is_causal", False),
                    "key_heads": given["key"].shape[1],
                }
            )
        return func(*args, **(kwargs or {}))
