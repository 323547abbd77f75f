import dataclasses

import pytest
import torch
from torch import nn

from amp_fx import Policy, PolicyError, Role

CLEAN = (
    'version = 1\nextends = "default"\n\n[[rule]]\nop = "linear"\nrole = "low"\ndtype = "bf16"\n'
)


def load(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "policy.toml"
    path.write_bytes(text.encode(encoding))
    return Policy.load(path)


def test_policy_is_immutable_and_equal_by_value():
    base = Policy.named("default")
    one, two = (base.with_rule(op=op, role="fp32") for op in (torch.matmul, "aten.matmul"))
    assert one == two != base
    assert hash(one) == hash(two)
    assert base.rules == ()
    with pytest.raises(dataclasses.FrozenInstanceError):
        one.base = "autocast"


def test_save_and_load_round_trip(tmp_path):
    policy = (
        Policy.named("autocast-cuda")
        .with_rule(module="blocks.[01].*", role="fp32", reason='overflows "é"\n\\ \x7f')
        .with_rule(module_type=nn.Linear, device="cuda", role=Role.LOW, dtype=torch.float16)
        .with_rule(op="mylib::fused", role="low")
    )
    policy.save(tmp_path / "p.toml")
    assert Policy.load(tmp_path / "p.toml") == policy
    assert [path.name for path in tmp_path.iterdir()] == ["p.toml"]


def test_extends_is_relative_to_the_file_and_its_rules_come_first(tmp_path):
    (tmp_path / "team").mkdir()
    Policy.named("autocast").with_rule(op="mm", role="fp32").save(tmp_path / "team/base.toml")
    policy = load(tmp_path, 'extends = "team/base.toml"\n[[rule]]\nop = "bmm"\nrole = "keep"')
    assert (policy.base, [rule.op for rule in policy.rules]) == ("autocast", ["mm", "bmm"])


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8-sig"),
        (CLEAN, "utf-16"),
        (CLEAN.replace("\n", "\r\n"), "utf-8"),
        (CLEAN.upper(), "utf-8"),
        (CLEAN.replace("bf16", "torch.bfloat16").replace("linear", "F.linear"), "utf-8"),
    ],
)
def test_files_as_people_save_them(tmp_path, text, encoding):
    want = Policy().with_rule(op="linear", role="low", dtype="bf16")
    assert load(tmp_path, text, encoding) == want


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("role", "rol"), "rule 1: Unknown rule key 'rol'. Did you mean 'role'"),
        (CLEAN.replace('"low"', '"lo"'), "rule 1: Unknown role 'lo'. Did you mean 'low'"),
        (CLEAN.replace("linear", "linaer"), "rule 1: Unknown op 'linaer'. Did you mean 'linear'"),
        (CLEAN.replace('role = "low"', ""), "rule 1: A rule needs a role"),
        (CLEAN.replace("[[rule]]", "[rule]"), "two brackets"),
        (CLEAN.replace("[[rule]]", "[[rules]]"), "Did you mean 'rule'"),
        (CLEAN.replace("= 1", "= 2"), "format version is 2"),
        (CLEAN.replace("default", "defualt"), "Did you mean 'default'"),
        (CLEAN.replace("default", "policy.toml"), "extend each other"),
        (CLEAN.replace('"linear"', "linear"), "Not a valid TOML file.*line 5"),
        (CLEAN + "#" * 2**20, "over 1 MB"),
        (CLEAN.replace("= 1", '= "1"'), "whole number"),
        ("", "is empty"),
    ],
    ids=range(13),
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, text, message):
    with pytest.raises(PolicyError, match=message) as raised:
        load(tmp_path, text)
    assert "policy.toml" in str(raised.value)


def test_a_failed_save_leaves_nothing_behind(tmp_path):
    (tmp_path / "taken").mkdir()
    with pytest.raises(PolicyError, match="Cannot write"):
        Policy().save(tmp_path / "taken")
    assert [path.name for path in tmp_path.iterdir()] == ["taken"]
