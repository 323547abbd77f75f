import dataclasses
import fnmatch
import itertools
import random

import pytest
import torch
from torch import nn

from amp_fx import Policy, PolicyError, Role, Rule
from amp_fx.policy import globs
from tests.support.no_cost_model import rewritten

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
        (CLEAN, "utf-16-le"),
        (CLEAN.replace("\n", "\r\n"), "utf-8"),
        (CLEAN.replace("\n", "\r"), "utf-8"),
        (CLEAN.upper(), "utf-8"),
        (CLEAN.replace("bf16", " BFloat16").replace("linear", "aten.linear.default"), "utf-8"),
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
        (CLEAN.replace('"low"', '"bf16"'), 'Write role = "low" and dtype = "bf16"'),
        (CLEAN.replace('"low"', '"lwo"'), "Did you mean 'low'"),
        (CLEAN.replace("op =", "po ="), "Did you mean 'op'"),
        (CLEAN.replace('"low"', "low"), 'line 6.*Write role = "low"'),
        (CLEAN.replace('"low"', "\u201clow\u201d"), "line 6.*curly quotes"),
        (CLEAN.replace("role ", "role\u00a0"), "line 6.*invisible character"),
        (CLEAN.replace("default", "..\\shared.toml"), "line 2.*backslash"),
        (CLEAN.replace("[[rule]]", ""), r"op belongs to a rule.*\[\[rule\]\]"),
        (CLEAN + "version = 1", "rule 1: version must come before"),
        (CLEAN.replace("default", "a\\u0000b"), "Unknown policy to extend"),
        (CLEAN.replace("default", "a" * 5000), r"Unknown policy to extend 'a{200}\.\.\.'"),
        ("a = " + "[" * 100_000, "nested too deeply"),
        ("a." * 400_000 + "a = 1", "nested too deeply"),
        ("version = " + "9" * 5000, "Not a valid TOML file"),
    ],
    ids=itertools.count(),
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


def test_other_spellings_of_roles():
    roles = [Policy().with_rule(role=name).rules[0].role for name in ("float32", "Low-Inputs")]
    assert roles == [Role.FP32, Role.LOW_INPUTS]


@pytest.mark.parametrize("encoding", ["cp1252"])
def test_another_encoding_is_refused_by_name(tmp_path, encoding):
    with pytest.raises(PolicyError, match="as UTF-8"):
        load(tmp_path, CLEAN + 'reason = "\u00e9"', encoding)


def test_extends_takes_a_windows_path_and_suggests_a_neighbour(tmp_path):
    (tmp_path / "team").mkdir()
    for name in ("team/base.toml", "shared.toml"):
        Policy.named("autocast").save(tmp_path / name)
    assert load(tmp_path, r"extends = 'team\base.toml'").base == "autocast"
    with pytest.raises(PolicyError, match=r"Did you mean 'shared\.toml'"):
        load(tmp_path, 'extends = "shared"')


def test_a_cycle_of_two_files_and_an_endless_chain_are_refused(tmp_path):
    (tmp_path / "other.toml").write_text('extends = "./policy.toml"')
    with pytest.raises(PolicyError, match=r"policy\.toml -> .*other\.toml -> .*policy\.toml"):
        load(tmp_path, 'extends = "other.toml"')
    for number in range(100):
        (tmp_path / f"{number}.toml").write_text(f'extends = "{number + 1}.toml"')
    with pytest.raises(PolicyError, match="More than 64 files"):
        Policy.load(tmp_path / "0.toml")


def test_saving_keeps_a_link_and_the_permissions(tmp_path):
    real, link = tmp_path / "real.toml", tmp_path / "link.toml"
    real.touch(0o600)
    link.symlink_to(real)
    Policy.named("autocast").save(link)
    assert (link.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o600)
    assert Policy.load(real).base == "autocast"


@pytest.mark.parametrize("reason", ["\ud800", "x" * 2**20], ids=["no text", "too large"])
def test_a_policy_that_could_not_be_loaded_leaves_the_old_file(tmp_path, reason):
    old = load(tmp_path, CLEAN)
    with pytest.raises(PolicyError):
        Policy().with_rule(role="fp32", reason=reason).save(tmp_path / "policy.toml")
    assert Policy.load(tmp_path / "policy.toml") == old


@pytest.mark.parametrize("key", ["version", "extends", "[[rule]]\nrole", "[[rule]]\nop"])
def test_a_number_too_long_to_quote(tmp_path, key):
    (path := tmp_path / "policy.toml").write_text(f"{key} = 0x{'f' * 20_000}")
    with pytest.raises(PolicyError, match="a number is too long"):
        Policy.load(path)


@pytest.mark.parametrize("glob", ["*a" * 200_000, "[" * 100_000, "[a-z]" * 100_000], ids=len)
def test_a_glob_that_needs_a_longer_name_is_never_compiled(glob, monkeypatch):
    monkeypatch.setattr("fnmatch.fnmatchcase", lambda *_: pytest.fail("compiled"))
    assert not Policy().with_rule(role="fp32", module=glob).rules[0].matches_name("a.a.a.[")


def test_globs_mean_what_they_do_in_fnmatch():
    draw = random.Random(0)
    for _ in range(20_000):
        name, glob = ("".join(draw.choices("ab[]!*?"[:n], k=draw.randrange(6))) for n in (5, 7))
        assert globs.matches(name, glob) == fnmatch.fnmatchcase(name, glob), (name, glob)


def test_thousands_of_rules_about_other_modules_are_not_tried_on_each_node(monkeypatch):
    rules = [Rule.parse(role="keep", module=f"other{n}.*") for n in range(22_000)]
    policy = Policy(rules=(Rule.parse(role="fp32", module="1"), *rules))
    tried, match = set(), Rule.matches_name
    monkeypatch.setattr(
        Rule, "matches_name", lambda rule, name: tried.add(rule) or match(rule, name)
    )
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
    _, graphs = rewritten(model, torch.randn(4, 8), policy=policy)
    assert graphs.dtypes("linear") == [torch.bfloat16, torch.float32]
    assert tried == {policy.rules[0]}
