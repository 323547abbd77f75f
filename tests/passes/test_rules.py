"""Which nodes a user's rule reaches."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from amp_fx import AmpFxWarning, Policy
from tests.support import BF16, FP16, FP32, Graphs, assert_rounded, matrix_dtypes
from tests.support.no_cost_model import compiled, rewritten

SHARED_ACTIVATION = nn.Tanh()


class Block(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.fc, self.head, self.breaks = nn.Linear(8, 8), nn.Linear(8, 8), breaks

    def forward(self, x):
        x = SHARED_ACTIVATION(self.fc(x))
        if self.breaks:
            torch._dynamo.graph_break()
        return self.head(x)


class Model(nn.Module):
    def __init__(self, breaks=False, depth=2):
        super().__init__()
        self.layers = nn.ModuleList(Block(breaks) for _ in range(depth))
        self.head = nn.Linear(8, 8)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def in_float32(program):
    """The positions of the matmuls that ran in float32."""
    x = torch.randn(4, 8)
    program(x)
    return [i for i, dtype in enumerate(matrix_dtypes(program, x)) if dtype == FP32]


def fp32(**match):
    return Policy().with_rule(role="fp32", **match)


@pytest.mark.parametrize(
    ("match", "want"),
    [
        ({"module": "head"}, [4]),
        ({"module": "layers.0"}, [0, 1]),
        ({"module": "layers.*.fc"}, [0, 2]),
        ({"module": "*head"}, [1, 3, 4]),
        ({"module": "_orig_mod.head"}, [4]),
        ({"module": "Head"}, []),
        ({"module": "layer"}, []),
        ({"module_type": "Block"}, [0, 1, 2, 3]),
        ({"module_type": Block, "module": "layers.1"}, [2, 3]),
        ({"module_type": "nn.Linear", "op": F.linear}, [0, 1, 2, 3, 4]),
        ({"op": "matmul"}, []),
        ({"device": "cuda"}, []),
    ],
)
def test_matchers(match, want):
    assert in_float32(compiled(Model(), policy=fp32(**match))) == want


def test_later_rules_win_and_a_bare_low_rule_lowers_only_matrix_work():
    policy = fp32().with_rule(module="layers.1", role="low", dtype="fp16")
    _, graphs = rewritten(Model(), torch.randn(4, 8), policy=policy)
    assert graphs.dtypes("linear") == [FP32, FP32, FP16, FP16, FP32]
    assert graphs.dtypes("tanh") == [FP32, FP32]


def test_a_global_module_counts_as_part_of_the_layer_that_calls_it():
    _, graphs = rewritten(Model(), torch.randn(4, 8))
    assert [d.module for d in graphs.decisions("tanh")] == ["layers.0", "layers.1"]


def in_place(model, policy):
    model.compile(
        backend="amp_fx", options={"policy": policy, "inner": "eager", "cost_model": False}
    )
    return model


@pytest.mark.parametrize(
    "wrap",
    [
        in_place,
        lambda model, policy: compiled(model.forward, policy=policy),
        lambda model, policy: compiled(lambda x: model(x) + 1, policy=policy),
        lambda model, policy: lambda x: compiled(lambda *a: a[0](a[1]), policy=policy)(model, x),
        lambda model, policy: compiled(nn.DataParallel(model), policy=policy),
        lambda model, policy: nn.Sequential(compiled(model, policy=policy)),
    ],
)
def test_names_hold_however_the_model_is_compiled(wrap):
    assert in_float32(wrap(Model(), fp32(module="layers.1.fc"))) == [2]


def regional(policy):
    model = Model()
    for layer in model.layers:
        in_place(layer, policy)
    return lambda x: model(x)


@pytest.mark.parametrize(
    ("module", "want"), [("layers.*.head", [1, 3]), ("head", []), ("layers", [0, 1, 2, 3])]
)
def test_names_hold_after_a_graph_break(module, want):
    model = Model(breaks=True)
    with warnings.catch_warnings(action="error", category=AmpFxWarning):
        got = in_float32(compiled(model, policy=fp32(module=module)))
    assert got == [*want, 4]  # Dynamo does not capture the loop that breaks, nor what follows it


def test_a_block_that_is_alone_of_its_kind_is_named_after_a_graph_break():
    program = compiled(Model(breaks=True, depth=1), policy=fp32(module="layers.0.head"))
    assert [i for i in in_float32(program) if i < 2] == [1]


@pytest.mark.parametrize(("module", "want"), [("layers.*.fc", [0, 2, 4]), ("fc", [0, 2, 4])])
def test_regional_compilation_takes_names_in_the_model_or_in_the_block(module, want):
    assert in_float32(regional(fp32(module=module))) == want  # the last matmul is not compiled


@pytest.mark.parametrize("build", [regional, lambda p: compiled(Model(breaks=True), policy=p)])
def test_a_rule_for_one_of_the_blocks_that_share_a_graph_is_refused_aloud(build):
    with pytest.warns(AmpFxWarning, match="layers.0.*serves several modules") as caught:
        got = in_float32(build(fp32(module="layers.0")))
    assert set(got) <= {4}
    assert sum(w.category is AmpFxWarning for w in caught) == 1


@torch.library.custom_op("amp_fx_tests::project", mutates_args=())
def project(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return x @ w


project.register_fake(lambda x, w: x @ w)


@pytest.mark.parametrize(
    ("policy", "want"),
    [
        (Policy(), FP32),
        (Policy().with_rule(role="low"), FP32),
        (Policy().with_rule(op=project, role="low"), BF16),
        (Policy.named("autocast").with_rule(op="amp_fx_tests.project", role="low"), BF16),
    ],
)
def test_a_custom_op_is_kept_unless_a_rule_names_it(policy, want):
    x = torch.randn(8, 8)
    got, graphs = rewritten(lambda x: project(x @ x, x) + x, x, policy=policy)
    assert_rounded(got, x @ x @ x + x)
    assert graphs.dtypes("amp_fx_tests::project") == [want]


def test_low_inputs_downcasts_the_operands_and_not_the_result():
    x = torch.randn(8, 8)
    got = compiled(lambda x: x @ x, policy=Policy().with_rule(op="matmul", role="low_inputs"))(x)
    assert torch.equal(got, x.bfloat16().float() @ x.bfloat16().float())


def test_an_equal_policy_does_not_compile_again_and_another_does():
    graphs, model, x = Graphs(), Model(), torch.randn(4, 8)
    for module in ("head", "head", "layers.0"):
        compiled(model, inner=graphs, policy=fp32(module=module))(x)
    assert len(graphs) == 2


def test_the_layers_of_a_peft_model_have_their_own_names():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["0"])
    model = peft.get_peft_model(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), config)
    _, graphs = rewritten(model, torch.randn(4, 8))
    names = {decision.module for decision in graphs.decisions("linear")}
    assert len(names) == 4 and names <= dict(model.named_modules()).keys()


def test_a_rule_can_name_a_source_line():
    def program(x):
        y = x @ x
        return y @ y

    line = program.__code__.co_firstlineno + 2
    for source, dtypes in (
        (f"passes/test_rules.py:{line}", [BF16, FP32]),
        ("rules.py", [BF16] * 2),
    ):
        policy = Policy().with_rule(source=source, role="fp32")
        assert rewritten(program, torch.randn(4, 4), policy=policy)[1].dtypes("matmul") == dtypes
