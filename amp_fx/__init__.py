"""The mixed-precision backend for ``torch.compile``: ``torch.compile(model, backend="amp_fx")``."""

from amp_fx.errors import AmpFxError, AmpFxWarning, OptionError, PolicyError
from amp_fx.policy import Policy, Role, Rule
from amp_fx.standalone import plan_of, rewrite

__all__ = [
    "AmpFxError",
    "AmpFxWarning",
    "OptionError",
    "Policy",
    "PolicyError",
    "Role",
    "Rule",
    "plan_of",
    "rewrite",
]
