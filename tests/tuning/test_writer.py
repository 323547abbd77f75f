from hypothesis import given, settings
from hypothesis import strategies as st

from amp_fx import Policy, Role
from amp_fx.tuning.rules import Writer
from amp_fx.tuning.units import Unit

NAMES = ["", "head", "h.1", "h.1.mlp"]
NAMES += [f"h.{n}.{layer}" for n in (0, 1, 2, 3, 10, 11) for layer in ("mlp.up", "mlp.down")]
ROLES = st.sampled_from([Role.LOW, Role.LOW_INPUTS, Role.FP32])


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.dictionaries(st.sampled_from(NAMES), st.tuples(ROLES, ROLES)))
def test_the_rules_give_each_unit_its_role(pairs):
    roles = {Unit(name, "linear", start): wanted for name, (start, wanted) in pairs.items()}
    rules = Writer(Policy(), list(roles)).policy(roles).rules
    for unit, wanted in roles.items():
        matching = [rule.role for rule in rules if rule.matches_name(unit.module)]
        assert [unit.role, *matching][-1] == wanted


def test_neighbouring_layers_share_a_rule():
    units = [Unit(name, "linear", Role.LOW) for name in NAMES if name.endswith(("up", "down"))]

    def written(raised):
        roles = {unit: Role.FP32 if raised(unit.module) else Role.LOW for unit in units}
        return [rule.module for rule in Writer(Policy(), units).policy(roles).rules]

    assert written(lambda name: "down" in name) == ["h.*.mlp.down"]
    assert written(lambda name: "h.3." not in name) == ["h.[0-2].mlp", "h.1[01].mlp"]
