"""Policies: which precision each op gets, as data."""

from amp_fx.policy.policy import Policy
from amp_fx.policy.rule import Rule
from amp_fx.policy.tables import Role

__all__ = ["Policy", "Role", "Rule"]
