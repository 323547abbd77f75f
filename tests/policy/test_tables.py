"""Every row of every table, against the real torch.autocast where there is one."""

import contextlib
import warnings

import pytest
import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal import autocast_test_lists
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import amp_fx
from amp_fx import Policy, Role
from amp_fx.compat import TORCH_VERSION
from amp_fx.policy import ops, tables
from tests.support import BF16, FP16, FP32, Kernels
from tests.support.op_samples import sample

KEYS = {"cpu": "CPU", "cuda": "CUDA", "mps": "MPS", "xpu": "XPU"}
pytestmark = pytest.mark.filterwarnings("ignore")


def rows(device):
    """The rows that are ATen ops of this torch. flex_attention has tests of its own."""
    table = tables.table(f"autocast-{device}")
    registered = registered_ops(device) if device in KEYS else set(table)
    return [name for name in table if name in registered and hasattr(torch.ops.aten, name)]


def registered_ops(device):
    names = torch._C._dispatch_get_registrations_for_dispatch_key(f"Autocast{KEYS[device]}")
    aten = (name[6:].partition(".")[0] for name in names if name.startswith("aten::"))
    return {ops.from_name(name).name for name in aten}


@contextlib.contextmanager
def autocast(device, dtype):
    """Set the dispatcher's state directly, since torch.autocast refuses an absent device."""
    old = torch.get_autocast_dtype(device)
    torch.set_autocast_enabled(device, True)
    torch.set_autocast_dtype(device, dtype)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device, False)
        torch.set_autocast_dtype(device, old)
        torch.clear_autocast_cache()


def as_graph(function, args, kwargs, fed):
    """A graph of one call and its inputs. The first `fed` floats pass through a matmul first."""
    leaves, spec = tree_flatten((args, kwargs))
    graph, inputs, nodes = fx.Graph(), [], {}
    for leaf in leaves:
        if torch.is_tensor(leaf) and id(leaf) not in nodes:
            nodes[id(leaf)] = graph.placeholder(f"x{len(inputs)}")
            inputs.append(leaf)
    one = graph.placeholder("one")
    for leaf in [leaf for leaf in inputs if leaf.dtype == FP32][:fed]:
        column = graph.call_method("reshape", (nodes[id(leaf)], -1, 1))
        product = graph.call_function(torch.mm, (column, one))
        nodes[id(leaf)] = graph.call_method("view", (product, list(leaf.shape)))
    args, kwargs = tree_unflatten([nodes.get(id(leaf), leaf) for leaf in leaves], spec)
    kind = "call_method" if isinstance(function, str) else "call_function"
    call = graph.create_node(kind, function, tuple(args), kwargs, name="subject")
    results = function_results(function, leaves, spec)
    if isinstance(results, tuple):
        call = tuple(fx.Proxy(call)[i].node for i in range(len(results)))
    graph.output(call)
    return fx.GraphModule({}, graph), [*inputs, inputs[0].new_ones((1, 1), dtype=FP32)]


def function_results(function, leaves, spec):
    args, kwargs = tree_unflatten(leaves, spec)
    if isinstance(function, str):
        return getattr(args[0], function)(*args[1:], **kwargs)
    return function(*args, **kwargs)


class Subject(fx.Interpreter):
    """Runs a graph, and keeps the results of its call as they were before any cast back."""

    def run_node(self, node):
        result = super().run_node(node)
        if node.name == "subject":
            self.results = [
                t for t in tree_leaves(result) if torch.is_tensor(t) and t.dtype != torch.uint8
            ]
        return result

    @classmethod
    def of(cls, gm, inputs):
        subject = cls(gm)
        subject.run(*inputs)
        return subject.results


def fed_count(role):
    """Give each row the inputs that its role changes: float32, 16-bit, or one of each."""
    return {Role.LOW: 0, Role.FP32: 99, Role.FOLLOW: 1}[role]


class Shapeless(TorchDispatchMode):
    """Stands in for the kernels that have no fake implementation, keeping only the dtype."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.__name__.partition(".")[0]
        if name.startswith(("_convolution", "cudnn_conv", "_mps_conv", "grid_sampler_2d")):
            return torch.empty_like(args[0])
        if name in ("_thnn_fused_gru_cell", "_lstm_mps"):
            return tuple(torch.empty_like(args[0]) for _ in func._schema.returns)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("device", KEYS)
def test_table_has_every_op_that_autocast_registers(device):
    assert registered_ops(device) - set(tables.table(f"autocast-{device}")) == set()


@pytest.mark.parametrize("device", KEYS)
def test_table_has_no_op_that_autocast_leaves_alone(device):
    extra = set(tables.table(f"autocast-{device}")) - registered_ops(device)
    # These are registered in some of the supported torch versions, or from Python.
    if not torch.backends.cudnn.is_available():  # only a build with cuDNN registers it
        extra -= {"_cudnn_rnn"}
    assert extra <= {"flex_attention", "cholesky", "qr", "linalg_matrix_sqrth"}


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("name", rows("cpu"))
def test_cpu_row_gives_the_dtype_and_bits_of_autocast(name, dtype):
    role = tables.table("autocast-cpu")[name]
    gm, inputs = as_graph(*sample(name), {}, fed_count(role))
    try:
        with autocast("cpu", dtype):
            want = Subject.of(gm, inputs)
    except RuntimeError as error:
        assert name == "mkldnn_rnn_layer", error
        pytest.skip(f"oneDNN has no {dtype} LSTM for this CPU")
    got = Subject.of(amp_fx.rewrite(gm, inputs, policy="autocast", dtype=dtype), inputs)
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert (got[0].dtype == dtype) == (role is Role.LOW)


@pytest.mark.parametrize(
    ("device", "name"), [(d, name) for d in ("cuda", "mps", "xpu") for name in rows(d)]
)
def test_accelerator_row_gives_the_dtype_of_autocast(device, name):
    role = tables.table(f"autocast-{device}")[name]
    function, args = sample(name)
    if name == "_cudnn_rnn":
        pytest.skip("its autocast kernel needs a real GPU")
    if name == "scaled_dot_product_attention" and device != "cuda" and TORCH_VERSION < (2, 16):
        return check_attention_without_its_kernel(device, function, args)
    with FakeTensorMode(), Shapeless():
        args = tree_map_only(
            torch.Tensor, lambda t: torch.empty(t.shape, dtype=t.dtype, device=device), args
        )
        gm, inputs = as_graph(function, args, {}, fed_count(role))
        got = Subject.of(amp_fx.rewrite(gm, inputs, policy="autocast"), inputs)
        assert got[0].dtype == (FP16 if role is Role.LOW else FP32)
        with autocast(device, FP16):
            if name == "binary_cross_entropy":
                with pytest.raises(RuntimeError, match="unsafe to autocast"):
                    Subject.of(gm, inputs)
            else:
                assert [t.dtype for t in got] == [t.dtype for t in Subject.of(gm, inputs)]


def check_attention_without_its_kernel(device, function, args):
    """This build cannot choose an attention kernel for the device, but autocast casts first."""
    with FakeTensorMode(), autocast(device, FP16), Kernels() as kernels:
        fakes = [torch.empty(t.shape, device=device) for t in args]
        with pytest.raises(RuntimeError, match="unexpected device type"):
            function(*fakes)
    assert len(kernels.calls["_to_copy"]) == len(args)
    gm, inputs = as_graph(function, args, {}, 0)
    got = Subject.of(amp_fx.rewrite(gm, inputs, policy="autocast", target=device), inputs)
    assert got[0].dtype == FP16


@pytest.mark.parametrize("name", rows("xla"))
def test_xla_row_runs_in_the_dtype_of_its_role(name):
    role = tables.table("autocast-xla")[name]
    gm, inputs = as_graph(*sample(name), {}, fed_count(role))
    got = Subject.of(amp_fx.rewrite(gm, inputs, policy="autocast-xla"), inputs)
    assert got[0].dtype == (BF16 if role is Role.LOW else FP32)


@pytest.mark.parametrize(
    "name", sorted(op for op in ops.MATRIX - {"flex_attention"} if hasattr(torch.ops.aten, op))
)
def test_default_table_lowers_all_matrix_work(name):
    gm, inputs = as_graph(*sample(name), {}, 0)
    got = Subject.of(amp_fx.rewrite(gm, inputs, cost_model=False), inputs)
    assert got[0].dtype == BF16
    torch.testing.assert_close(got[0].float(), Subject.of(gm, inputs)[0], rtol=2e-2, atol=0)


def pytorch_lists(lists):
    """(function, args, kwargs) for each entry of one of PyTorch's autocast test lists."""
    for group, entries in vars(lists).items():
        for name, args, *rest in entries if group != "banned" else ():
            space = {"nn": torch._C._nn, "linalg": torch._C._linalg}.get(group.split("_")[0], torch)
            function = name if group.startswith("methods") else getattr(space, name)
            if name == "einsum":  # listed with an equation that does not fit its arguments
                args, rest = ("ij,jk->ik", *rest[0]), []
            yield name, function, args, rest[0] if rest and isinstance(rest[0], dict) else {}


def check_against_autocast(function, args, kwargs, device, dtype):
    """PyTorch's lists give 16-bit inputs. Ours come from a lowered matmul, as in a model."""
    narrow = [t for t in tree_leaves(args) if torch.is_tensor(t) and t.dtype == dtype]
    wide = {id(t): t.float() for t in narrow}
    args = tree_map_only(torch.Tensor, lambda t: wide.get(id(t), t), args)
    gm, inputs = as_graph(function, args, kwargs, len(wide))
    with autocast(device, dtype):
        want = Subject.of(gm, inputs)
    result = amp_fx.rewrite(gm, inputs, policy="autocast", dtype=dtype)
    if "subject" not in result.code:  # a composite, inlined
        return tree_leaves(result(*inputs)), [t.to(FP32) for t in want]
    return Subject.of(result, inputs), want


def test_pytorch_cpu_lists():
    cases = list(pytorch_lists(autocast_test_lists.AutocastCPUTestLists(torch.device("cpu"))))
    assert len(cases) > 50
    for name, function, args, kwargs in cases:
        other_half = tree_map_only(torch.Tensor, lambda t: t.dtype == FP16, args)
        dtype = FP16 if any(leaf is True for leaf in tree_leaves(other_half)) else BF16
        got, want = check_against_autocast(function, args, kwargs, "cpu", dtype)
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True, msg=name)


def test_pytorch_cuda_lists():
    with warnings.catch_warnings(action="ignore"):
        cases = list(pytorch_lists(autocast_test_lists.AutocastTestLists(torch.device("cpu"))))
    cases = [case for case in cases if case[0] != "equal"]  # it reads data, and returns no tensor
    assert len(cases) > 100
    for name, function, args, kwargs in cases:
        with FakeTensorMode(), Shapeless():
            args = tree_map_only(
                torch.Tensor, lambda t: torch.empty(t.shape, dtype=t.dtype, device="cuda"), args
            )
            got, want = check_against_autocast(function, args, kwargs, "cuda", FP16)
        assert [t.dtype for t in got] == [t.dtype for t in want], name


@pytest.mark.parametrize("name", tables.BUILT_IN)
def test_attention_is_low_in_every_table(name):
    table = Policy.named(name).table()
    assert table["scaled_dot_product_attention"] is table["flex_attention"] is Role.LOW
