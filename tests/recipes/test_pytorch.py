"""The recipes for PyTorch's own features."""

import copy
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from amp_fx import Policy
from examples.gpt import GPT
from tests.recipes.models import MLP, WIDTH
from tests.support import BF16, FP16, FP32, Kernels, assert_rounded, error, matrix_dtypes, python
from tests.support.slices import long

UNCAPTURED = "Code that Dynamo does not capture"


@pytest.fixture
def model():
    return MLP()


@pytest.fixture
def x():
    return torch.randn(WIDTH, WIDTH)


def test_autocast_covers_an_lstm_and_the_policy_decides_the_rest(recipe, options):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.head = nn.LSTM(WIDTH, WIDTH), MLP()

        def forward(self, x):
            return self.head(self.rnn(x)[0])

    options["policy"] = Policy().with_rule(module="head.down", role="fp32")
    model, x = Tagger(), torch.randn(3, 64, WIDTH)
    want = model(x)
    with (
        torch.backends.mkldnn.flags(enabled=False),
        Kernels() as kernels,
    ):  # not every CPU's has bf16
        y = recipe(UNCAPTURED, model=model, x=x)["y"]
    assert len(kernels.matrix) > 2
    assert kernels.matrix == [BF16] * (len(kernels.matrix) - 1) + [FP32]
    assert_rounded(y, want)


def test_autocast_covers_calls_past_the_recompile_limit(options, model, x):
    options["policy"] = Policy().with_rule(module="down", role="fp32")
    with torch._dynamo.config.patch(recompile_limit=1):
        fast = torch.compile(model, backend="amp_fx")
        with torch.autocast("cpu"):
            assert matrix_dtypes(fast, x) == [BF16, FP32]
            assert matrix_dtypes(fast, x[None]) == [BF16, BF16]


def test_a_training_loop(recipe, model):
    batches, reference = torch.randn(1, 2, WIDTH, WIDTH), copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    given = {"optimizer": optimizer, "batches": batches, "loss_of": F.mse_loss}
    with Kernels() as kernels:
        recipe("A training loop", model=model, **given)
    F.mse_loss(reference(batches[0, 0]), batches[0, 1]).backward()
    assert set(kernels.matrix) == {BF16}
    assert_rounded(reference.up.weight - model.up.weight, reference.up.weight.grad)


def test_the_first_culprits_rule_repairs_a_bad_layer(recipe, tmp_path, monkeypatch):
    model = nn.Sequential(nn.Linear(64, 64, bias=False), nn.ReLU(), nn.Linear(64, 64)).eval()
    model[0].weight.data -= model[0].weight.data.mean(1, keepdim=True)
    x = torch.randn(256, 64) + 100  # the first layer cancels this offset
    monkeypatch.chdir(tmp_path)
    report = recipe("Find the op", model=model, x=x)["report"]
    fast = recipe("Keep it in float32", model=model, report=report)["fast"]
    assert report.error > 0.05
    assert matrix_dtypes(fast, x) == [FP32, BF16]
    assert_rounded(fast(x), model(x))


def scaled_training(recipe, model, batches, loss_of):
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    given = {"optimizer": optimizer, "batches": batches, "loss_of": loss_of, "accumulated": 2}
    heading = "fp16 with loss scaling and gradient accumulation"
    return recipe(heading, model=model, device="cpu", **given)["scaler"]


@pytest.mark.parametrize("inner", ["aot_eager", long("inductor")])
def test_loss_scaling_saves_accumulated_gradients_too_small_for_fp16(inner, recipe, options, model):
    def loss_of(got, want):
        return F.mse_loss(got, want) * 1e-6

    options["inner"] = inner
    batches, reference, seen = torch.randn(2, 2, WIDTH, WIDTH), copy.deepcopy(model), []
    model.up.weight.register_post_accumulate_grad_hook(lambda w: seen.append(w.grad.clone()))
    with Kernels() as kernels:
        scaler = scaled_training(recipe, model, batches, loss_of)
    sum(loss_of(reference(x), y) / 2 for x, y in batches).backward()
    assert set(kernels.matrix) == {FP16}
    assert_rounded(seen[-1] / scaler.get_scale(), reference.up.weight.grad)


def test_an_overflow_makes_the_scaler_skip_the_step(recipe, model):
    before = copy.deepcopy(model.state_dict())
    scaler = scaled_training(recipe, model, torch.randn(2, 2, WIDTH, WIDTH) * 1e3, F.mse_loss)
    assert scaler.get_scale() == 2.0**15
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("inner", ["aot_eager", long("inductor")])
def test_per_sample_gradients(inner, recipe, options, model):
    options["inner"] = inner
    x = torch.randn(4, WIDTH, WIDTH)
    with Kernels() as kernels:
        got = recipe("torch.func", model=model, x=x)["gradients"]
    assert set(kernels.matrix) == {BF16}
    rows = [torch.autograd.grad(model(row).square().mean(), [*model.parameters()]) for row in x]
    assert 1e-5 < error([*got.values()], [*map(torch.stack, zip(*rows, strict=True))]) < 2e-2


@pytest.mark.parametrize(
    "transform",
    [
        torch.func.jacrev,
        torch.func.jacfwd,
        lambda f: torch.func.hessian(lambda x: f(x).square().sum()),
        lambda f: lambda x: torch.func.jvp(f, (x,), (x,)),
        lambda f: lambda x: torch.func.vjp(f, x)[1](x),
    ],
    ids=["jacrev", "jacfwd", "hessian", "jvp", "vjp"],
)
def test_other_transforms(transform, options):
    options |= {"inner": "aot_eager", "cost_model": False}  # these take a single row
    program, x = transform(MLP(16).requires_grad_(False)), torch.randn(16)
    assert_rounded(torch.compile(program, backend="amp_fx", fullgraph=True)(x), program(x))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("inner", ["eager", long("inductor")])
def test_flex_attention(inner, recipe, options):
    options["inner"] = inner
    bias, qkv = torch.randn(256, 256) + 300, [torch.randn(1, 2, 256, 16) for _ in range(3)]
    got = recipe("flex_attention", bias=bias)["attend"](*qkv)
    assert_rounded(got, F.scaled_dot_product_attention(*qkv, bias))


@pytest.mark.parametrize("inner", ["aot_eager", long("inductor")])
def test_jagged_tensors_train(inner, recipe, options, model):
    options["inner"] = inner
    sequences = [torch.randn(70, WIDTH), torch.randn(200, WIDTH)]
    got = recipe("Jagged tensors", model=model, sequences=sequences)["y"].values()
    want = model(torch.cat(sequences))
    assert_rounded(got, want)
    assert_rounded(*(torch.autograd.grad(y.sum(), [*model.parameters()]) for y in (got, want)))


@torch.library.custom_op("mylib::project", mutates_args=())
def project(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return x @ w


project.register_fake(lambda x, w: x @ w)
project.register_autograd(
    lambda ctx, g: (g @ ctx.saved_tensors[1].t(), ctx.saved_tensors[0].t() @ g),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def test_a_custom_op_is_lowered_only_by_a_rule(recipe, options, x):
    def model(x, w):
        return project(x @ w, w)

    options["inner"] = "aot_eager"
    w = torch.randn(WIDTH, WIDTH, requires_grad=True)
    programs = {FP32: torch.compile(model, backend="amp_fx")}
    programs[BF16] = recipe("Custom ops", model=model)["fast"]
    for dtype, program in programs.items():
        assert_rounded(*(torch.autograd.grad(f(x, w).square().sum(), w) for f in (program, model)))
        with Kernels() as kernels:
            program(x, w)
        assert kernels.calls["project"] == [[dtype, dtype]]


@pytest.mark.parametrize("inner", ["aot_eager", long("inductor")])
def test_serving_from_several_threads(inner, recipe, options, model):
    options["inner"] = inner
    requests = [torch.randn(WIDTH, WIDTH) for _ in range(32)]
    scope = recipe("Serving from several threads", model=model, requests=requests)
    assert_rounded(scope["answers"], [model(x) for x in requests])
    assert error(scope["answers"], [scope["serve"](x) for x in requests]) == 0
    assert all(answer.is_inference() for answer in scope["answers"])


def test_threads_that_compile_at_once_keep_their_own_autocast_states(options, model, x):
    states = [{"enabled": False}, {"dtype": FP16}, {"dtype": BF16}]
    fast, together = torch.compile(model, backend="amp_fx"), threading.Barrier(len(states))

    def work(state):
        together.wait(60)
        with torch.autocast("cpu", **state):
            fast(x)
            together.wait(60)
            return matrix_dtypes(fast, x), torch.is_autocast_enabled("cpu")

    with ThreadPoolExecutor(len(states)) as pool:
        ran = list(pool.map(work, states))
    assert ran == [([FP32] * 2, False), ([FP16] * 2, True), ([BF16] * 2, True)]


def test_reduce_overhead_reaches_inductor_and_reset_frees_its_graphs(recipe, options, monkeypatch):
    from torch._inductor import cudagraph_trees

    options["inner"] = "inductor"
    model, x, resets = nn.Linear(WIDTH, WIDTH), torch.randn(WIDTH, WIDTH), []
    assert_rounded(recipe("CUDA graphs", model=model)["fast"](x), model(x))
    monkeypatch.setattr(cudagraph_trees, "reset_cudagraph_trees", lambda: resets.append(True))
    torch.compiler.reset()
    assert resets


@pytest.mark.long
def test_an_aotinductor_package_loads_without_amp_fx(recipe, tmp_path):
    model, args = GPT(32, 2, 1, 8).eval(), (torch.randint(256, (64, 8)),)
    path = str(tmp_path / "model.pt2")
    got = recipe("AOTInductor", model=model, args=args, path=path)["fast"](*args)
    assert_rounded(got, model(*args))
    torch.save((args, got), tmp_path / "saved.pt")
    script = f"""
import sys, torch, torch._inductor.codecache
args, want = torch.load("saved.pt")
got = torch._inductor.aoti_load_package({path!r})(*args)
print(torch.equal(got, want), "amp_fx" in sys.modules)
"""
    assert python("-c", script, cwd=tmp_path).split() == ["True", "False"]


@pytest.mark.parametrize("strict", [False, True])
def test_a_rewritten_export_exports_again_as_plain_aten(strict, recipe, monkeypatch):
    packaged = []
    monkeypatch.setattr(
        torch._inductor, "aoti_compile_and_package", lambda p, package_path: packaged.append(p)
    )
    monkeypatch.setattr(torch._inductor, "aoti_load_package", lambda path: packaged[0].module())
    export = torch.export.export
    monkeypatch.setattr(torch.export, "export", lambda *args: export(*args, strict=strict))
    model, args = GPT(32, 2, 1, 8).eval(), (torch.randint(256, (64, 8)),)
    fast = recipe("AOTInductor", model=model, args=args, path=None)["fast"]
    assert_rounded(fast(*args), model(*args))
    assert set(matrix_dtypes(fast, *args)) == {BF16}
    assert namespaces(packaged[0].graph) <= {"aten", "_operator"}


@pytest.mark.parametrize(
    ("given", "needs_amp_fx"),
    [
        ({"dtype": "bf16"}, False),
        ({"dtype": "fp16"}, True),
        ({"dtype": "fp16", "policy": Policy().with_rule(role="low")}, False),
    ],
)
def test_which_cuda_exports_need_amp_fx(given, needs_amp_fx, recipe, options, monkeypatch):
    monkeypatch.setattr(torch._inductor, "aoti_compile_and_package", lambda p, package_path: None)
    monkeypatch.setattr(torch._inductor, "aoti_load_package", lambda path: None)
    options |= {"target": "cuda:sm_90"} | given
    model, args = GPT(32, 2, 1, 8).eval(), (torch.randint(256, (64, 8)),)
    lowered = recipe("AOTInductor", model=model, args=args, path=None)["lowered"]
    assert {BF16, FP16} & {*matrix_dtypes(lowered, *args)}
    assert ("amp_fx" in namespaces(lowered.graph)) == needs_amp_fx


def namespaces(graph):
    calls = (node.target for node in graph.nodes if node.op == "call_function")
    return {getattr(target, "namespace", None) or target.__module__ for target in calls}


@pytest.mark.parametrize("ambient", [False, True])
def test_openxla_gets_only_aten_ops(ambient, recipe, options, monkeypatch):
    graphs = []
    bridge = types.ModuleType("torch_xla.core.dynamo_bridge")
    bridge.extract_compiled_graph = lambda gm, args: graphs.append(gm.graph) or gm
    core = types.SimpleNamespace(dynamo_bridge=bridge)
    stand_ins = {"": types.SimpleNamespace(core=core), ".core": core, ".core.dynamo_bridge": bridge}
    for name, module in stand_ins.items():
        monkeypatch.setitem(sys.modules, f"torch_xla{name}", module)

    options |= {"target": "xla"}
    model, tokens = GPT(32, 2, 1, 8), torch.randint(256, (2, 8))
    fast = recipe("XLA and MPS", model=model)["fast"]
    with Kernels() as kernels:
        (torch.autocast("cpu")(fast) if ambient else fast)(tokens).sum().backward()
    assert set(kernels.matrix) == {BF16}
    assert len(graphs) == 2
    assert set.union(*map(namespaces, graphs)) <= {"aten", "_operator"}


def test_inductor_gets_only_aten_ops_for_mps(options, monkeypatch):
    from torch._inductor import compile_fx

    graphs, settings = [], {}

    def stand_in(gm, inputs, config_patches=None, **keywords):
        settings.update(config_patches or {})
        graphs.append(gm)
        return gm.forward

    monkeypatch.setattr(compile_fx, "compile_fx", stand_in)
    options |= {"inner": "inductor", "target": "mps", "dtype": "fp16"}
    fast, tokens = torch.compile(GPT(32, 2, 1, 8), backend="amp_fx"), torch.randint(256, (2, 8))
    assert set(matrix_dtypes(fast, tokens)) == {FP16}
    assert not [name for name in namespaces(graphs[0].graph) if "amp_fx" in name]
    assert not [name for name in settings if "custom" in name]
