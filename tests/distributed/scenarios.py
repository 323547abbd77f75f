"""What each rank runs. A scenario checks its own rank, and returns what the ranks must share."""

import contextlib
import copy
import warnings
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, parallel
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

from amp_fx import AmpFxWarning, Policy
from amp_fx.passes import pipeline
from tests.support import BF16, FP32, Kernels, assert_rounded, error, matrix_dtypes
from tests.support.no_cost_model import compiled

WIDTH = 32
FLOAT32_HEAD = Policy().with_rule(module="head", role="fp32")


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        h = self.norm(x)
        qkv = (f(h).unflatten(-1, (-1, 8)).transpose(1, 2) for f in (self.q, self.k, self.v))
        x = x + self.out(F.scaled_dot_product_attention(*qkv).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(x)))


class Net(nn.Module):
    def __init__(self, depth=2, width=WIDTH):
        super().__init__()
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, 5)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


@contextlib.contextmanager
def plans():
    """The plans made meanwhile, as text. The ranks must not talk while they make them."""
    made, run = [], pipeline.run

    def sent():
        return dist.group.WORLD._get_sequence_number_for_group()

    def recording(gm, *args, **kwargs):
        before, plan = sent(), run(gm, *args, **kwargs)
        assert sent() == before
        made.append(str(plan))
        return plan

    with mock.patch.object(pipeline, "run", recording):
        yield made


def step(program, x):
    program(x).float().square().mean().backward()


def gradients(model):
    grads = [weight.grad for weight in model.parameters()]
    return [grad.full_tensor() if isinstance(grad, DTensor) else grad for grad in grads]


def assert_matches_one_process(model, reference, x, tolerance=2e-2):
    step(reference, x)
    got, want = gradients(model), gradients(reference)
    assert_rounded(got, want, tolerance)
    assert max(map(error, got, want)) < 2 * tolerance


def mesh():
    return dist.init_device_mesh("cpu", (2,))


def split(model):
    """DDP with buckets so small that Dynamo splits the graph at every few weights."""
    dist._DEFAULT_FIRST_BUCKET_BYTES = 2**12  # Dynamo wants no bucket smaller than the first
    return DDP(model, bucket_cap_mb=0.012)


def ddp(rank, inner, compile_first, ambient):
    model, x = Net(), torch.randn(4, 6, WIDTH)
    reference, options = copy.deepcopy(model), {"inner": inner, "policy": FLOAT32_HEAD}
    program = (
        split(compiled(model, **options)) if compile_first else compiled(split(model), **options)
    )
    program = torch.autocast("cpu")(program) if ambient else program
    with plans() as made:
        step(program, x.chunk(2)[rank])
    assert len(made) > 2, "the graph was not split"
    assert_matches_one_process(model, reference, x)
    with Kernels() as kernels:
        out = program(x.chunk(2)[rank])
    out.sum().backward()
    assert kernels.matrix == [BF16] * 14 + [FP32]
    assert not torch.is_autocast_enabled("cpu")
    return made, [grad.tolist() for grad in gradients(model)]


def ddp_equals_the_unsplit_graph(rank):
    """The split changes no rounding: the mean of each rank's own gradients is the result."""
    model, x = Net(), torch.randn(4, 6, WIDTH)
    alone = copy.deepcopy(model)
    step(compiled(split(model)), x.chunk(2)[rank])
    torch.compiler.reset()
    for half in x.chunk(2):
        step(compiled(alone), half)
    return error(gradients(model), [grad / 2 for grad in gradients(alone)])


class Choices(nn.Module):
    """Makes choices of its own, each of which spans a split."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(8))

    def forward(self, x):
        h = self.layers[0](x)
        view = h[1:]
        with torch.autocast("cpu", enabled=False):
            kept = self.layers[2](self.layers[1](x))
        view.mul_(2)
        with torch.autocast("cpu", torch.float16):
            half = self.layers[4](self.layers[3](kept))
        widened = self.layers[5](half.float())
        return self.layers[7](checkpoint(self.layers[6], h + widened, use_reentrant=False))


def ddp_keeps_the_programs_choices(rank, inner):
    model, x = Choices(), torch.randn(2, 4, 64)
    reference, program = copy.deepcopy(model), compiled(split(model), inner=inner)
    with plans() as made:
        step(program, x[rank])
    assert len(made) > 5
    for half in x:
        (reference(half).square().mean() / 2).backward()
    assert_rounded(gradients(model), gradients(reference))
    with Kernels() as kernels:
        out = program(x[rank])
    out.sum().backward()
    return kernels.matrix


def ddp_accumulates(rank):
    model, x = Net(1), torch.randn(2, 2, 2, 6, WIDTH)
    reference, wrapper = copy.deepcopy(model), split(model)
    program = compiled(wrapper)
    with wrapper.no_sync():
        step(lambda x: program(x) / 2**0.5, x[0, rank])
    step(lambda x: program(x) / 2**0.5, x[1, rank])
    assert_matches_one_process(model, reference, x.flatten(0, 2))


def one_rank_recompiles(rank, engine, inner):
    model, first, second = Net(1), torch.randn(2, 6, WIDTH), torch.randn(2, 9, WIDTH)
    reference, second = copy.deepcopy(model), [second[:, :6].contiguous(), second]
    if engine == "fsdp":
        model.compile(backend="amp_fx", options={"cost_model": False, "inner": inner})
        program = fully_shard(model, mesh=mesh())
    else:
        program = compiled(split(model), inner=inner)
    step(program, first)
    model.zero_grad()
    with plans() as made:
        step(program, second[rank])
    for x in second:
        step(lambda x: reference(x) / 2**0.5, x)
    assert_rounded(gradients(model), gradients(reference))
    return len(made)


def ddp_of_a_sequential(rank):
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8))
    reference, x = copy.deepcopy(model), torch.randn(4, 8)
    with Kernels() as kernels:
        step(torch.autocast("cpu")(compiled(DDP(model))), x.chunk(2)[rank])
    assert_matches_one_process(model, reference, x)
    return set(kernels.matrix)


def fsdp(rank, inner, whole, own_precision):
    model, x = Net(), torch.randn(4, 6, WIDTH)
    reference = copy.deepcopy(model)
    policy = Policy().with_rule(module="*down", role="fp32")
    options = {"cost_model": False, "inner": inner, "policy": policy}
    settings = {"mesh": mesh()}
    if own_precision:
        settings["mp_policy"] = MixedPrecisionPolicy(param_dtype=BF16, reduce_dtype=FP32)
    for block in model.blocks:
        if not whole:
            block.compile(backend="amp_fx", options=options)
        fully_shard(block, **settings)
    fully_shard(model, **settings)
    program = torch.compile(model, backend="amp_fx", options=options) if whole else model
    with plans() as made, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", AmpFxWarning)
        step(program, x.chunk(2)[rank])
    assert_matches_one_process(model, reference, x, 3e-2 if own_precision else 2e-2)
    with Kernels() as kernels:
        out = program(x.chunk(2)[rank])
    out.sum().backward()
    return made, kernels.matrix, [str(w.message) for w in caught if w.category is AmpFxWarning]


def shard_tensors(model, sequence):
    """Megatron's layout. With `sequence`, the stream between the layers is sharded too."""
    stream = {"input_layouts": Shard(1)} if sequence else {}
    back = {"output_layouts": Shard(1)} if sequence else {}
    layout = {name: parallel.ColwiseParallel(**stream) for name in ("q", "k", "v", "up")}
    layout |= {name: parallel.RowwiseParallel(**back) for name in ("out", "down")}
    layout |= {"norm": parallel.SequenceParallel(use_local_output=True)} if sequence else {}
    for block in model.blocks:
        parallel.parallelize_module(block, mesh(), layout)
    head = parallel.ColwiseParallel(**stream, output_layouts=Replicate())
    parallel.parallelize_module(model.head, mesh(), head)


def tensor_parallel(rank, inner, sequence, ambient):
    model, x = Net(1), torch.randn(2, 6, WIDTH)
    model.head = nn.Linear(WIDTH, 6)
    reference = copy.deepcopy(model)
    shard_tensors(model, sequence)
    program = compiled(model, inner=inner, policy=FLOAT32_HEAD, fullgraph=True)
    program = torch.autocast("cpu")(program) if ambient else program
    mine = x.chunk(2, 1)[rank].contiguous() if sequence else x
    with plans() as made:
        step(program, mine)
    assert_matches_one_process(model, reference, x)
    return made, matrix_dtypes(program, mine)


def with_default_options(rank, engine):
    """Large enough for the cost model to lower, with whichever kernels win on each rank."""
    model, x = Net(1, 256), torch.randn(8, 64, 256)
    model.head = nn.Linear(256, 6)
    reference, mine = copy.deepcopy(model), x.chunk(2)[rank]
    if engine == "ddp":
        program = torch.compile(DDP(model, bucket_cap_mb=1), backend="amp_fx")
    elif engine == "fsdp":
        model.compile(backend="amp_fx")
        program = fully_shard(model, mesh=mesh())
    else:
        shard_tensors(model, sequence=False)
        program, mine = torch.compile(model, backend="amp_fx", fullgraph=True), x
    with plans() as made:
        step(program, mine)
    assert_matches_one_process(model, reference, x)
    return made


def one_rank_is_ruined(rank, engine, inner):
    """Only rank 1 gets inputs that 16 bits ruin, so only it repairs its graph."""
    norm = nn.BatchNorm1d(WIDTH, affine=False, track_running_stats=False)
    layers = [nn.Linear(WIDTH, WIDTH), norm, *(nn.Linear(WIDTH, WIDTH) for _ in range(5))]
    model, x = Net(0), torch.randn(16, WIDTH) + 300 * rank
    model.blocks.extend(layers)
    want = model(x)
    if engine == "fsdp":
        model.compile(backend="amp_fx", options={"cost_model": False, "inner": inner})
        program = fully_shard(model, mesh=mesh())
    else:
        program = compiled(split(model), inner=inner)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(3):
            (out := program(x)).square().mean().backward()
            assert error(out, want) < 0.02
    with Kernels() as kernels:
        out = program(x)
    out.sum().backward()
    sent = dist.group.WORLD._get_sequence_number_for_group()
    return kernels.matrix, sum(w.category is AmpFxWarning for w in caught), sent
