"""Programs that 16 or 8 bits ruin for reasons that only their data shows.

Each case returns a model and its arguments. The model's second result comes from an ordinary
layer, ``side``, which must stay lowered.
"""

import itertools

import torch
import torch.nn.functional as F
from torch import nn

from tests.support.trouble import Net

CASES = {}


def case(dtype="bf16"):
    def register(build):
        def with_side():
            torch.manual_seed(0)
            body, x, parts = build()
            both = lambda m, x, other: (body(m, x), m.side(other))  # noqa: E731
            return Net(both, side=nn.Linear(64, 64), **parts), (x, torch.randn(64, 64))

        CASES[build.__name__] = with_side, dtype
        return build

    return register


def mlp(*widths, activation=nn.Tanh):
    layers = [(nn.Linear(a, b), activation()) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*[layer for pair in layers for layer in pair][:-1])


@case()
def regression_residual():
    fit, x = nn.Linear(24, 6), torch.randn(48, 24)
    observed = fit(x).detach() + 0.003 * torch.randn(48, 6)
    return lambda m, x: m.observed - m.fit(x), x, {"fit": fit, "observed": observed}


@case()
def central_difference_of_a_deep_network():
    parts = {"field": mlp(3, 24, 24, 24, 24, 24, 2)}
    return lambda m, x: (m.field(x + 0.02) - m.field(x - 0.02)) * 25, torch.randn(48, 3), parts


@case()
def pressures_in_pascals():
    parts = {"stem": nn.Conv1d(4, 12, 3), "norm": nn.InstanceNorm1d(12)}
    return lambda m, x: m.norm(m.stem(x)), 101_325 + 200 * torch.randn(4, 4, 32), parts


@case()
def logits_with_a_common_offset():
    head = nn.Linear(16, 700)
    head.bias.data -= 150
    return lambda m, x: m.head(x).log_softmax(-1), torch.randn(12, 16), {"head": head}


@case()
def slow_rotation():
    def body(m, x):
        for _ in range(50):
            x = F.linear(x, m.step)
        return x

    skew = torch.randn(12, 12) * 1e-3
    return body, torch.randn(8, 12), {"step": nn.Parameter(1.0018 * torch.eye(12) + skew - skew.T)}


@case()
def student_minus_teacher():
    teacher, student = mlp(12, 24, 8), mlp(12, 24, 8)
    student.load_state_dict({k: v * 1.002 for k, v in teacher.state_dict().items()})
    parts = {"teacher": teacher, "student": student}
    return lambda m, x: m.student(x) - m.teacher(x), torch.randn(32, 12), parts


@case()
def total_energies():
    readout = mlp(12, 24, 1)
    readout[-1].bias.data -= 20_000
    return lambda m, x: m.readout(x), 3 * torch.randn(40, 12), {"readout": readout}


@case()
def phases_of_a_late_time():
    parts = {"clock": nn.Linear(2, 16)}
    return lambda m, x: m.clock(x).remainder(1.0), 200 * torch.rand(32, 2), parts


@case()
def covariance_from_raw_moments():
    def body(m, x):
        h = m.project(x)
        return h.T @ h / len(h) - torch.outer(h.mean(0), h.mean(0))

    return body, 30 + torch.randn(96, 8), {"project": nn.Linear(8, 8)}


@case()
def attention_with_a_large_key_bias():
    q, k, v = (nn.Linear(16, 16) for _ in range(3))
    k.bias.data += 300

    def body(m, x):
        return F.scaled_dot_product_attention(m.q(x), m.k(x), m.v(x))

    return body, 2 * torch.randn(2, 1, 24, 16), {"q": q, "k": k, "v": v}


@case()
def unsharp_mask_of_a_bright_image():
    blur = nn.Conv2d(3, 3, 3, padding=1, padding_mode="replicate", bias=False)
    blur.weight.data = torch.eye(3)[..., None, None] * torch.full((3, 3), 1 / 9)
    return lambda m, x: x - m.blur(x), 240 + torch.randn(2, 3, 12, 12), {"blur": blur}


@case()
def ill_conditioned_round_trip():
    u, v = (torch.linalg.qr(torch.randn(16, 16))[0] for _ in range(2))
    encode, decode = nn.Linear(16, 16, bias=False), nn.Linear(16, 16, bias=False)
    encode.weight.data = u * torch.logspace(0, -3, 16) @ v
    decode.weight.data = encode.weight.data.inverse().contiguous()
    parts = {"encode": encode, "decode": decode}
    return lambda m, x: m.decode(m.encode(x)), torch.randn(32, 16), parts


@case()
def discounted_advantages():
    critic = mlp(8, 24, 1)
    critic[-1].bias.data += 100

    def body(m, x):
        values = m.critic(x)
        return 1 + 0.99 * values[1:] - values[:-1]

    return body, torch.randn(64, 8), {"critic": critic}


@case()
def similarities_at_a_low_temperature():
    def body(m, x):
        z = F.normalize(m.encoder(x), dim=-1)
        return (torch.einsum("id,jd->ij", z[:16], z[16:]) * 8000).softmax(-1)

    encoder = nn.Linear(12, 12)
    encoder.bias.data += 12
    return body, torch.randn(32, 12), {"encoder": encoder}


@case()
def spectrum_above_a_constant():
    source = nn.Linear(8, 64)
    source.bias.data += 120
    return lambda m, x: torch.fft.rfft(m.source(x))[:, 1:], torch.randn(8, 8), {"source": source}


@case()
def checkpointed_norm_of_offset_features():
    def body(m, x):
        return torch.utils.checkpoint.checkpoint(m.block, x, use_reentrant=False)

    block = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16, track_running_stats=False))
    return body, 500 + torch.randn(32, 8), {"block": block}


@case("fp16")
def overflow_before_a_norm():
    stack = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 16), nn.LayerNorm(16))
    stack[0].weight.data *= 500
    stack[2].weight.data *= 500
    return lambda m, x: m.stack(x), torch.randn(16, 8), {"stack": stack}


@case("fp16")
def underflow_of_si_units():
    parts = {"mix": nn.Linear(8, 8, bias=False)}
    return lambda m, x: m.mix(x), 1e-7 * torch.randn(16, 8), parts


@case("int8")
def one_loud_feature():
    stack, x = mlp(64, 64, 64), torch.randn(64, 64)
    x[:, 5] *= 3000
    stack[0].weight.data[:, 5] /= 3000
    return lambda m, x: m.stack(x), x, {"stack": stack}


@case("fp8")
def small_signal_on_a_carrier():
    parts = {"mix": nn.Linear(64, 64), "norm": nn.BatchNorm1d(64), "tail": nn.Linear(64, 64)}
    return lambda m, x: m.tail(m.norm(m.mix(x))), 40 + torch.randn(64, 64), parts
