"""Small programs whose matrix work cannot run in 16 bits, and look-alikes whose work can.

The conventions and the pass mark are those of trouble.py.  Each ``case_<name>()`` is well
conditioned in float32, and comes right if its sensitive op alone stays in float32.  Its layers
named ``stem`` and ``head`` are ordinary ones, which are safe in 16 bits.

Each ``harmless_<name>()`` resembles a case, but is accurate in 16 bits and should stay lowered.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

from tests.support.trouble import Net, rand

# ---------------------------------------------------------------- distances and choices


def case_expanded_distance():
    """In a² + b² - 2ab the rounding of ab is as large as the distance between close points."""
    x = rand(32, 16) * 0.3 + 4

    def body(m, x):
        squared = (
            x.square().sum(-1, keepdim=True) + m.centres.square().sum(-1) - 2 * (x @ m.centres.T)
        )
        return m.head(torch.exp(-squared / 2))

    centres = nn.Parameter(torch.randn(24, 16) * 0.3 + 4)
    return Net(body, centres=centres, head=nn.Linear(24, 32, bias=False)), (x,)


def case_codebook_argmin():
    """Rounded distances to 1024 codes pick another code than the nearest one."""
    z = rand(128, 8) + 2

    def body(m, z):
        codes = m.book.weight
        nearest = (codes.pow(2).sum(1) - 2 * torch.matmul(z, codes.t())).argmin(1)
        return m.head(m.book(nearest))

    book = nn.Embedding.from_pretrained(torch.randn(1024, 8) + 2, freeze=False)
    return Net(body, book=book, head=nn.Linear(8, 32)), (z,)


def case_matmul_index():
    """Digits combined by a matmul give a token above 256, which bf16 rounds to another token."""
    z = rand(64, 8)

    def body(m, z):
        digits = (z.sigmoid() * 6).round()
        return m.head(m.table((digits @ m.place).long()))

    powers = 7.0 ** torch.arange(4)[:, None]
    place = torch.block_diag(powers, powers)  # two tokens, of four digits each
    return Net(body, place=place, table=nn.Embedding(2560, 16), head=nn.Linear(16, 32)), (z,)


def case_cosine_logits():
    """A scale of 100 turns the rounding of a cosine into a visible change of the probabilities."""
    image = rand(32, 64) * 0.25 + 1
    stem = nn.Linear(64, 256, bias=False)
    with torch.no_grad():
        text = stem(torch.randn(10, 64) * 0.25 + 1)

    def body(m, image, text):
        cosine = F.normalize(m.stem(image), dim=-1) @ F.normalize(text, dim=-1).T
        return (100 * cosine).softmax(-1)

    return Net(body, stem=stem), (image, text)


# ---------------------------------------------------------------- coordinates


def case_sampling_grid():
    """A grid built by a matmul is off by part of a pixel, so grid_sample reads other values."""
    image = rand(1, 8, 128, 128)
    axis = torch.linspace(-0.8, 0.8, 24)
    base = F.pad(torch.cartesian_prod(axis, axis), (0, 1), value=1.0)[None]
    theta = torch.tensor([[[0.95, -0.2, 0.03], [0.2, 0.95, -0.05]]])

    def body(m, image, theta):
        grid = torch.bmm(m.base, theta.transpose(1, 2)).view(1, 24, 24, 2)
        return m.head(F.grid_sample(image, grid, align_corners=False).permute(0, 2, 3, 1))

    return Net(body, base=base, head=nn.Linear(8, 16)), (image, theta)


def case_rigid_transform():
    """A 4x4 pose applied to map coordinates near 2000 misplaces nearby points by metres."""
    origin = torch.tensor([1800.0, -2300.0, 40.0])
    points = rand(64, 3) * 10 + origin
    pose = torch.eye(4)
    pose[:2, :2] = torch.tensor([[0.8, -0.6], [0.6, 0.8]])
    pose[:3, 3] = -pose[:3, :3] @ origin

    def body(m, points, pose):
        local = F.pad(points, (0, 1), value=1.0) @ pose.T
        return m.head(local[:, :3])

    return Net(body, head=nn.Linear(3, 32)), (points, pose)


def case_sine_layer():
    """A convolution's rounded result, times a frequency of 30, reaches sin with the wrong phase."""
    coords = rand(1, 2, 16, 16) * 2

    def body(m, coords):
        return m.head(torch.sin(30 * m.phase(coords)).movedim(1, -1))

    return Net(body, phase=nn.Conv2d(2, 32, 1), head=nn.Linear(32, 8)), (coords,)


# ---------------------------------------------------------------- the program's own guard


def case_cuda_guard_on_cpu():
    """An autocast-off block that names CUDA does not protect its cancelling projection on a CPU."""
    x = rand(16, 32) + 100
    contrast = torch.randn(8, 32)

    def body(m, x):
        with torch.autocast("cuda", enabled=False):
            h = F.linear(x, m.contrast)
        return m.head(h)

    contrast = nn.Parameter(contrast - contrast.mean(1, keepdim=True))
    return Net(body, contrast=contrast, head=nn.Linear(8, 32)), (x,)


# ---------------------------------------------------------------- fixed filters


def case_conv_stft_log():
    """Rounding in an STFT by conv1d raises the noise floor, which the log shows in quiet bins."""
    wave = rand(1, 1, 2048) * 1e-4 + torch.sin(0.3 * torch.arange(2048))
    angle = 2 * math.pi / 128 * torch.outer(torch.arange(1.0, 64), torch.arange(128.0))
    basis = (torch.cat([angle.cos(), angle.sin()]) * torch.hann_window(128))[:, None]

    def body(m, wave):
        real, imag = F.conv1d(wave, m.basis, stride=64).chunk(2, 1)
        return m.head(torch.log(real**2 + imag**2 + 1e-9).mT)

    return Net(body, basis=basis, head=nn.Linear(63, 32)), (wave,)


def case_ssim_variance():
    """In conv(x²) - conv(x)² the rounding of each term exceeds the variance of a flat image."""
    x = rand(1, 3, 32, 32) * 0.03 + 0.7
    y = x + torch.randn_like(x) * 0.02
    bell = torch.softmax(-torch.arange(-5.0, 6).square() / 4.5, 0)
    window = torch.outer(bell, bell).repeat(3, 1, 1, 1)

    def body(m, x, y):
        def blur(image):
            return F.conv2d(image, m.window, groups=3)

        mx, my = blur(x), blur(y)
        vx, vy, cov = blur(x * x) - mx * mx, blur(y * y) - my * my, blur(x * y) - mx * my
        return m.head(
            (2 * mx * my + 1e-4)
            * (2 * cov + 9e-4)
            / ((mx * mx + my * my + 1e-4) * (vx + vy + 9e-4))
        )

    return Net(body, window=window, head=nn.Linear(22, 32, bias=False)), (x, y)


def case_laplacian_stencil():
    """A five-point stencil cancels a smooth field and leaves mostly the rounding of its input."""
    axis = torch.arange(48) * 0.1
    phase = rand(4, 1, 1, 1)
    field = torch.sin(axis[:, None] + phase) * torch.cos(axis - phase)
    stencil = torch.tensor([[[[0.0, 1, 0], [1, -4, 1], [0, 1, 0]]]])

    def body(m, field):
        return m.head(F.conv2d(field, m.stencil) / 0.1**2)

    return Net(body, stencil=stencil, head=nn.Linear(46, 16)), (field,)


def case_trend_removal():
    """A series minus its moving average is smaller than the rounding of that average."""
    series = rand(4, 1, 96) + torch.linspace(300, 340, 96)

    def body(m, series):
        trend = F.conv1d(F.pad(series, (4, 4), mode="replicate"), m.box)
        return m.head(series - trend)

    return Net(body, box=torch.full((1, 1, 9), 1 / 9), head=nn.Linear(96, 24)), (series,)


# ---------------------------------------------------------------- the range of fp16


def case_mel_power():
    """The power of a loud tone passes 65504 on its way into the mel filterbank."""
    frames = rand(8, 1024) * 0.05 + 0.9 * torch.sin(2 * math.pi / 16 * torch.arange(1024))
    peaks = torch.logspace(0.7, 2.65, 24)
    bank = (1 - (torch.arange(513)[:, None] - peaks).abs() / (0.25 * peaks)).clamp(min=0)

    def body(m, frames):
        power = torch.fft.rfft(frames).abs().square()
        return m.head(torch.log(power @ m.bank + 1e-6))

    return Net(body, bank=bank, head=nn.Linear(24, 32)), (frames,)


def case_gram_matrix():
    """A Gram matrix sums over 4096 positions and passes 65504 before it is averaged."""
    pixels = rand(2, 4096, 8) * 16

    def body(m, pixels):
        features = m.stem(pixels).relu()
        return torch.bmm(features.mT, features) / features.shape[1]

    return Net(body, stem=nn.Linear(8, 16)), (pixels,)


def case_one_hot_sums():
    """Cluster sums taken by a one-hot matmul pass 65504, though their means are small."""
    x = rand(4096, 8) * 20 + 100

    def body(m, x, cluster):
        member = F.one_hot(cluster, 4).to(x.dtype)
        return m.head(member.T @ x / member.sum(0)[:, None])

    return Net(body, head=nn.Linear(8, 32)), (x, torch.randint(4, (4096,)))


def case_linear_attention():
    """Linear attention's kᵀv and its normaliser grow with the sequence and pass 65504."""
    x = rand(1, 4096, 16) + 1

    def body(m, x):
        q, k, v = m.stem(x).chunk(3, -1)
        q, k = F.elu(q) + 1, F.elu(k) + 1
        return q @ (k.mT @ v) / (q @ k.sum(1)[..., None])

    return Net(body, stem=nn.Linear(16, 96)), (x,)


def case_late_scale():
    """Scores pass 65504 in the matmul, before the division that would bring them back."""
    q = rand(16, 512) * 6 + 12

    def body(m, q, k):
        return m.head(q @ k.T / 512)

    return Net(body, head=nn.Linear(24, 32)), (q, torch.randn(24, 512) * 6 + 12)


def case_sinkhorn():
    """The kernel exp(-cost / eps) underflows in fp16, and Sinkhorn's iterations divide by zero."""
    cost = rand(24, 24).sigmoid() * 0.4 + 1

    def body(m, cost, values):
        kernel = torch.exp(-cost / 0.05)
        v = torch.ones_like(cost[:, :1])
        for _ in range(4):
            u = 1 / (kernel @ v)
            v = 1 / (kernel.T @ u)
        return m.head((u * kernel * v.T) @ values)

    return Net(body, head=nn.Linear(16, 32)), (cost, torch.randn(24, 16))


# ---------------------------------------------------------------- look-alikes


def harmless_residual_subtraction():
    """A learned block is subtracted from its input, as a trend would be, but nothing cancels."""
    x = rand(32, 64)
    block = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64))
    return Net(lambda m, x: m.head(x - m.block(x)), block=block, head=nn.Linear(64, 16)), (x,)


def harmless_greedy_token():
    """A language model's head feeds argmax over 2048 tokens, and the winner is clear."""
    noise = rand(16, 64)
    table, head = nn.Embedding(2048, 64), nn.Linear(64, 2048, bias=False)
    hidden = F.normalize(head.weight.detach()[::128], dim=-1) * 16 + noise * 0.3

    def body(m, hidden):
        return m.table(m.head(m.norm(hidden)).argmax(-1))

    return Net(body, norm=nn.LayerNorm(64), head=head, table=table), (hidden,)


def harmless_attention_scale():
    """Attention divides by the root of its width after the matmul, with scores of ordinary size."""
    x = rand(2, 32, 64)

    def body(m, x):
        q, k, v = m.stem(x).chunk(3, -1)
        return m.head((q @ k.mT / math.sqrt(64)).softmax(-1) @ v)

    return Net(body, stem=nn.Linear(64, 192), head=nn.Linear(64, 64)), (x,)


def harmless_log_softmax():
    """A linear layer feeds a logarithm, but log_softmax does not magnify small values."""
    x = rand(32, 64)
    return Net(lambda m, x: m.head(x).log_softmax(-1), head=nn.Linear(64, 100)), (x,)


def harmless_snake():
    """A convolution feeds sin in a snake activation, whose frequency is about 1."""
    x = rand(2, 16, 64)

    def body(m, x):
        h = m.stem(x)
        return m.head(h + torch.sin(m.alpha * h).square() / m.alpha)

    alpha = nn.Parameter(torch.rand(32, 1) + 0.5)
    return Net(
        body, stem=nn.Conv1d(16, 32, 7, padding=3), alpha=alpha, head=nn.Conv1d(32, 16, 1)
    ), (x,)


def harmless_frozen_depthwise():
    """A depthwise convolution has frozen weights, as a stencil has, but they cancel nothing."""
    x = rand(2, 16, 16, 16)
    depthwise = nn.Conv2d(16, 16, 3, padding=1, groups=16, bias=False).requires_grad_(False)
    return nn.Sequential(depthwise, nn.ReLU(), nn.Conv2d(16, 16, 1)), (x,)


CASES = {name[5:]: case for name, case in list(globals().items()) if name.startswith("case_")}
HARMLESS = {
    name[9:]: case for name, case in list(globals().items()) if name.startswith("harmless_")
}

# These are right in bf16, and fail only in fp16, through overflow or underflow.
FP16_RANGE = (
    "mel_power",
    "gram_matrix",
    "one_hot_sums",
    "linear_attention",
    "late_scale",
    "sinkhorn",
)
