"""A policy: a built-in table and the user's rules on top of it."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from amp_fx.errors import PolicyError, unknown
from amp_fx.policy import files, tables
from amp_fx.policy.rule import Rule
from amp_fx.policy.tables import Role


@dataclasses.dataclass(frozen=True)
class Policy:
    """Immutable and equal by value, because Dynamo compares a backend's options by equality."""

    base: str = "default"
    rules: tuple[Rule, ...] = ()

    def __post_init__(self) -> None:
        if self.base not in tables.BUILT_IN:
            raise PolicyError(unknown("policy", self.base, tables.BUILT_IN))
        object.__setattr__(self, "rules", tuple(self.rules))

    @classmethod
    def named(cls, name: str) -> "Policy":
        """A built-in policy: ``"default"``, ``"autocast"`` or ``"autocast-<device>"``."""
        return cls(str(name).strip().lower())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Policy":
        """Read a TOML file, and the files that it extends."""
        return cls(*files.load(Path(path)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained TOML file. A reader sees the old file or the new, never part."""
        files.save(Path(path), self.base, self.rules)

    def with_rule(self, **fields: Any) -> "Policy":
        """A copy with one more rule, which wins over the earlier ones.

        `role` is required. `op`, `module`, `module_type`, `source` and `device` choose the nodes,
        `dtype` picks the format of a low role, and `reason` is quoted in the plan.
        """
        return Policy(self.base, (*self.rules, Rule.parse(**fields)))

    def table(self, device: str = "cpu") -> Mapping[str, Role]:
        """The role of each op that the built-in table knows, on `device`."""
        return tables.table(tables.table_name(self.base, device))

    @property
    def mimics_autocast(self) -> bool:
        """Such a policy uses no cost model, dataflow rules or narrowing."""
        return self.base != "default"
