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
    """A built-in table of roles, and rules on top of it.

    A policy is immutable and equal by value, so an equal one causes no recompile.

    Attributes:
        base: The name of the built-in table.
        rules: The rules. Where several match a node, the last one wins.
    """

    base: str = "default"
    rules: tuple[Rule, ...] = ()

    def __post_init__(self) -> None:
        if self.base not in tables.BUILT_IN:
            raise PolicyError(unknown("policy", self.base, tables.BUILT_IN))
        object.__setattr__(self, "rules", tuple(self.rules))

    @classmethod
    def named(cls, name: str) -> "Policy":
        """Return a built-in policy.

        Args:
            name: ``"default"``, ``"autocast"`` or ``"autocast-<device>"``.
        """
        return cls(str(name).strip().lower())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Policy":
        """Read a policy file, and the files that it extends.

        Args:
            path: The TOML file.

        Raises:
            PolicyError: The file cannot be read or is no valid policy. The message says why.
        """
        return cls(*files.load(Path(path)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write this policy as one self-contained TOML file, atomically.

        Args:
            path: The file to write or replace.
        """
        files.save(Path(path), self.base, self.rules)

    def with_rule(self, **fields: Any) -> "Policy":
        """Return a copy with one more rule, which wins over the earlier ones.

        Args:
            **fields: The attributes of a `Rule`. `role` is required.

        Raises:
            PolicyError: A field is unknown or invalid.
        """
        return Policy(self.base, (*self.rules, Rule.parse(**fields)))

    def table(self, device: str = "cpu") -> Mapping[str, Role]:
        """Return the role of each op in the built-in table.

        Args:
            device: A device type. The ``autocast`` policy has a table for each.
        """
        return tables.table(tables.table_name(self.base, device))

    @property
    def mimics_autocast(self) -> bool:
        """Whether the base is an ``autocast`` table, with no cost model or dataflow rules."""
        return self.base != "default"
