"""What amp_fx adds to an Inductor compile: settings, and rewrites of the ATen graphs."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch import fx

JOINT = "joint_custom_post_pass"  # before the partition
POST_GRAD = "post_grad_custom_post_pass"


@dataclasses.dataclass(frozen=True)
class Stage:
    hook: str  # the Inductor setting that runs it, such as JOINT or POST_GRAD
    run: Callable[[fx.Graph], None]
    key: str  # names the rewrite and all that it depends on beyond the graph, for cache keys


@dataclasses.dataclass(frozen=True)
class Additions:
    stages: tuple[Stage, ...] = ()
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # a user's own win
