"""amp_fx.rewrite, on graphs from symbolic_trace, export and Dynamo."""

import copy
import io
import runpy

import pytest
import torch
from torch import fx, nn

import amp_fx
from amp_fx import AmpFxWarning, OptionError, Policy
from tests.support import BF16, FP32, HAS_TORCHSCRIPT, assert_rounded, error, matrix_dtypes
from tests.support.slices import long

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")


def rewrite(gm, *args, **options):
    return amp_fx.rewrite(gm, args, cost_model=False, **options)


def small_net():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        nn.ConvTranspose2d(8, 4, 3),
        nn.Flatten(),
        nn.Dropout(0.5),
        nn.Linear(256, 4),
    )


def dynamo_graph(model, x):
    captured = []

    def backend(gm, inputs):
        captured.append((gm, list(inputs)))
        return gm.forward

    torch.compile(model, backend=backend, fullgraph=True)(x)
    return captured[0]


def reloaded(model, x):
    file = io.BytesIO()
    torch.export.save(torch.export.export(model, (x,)), file)
    return torch.export.load(file).module(), [x]


TRACERS = {
    "symbolic_trace": lambda model, x: (fx.symbolic_trace(model), [x]),
    "export": lambda model, x: (torch.export.export(model, (x,)).module(), [x]),
    "decomposed": lambda m, x: (torch.export.export(m, (x,)).run_decompositions().module(), [x]),
    "reloaded": reloaded,
    "dynamo": dynamo_graph,
}
every_tracer = pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)


@every_tracer
def test_the_result_is_lowered_and_the_input_is_untouched(trace):
    gm, args = trace(small_net().eval(), torch.randn(2, 3, 8, 8))
    code, want = gm.code, gm(*args)
    result = rewrite(gm, *args)
    assert_rounded(result(*args), want)
    assert matrix_dtypes(result, *args) == [BF16] * 3
    assert (gm.code, error(gm(*args), want)) == (code, 0)
    assert [*map(id, result.parameters())] == [*map(id, gm.parameters())]


@every_tracer
def test_module_rules_use_named_modules_names(trace):
    gm, args = trace(small_net().eval(), torch.randn(2, 3, 8, 8))
    policy = (
        Policy().with_rule(module="6", role="fp32").with_rule(module_type=nn.Conv2d, role="fp32")
    )
    assert matrix_dtypes(rewrite(gm, *args, policy=policy), *args) == [FP32, BF16, FP32]


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.norm = nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8)

    def forward(self, x):
        h = self.a(x)
        h.view(-1).mul_(2)
        h.t().contiguous().zero_()
        return self.a(self.norm(self.b(h.float()) + x)).t(), h[::2]


@every_tracer
def test_writes_and_views_hold_and_a_second_rewrite_changes_nothing(trace):
    gm, args = trace(Mixed(), torch.randn(4, 8))
    once = rewrite(gm, *args)
    assert_rounded(once(*args), gm(*args))
    assert rewrite(once, *args).code == once.code


def test_a_second_rewrite_keeps_the_casts_of_low_inputs():
    args, policy = torch.randn(2, 8, 8), Policy().with_rule(role="low_inputs")
    once = rewrite(fx.symbolic_trace(lambda x, w: x @ w), *args, policy=policy)
    assert_rounded(once(*args), args[0] @ args[1])
    assert rewrite(once, *args, policy=policy).code == once.code


def restored_strides(x, w):
    return ((x @ w)[:1].expand(8, 8) + 4 * torch.eye(8)).view(-1)


def cast_after_a_write(x, w):
    return x.clone().tanh_() @ w


def views_in_an_autocast_block(x, w):
    y = x @ w
    with torch.autocast("cpu"):
        return y[None] @ y.split(8)[0][None]


@pytest.mark.parametrize(
    ("program", "policy"),
    [
        (restored_strides, Policy()),
        (cast_after_a_write, Policy().with_rule(role="low_inputs")),
        (views_in_an_autocast_block, Policy.named("autocast")),
    ],
)
def test_a_second_rewrite_sees_what_the_first_did_to_memory(program, policy):
    codes = []

    def twice(gm, args):
        once = rewrite(gm, *args, policy=policy)
        codes.extend([gm.code, once.code, rewrite(once, *args, policy=policy).code])
        return once

    args = torch.randn(2, 8, 8).unbind()
    assert_rounded(torch.compile(program, backend=twice)(*args), program(*args))
    assert codes[0] != codes[1] == codes[2]


def test_rewriting_changes_no_buffer_and_no_random_state():
    model, x = small_net(), torch.randn(2, 3, 8, 8)
    before, rng = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    result = rewrite(fx.symbolic_trace(model), x)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), rng)
    result(x).sum().backward()
    assert model[1].num_batches_tracked == 1
    assert model[0].weight.grad.dtype == FP32


def test_train_and_eval_still_switch_dropout_and_batch_norm():
    model, x = small_net(), torch.randn(2, 3, 8, 8)
    result = rewrite(fx.symbolic_trace(model), x).eval()
    assert_rounded(result(x), model.eval()(x))


def vit():
    model = pytest.importorskip("torchvision").models.vit_b_16()
    nn.init.normal_(model.heads.head.weight, std=0.02)  # it starts as zeros
    return model, (3, 224, 224)


def resnet():
    return pytest.importorskip("torchvision").models.resnet18(), (3, 64, 64)


def encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    return nn.Sequential(nn.Linear(16, 16), nn.TransformerEncoder(layer, 2)), (5, 16)


@pytest.mark.parametrize(
    ("build", "policy"),
    [
        (encoder, "default"),
        (encoder, "autocast"),
        (resnet, "default"),
        long(resnet, "autocast"),
        long(vit, "default"),
        long(vit, "autocast"),
    ],
)
def test_traced_models_take_other_sizes_and_pass_torchscript(build, policy):
    model, shape = build()
    gm = fx.symbolic_trace(model.eval())
    with torch.no_grad():
        result = rewrite(gm, torch.randn(1, *shape), policy=policy)
        x = torch.randn(2, *shape)
        want = model(x)
        assert set(matrix_dtypes(result, x)) == {BF16}
        assert_rounded(result(x), want, 3e-2)
        if HAS_TORCHSCRIPT:
            assert_rounded(torch.jit.script(result)(x), want, 3e-2)


def test_a_traced_convolution_with_a_bias_runs_from_its_folder(tmp_path):
    x = torch.randn(2, 4, 8, 8)
    result = rewrite(fx.symbolic_trace(nn.Sequential(nn.Conv2d(4, 8, 3))), x)
    result.to_folder(tmp_path, "Saved")
    saved = runpy.run_path(str(tmp_path / "module.py"))["Saved"]()
    assert torch.equal(saved(x), result(x)) and set(matrix_dtypes(saved, x)) == {BF16}


def masked_attention(q, mask):
    return nn.functional.scaled_dot_product_attention(q.expand(2, 2, 4, 8), q, q, mask)


@pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no torch.jit.script")
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_fitted_masks_and_restored_strides_pass_torchscript(dtype):
    args = torch.randn(2, 2, 4, 8), torch.randn(4, 4)
    result = rewrite(fx.symbolic_trace(masked_attention), *args, target="cuda", dtype=dtype)
    assert_rounded(torch.jit.script(result)(*args), masked_attention(*args))


def test_a_layer_with_hooks_keeps_them_and_says_that_it_is_not_lowered():
    model, seen, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), [], torch.randn(4, 8)
    model[1].register_forward_hook(lambda module, args, out: seen.append(args[0].dtype))
    with pytest.warns(AmpFxWarning, match="Linear is not lowered.*hooks"):
        result = rewrite(fx.symbolic_trace(model), x)
    seen.clear()
    assert (matrix_dtypes(result, x), seen) == ([BF16, FP32], [FP32])


@fx.wrap
def needs_data(x):
    return x * 2 if x.sum() > 0 else -x


def test_a_function_that_needs_real_data():
    def program(x):
        return needs_data(x @ x) @ x

    x = torch.rand(4, 4)
    assert_rounded(rewrite(fx.symbolic_trace(program), x)(x), program(x))


def test_exported_autocast_blocks_and_dynamic_sizes_hold():
    class Model(nn.Module):
        def forward(self, x, w):
            with torch.autocast("cpu", enabled=False):
                x = x @ w
            with torch.no_grad():
                return x @ w

    x, w = torch.randn(4, 8), torch.randn(8, 8)
    program = torch.export.export(
        Model(), (x, w), dynamic_shapes=({0: torch.export.Dim("n")}, None)
    )
    assert matrix_dtypes(rewrite(program.module(), x, w), torch.randn(7, 8), w) == [FP32, BF16]


def test_a_graph_rewritten_under_autocast_leaves_the_callers_state_alone():
    x = torch.randn(4, 8)
    with torch.autocast("cpu"):
        result = rewrite(fx.symbolic_trace(nn.Sequential(nn.Linear(8, 8), nn.PReLU())), x)
        inside = result(x)
    assert torch.equal(result(x), inside)
    assert not torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize(
    ("gm", "args", "message"),
    [
        (nn.Linear(8, 8), (torch.ones(8),), "needs a torch.fx.GraphModule, not Linear"),
        (fx.symbolic_trace(nn.Linear(8, 8)), (), "no value for the graph's input 'input'"),
        (fx.symbolic_trace(nn.Linear(8, 8)), (torch.ones(8),) * 2, "1 more values"),
        (fx.symbolic_trace(nn.Linear(8, 8)), (torch.ones(2, 3),), "does not run on the example"),
    ],
)
def test_bad_arguments(gm, args, message):
    with pytest.raises(OptionError, match=message):
        amp_fx.rewrite(gm, args)
