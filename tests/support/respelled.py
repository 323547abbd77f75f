"""The programs of sensitive.py as other authors would write them, and more look-alikes.

Each of `SPELLINGS` is a case of sensitive.py with another forward, and perhaps more layers.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

from tests.support.sensitive import CASES, HARMLESS
from tests.support.trouble import Net, rand

SPELLINGS = {}


def spells(name, prepare=None):
    """`prepare(model, *args)` may add layers to the case's model, and return other args."""

    def register(body):
        def build():
            model, args = (CASES | HARMLESS)[name]()
            model = model if isinstance(model, Net) else Net(body, layers=model)
            model.body = body
            return model, (prepare and prepare(model, *args)) or args

        SPELLINGS[name, body.__name__] = build
        return body

    return register


def holding(layer, weight, bias=None, frozen=True):
    layer.weight = nn.Parameter(weight.clone(), requires_grad=not frozen)
    layer.bias = None if bias is None else nn.Parameter(bias.clone(), requires_grad=not frozen)
    return layer


def as_layer(name, make, frozen=True):
    return lambda m, *args: m.add_module("layer", holding(make(), getattr(m, name), None, frozen))


def as_input(name):
    return lambda m, *args: (*args, getattr(m, name).detach().clone())


# ---------------------------------------------------------------- distances and choices


@spells("expanded_distance")
def addmm(m, x):
    norms = x.pow(2).sum(1, keepdim=True) + m.centres.pow(2).sum(1)
    return m.head(torch.addmm(norms, x, m.centres.t(), alpha=-2).mul(-0.5).exp())


@spells("expanded_distance")
def in_place(m, x):
    d = F.linear(x, m.centres)
    d.mul_(-2)
    d.add_((x * x).sum(1)[:, None])
    d += (m.centres * m.centres).sum(1)
    return m.head(torch.exp(-d / 2))


@spells("expanded_distance")
def einsums(m, x):
    xx, cc = torch.einsum("nd,nd->n", x, x), torch.einsum("kd,kd->k", m.centres, m.centres)
    return m.head((torch.einsum("nd,kd->nk", x, m.centres) - xx[:, None] / 2 - cc / 2).exp())


@spells("expanded_distance")
def scaled_operand_and_norms(m, x):
    d = -2 * x @ m.centres.T + x.norm(dim=1, keepdim=True) ** 2 + m.centres.norm(dim=1) ** 2
    return m.head(torch.exp(-d / 2))


@spells("expanded_distance")
def gram_diagonal(m, x):
    gram = x[:24] @ x[:24].T
    return m.head(torch.exp(gram - gram.diagonal() / 2 - gram.diagonal()[:, None] / 2))


@spells("codebook_argmin")
def linear_with_bias(m, z):
    codes = m.book.weight
    return m.head(m.book(F.linear(z, 2 * codes, -codes.square().sum(1)).argmax(-1)))


@spells("codebook_argmin", lambda m, z: (z, m.book.weight.detach().square().sum(1)))
def stored_norms(m, z, norms):
    return m.head(m.book((norms - 2 * z.mm(m.book.weight.T)).min(1).indices))


@spells("codebook_argmin")
def cosines(m, z):
    return m.head(m.book((F.normalize(z) @ F.normalize(m.book.weight).T).argmax(1)))


@spells("matmul_index", as_input("place"))
def rounded_then_cast(m, z, place):
    tokens = torch.einsum("nd,dk->nk", (z.sigmoid() * 6).round(), place)
    return m.head(m.table.weight[tokens.round().clamp(0, 2559).to(torch.int64)])


@spells("matmul_index")
def matrix_by_vector(m, z):
    return m.head(m.table(torch.mv((z.sigmoid() * 6).round(), m.place[:, 0]).int()))


@spells("cosine_logits", lambda m, *_: m.register_parameter("t", nn.Parameter(torch.tensor(4.6))))
def learned_scale(m, image, text):
    image = m.stem(image)
    image, text = image / image.norm(dim=1, keepdim=True), text / text.norm(dim=1, keepdim=True)
    return (m.t.exp() * image @ text.t()).softmax(-1)


@spells("cosine_logits")
def temperature(m, image, text):
    image = m.stem(image)
    image = image * image.square().sum(-1, keepdim=True).rsqrt()
    return F.log_softmax(F.linear(image, F.normalize(text)) / 0.01, -1).exp()


@spells("cosine_logits", lambda m, image, text: (image, F.normalize(text)))
def stored_unit_vectors(m, image, text):
    return torch.softmax(100 * F.normalize(m.stem(image)) @ text.T, 1)


@spells("cosine_logits")
def divided_afterwards(m, image, text):
    image = m.stem(image)
    lengths = image.norm(dim=1)[:, None] * text.norm(dim=1)
    return (torch.einsum("id,td->it", image, text) / lengths).mul(100).softmax(-1)


# ---------------------------------------------------------------- coordinates


@spells("sampling_grid")
def stacked(m, image, theta):
    x, y = torch.einsum("bij,bnj->ibn", theta, m.base).unbind(0)
    grid = torch.stack([x, y], -1).clamp(-1, 1).reshape(1, 24, 24, 2)
    return m.head(F.grid_sample(image, grid=grid, align_corners=True).movedim(1, -1))


@spells("sampling_grid")
def written_into_a_grid(m, image, theta):
    grid = image.new_zeros(1, 24, 24, 2)
    grid[..., 0] = (m.base @ theta[0, 0]).view(1, 24, 24)
    grid[..., 1] = (m.base @ theta[0, 1]).view(1, 24, 24)
    return m.head(F.grid_sample(image, grid, align_corners=False).movedim(1, -1))


@spells("sampling_grid")
def affine_grid(m, image, theta):
    theta = theta @ (0.9 * torch.eye(3))
    grid = F.affine_grid(theta, [1, 8, 24, 24], align_corners=False)
    return m.head(F.grid_sample(image, grid, align_corners=False).movedim(1, -1))


@spells("rigid_transform")
def rotation_and_shift(m, points, pose):
    return m.head(torch.addmm(pose[:3, 3], points, pose[:3, :3].T))


@spells("rigid_transform")
def columns(m, points, pose):
    return m.head((pose @ torch.cat([points, torch.ones_like(points[:, :1])], 1).T)[:3].T)


@spells("rigid_transform", lambda m, p, pose: (F.pad(p, (0, 1), value=1.0)[None], pose[None]))
def homogeneous_input(m, points, pose):
    return m.head(torch.einsum("bij,bnj->bni", pose, points)[..., :3])


def _pose_layer(m, points, pose):
    m.layer = holding(nn.Linear(3, 3), pose[:3, :3], pose[:3, 3], frozen=False)
    return (points,)


@spells("rigid_transform", _pose_layer)
def learned_pose(m, points):
    return m.head(m.layer(points))


@spells("sine_layer", lambda m, x: m.register_buffer("omega", torch.tensor(30.0)))
def stored_frequency(m, coords):
    return m.head(m.phase(coords).mul_(m.omega).cos().movedim(1, -1))


@spells("sine_layer")
def scaled_weights(m, coords):
    return m.head(F.conv2d(coords, 30 * m.phase.weight, m.phase.bias).sin().movedim(1, -1))


# ---------------------------------------------------------------- fixed filters


@spells("conv_stft_log", as_layer("basis", lambda: nn.Conv1d(1, 126, 128, 64), frozen=False))
def learned_basis(m, wave):
    spectrum = m.layer(wave).unflatten(1, (2, 63))
    return m.head(spectrum.pow(2).sum(1).sqrt().clamp(min=1e-5).log10().mT)


@spells("conv_stft_log")
def frames(m, wave):
    spectrum = wave[0].unfold(-1, 128, 64) @ m.basis[:, 0].T
    return m.head(torch.complex(spectrum[..., :63], spectrum[..., 63:]).abs().add(1e-5).log())


@spells("conv_stft_log", as_input("basis"))
def through_a_filterbank(m, wave, basis):
    real, imag = (F.conv1d(wave, half, stride=64).mT for half in basis.chunk(2))
    return m.head(((real * real + imag * imag) @ torch.eye(63) + 1e-9).log())


def _ssim(m, mx, my, xx, yy, xy):
    vx, vy, cov = xx - mx.pow(2), yy - my.pow(2), xy - mx * my
    return m.head((2 * cov + 9e-4) / (vx + vy + 9e-4))


@spells("ssim_variance", as_input("window"))
def one_convolution(m, x, y, window):
    return _ssim(m, *F.conv2d(torch.cat([x, y, x * x, y * y, x * y]), window, groups=3).split(1))


@spells("ssim_variance", as_input("window"))
def separable(m, x, y, window):
    row = window.sum(2, keepdim=True)
    images = (x, y, x**2, y**2, x * y)
    return _ssim(m, *(F.conv2d(F.conv2d(i, row, groups=3), row.mT, groups=3) for i in images))


@spells("ssim_variance", as_layer("window", lambda: nn.Conv2d(3, 3, 11, groups=3)))
def frozen_window(m, x, y):
    return _ssim(m, *map(m.layer, (x, y, x.square(), y.square(), y * x)))


@spells("laplacian_stencil", as_layer("stencil", lambda: nn.Conv2d(1, 1, 3), frozen=False))
def in_a_layer(m, field):
    return m.head(m.layer(field) * 100)


@spells("laplacian_stencil")
def literal_weights(m, field):
    stencil = torch.tensor([[0.0, 100, 0], [100, -400, 100], [0, 100, 0]])
    return m.head(F.conv2d(field, stencil[None, None]))


@spells("laplacian_stencil", lambda m, field: (field, m.stencil.clone(), torch.tensor(0.1)))
def given_spacing(m, field, stencil, h):
    return m.head(F.conv2d(field, stencil) / h**2)


@spells("laplacian_stencil")
def patches(m, field):
    return m.head((m.stencil.view(1, 9) @ F.unfold(field, 3)).view(-1, 46, 46) / 0.01)


@spells("trend_removal", as_layer("box", lambda: nn.Conv1d(1, 1, 9, 1, 4, padding_mode="reflect")))
def frozen_box(m, series):
    return m.head(torch.add(series, m.layer(series), alpha=-1))


@spells("trend_removal", as_input("box"))
def padded_by_cat(m, series, box):
    ends = series[..., :1].repeat(1, 1, 4), series[..., -1:].repeat(1, 1, 4)
    rest = series.clone()
    rest -= F.conv1d(torch.cat([ends[0], series, ends[1]], -1), box)
    return m.head(rest)


@spells("trend_removal", as_layer("box", lambda: nn.Conv1d(1, 1, 9), frozen=False))
def learned_box(m, series):
    return m.head(F.pad(series[..., 4:-4] - m.layer(series), (4, 4)))


def _averaging_matrix(m, series):
    near = (torch.arange(96)[:, None] - torch.arange(96)).abs() <= 4
    m.register_buffer("average", near / near.sum(0))


@spells("trend_removal", _averaging_matrix)
def by_a_matrix(m, series):
    return m.head(-(series @ m.average) + series)


# ---------------------------------------------------------------- the range of fp16


@spells("mel_power", lambda m, x: m.add_module("mel", holding(nn.Linear(513, 24), m.bank.T)))
def filterbank_layer(m, frames):
    spectrum = torch.fft.rfft(frames)
    return m.head(m.mel(spectrum.real**2 + spectrum.imag**2).clamp(min=1e-6).log())


@spells("mel_power")
def compressed_by_a_root(m, frames):
    power = torch.view_as_real(torch.fft.rfft(frames)).pow(2).sum(-1)
    return m.head(torch.einsum("fm,tf->tm", m.bank, power) ** 0.25)


@spells("gram_matrix")
def never_divided(m, pixels):
    features = m.stem(pixels).relu()
    return torch.einsum("bnc,bnd->bcd", features, features)


@spells("gram_matrix", lambda m, pixels: (pixels[:, :256] * 4,))
def few_positions(m, pixels):
    features = m.stem(pixels).relu_().mT.contiguous()
    return features.bmm(features.transpose(1, 2)).div_(features[0].numel())


@spells("one_hot_sums")
def by_comparison(m, x, cluster):
    member = (cluster == torch.arange(4)[:, None]).type_as(x)
    return m.head(torch.mm(member, x) * member.sum(1, keepdim=True).clamp(min=1).reciprocal())


@spells("one_hot_sums", lambda m, x, cluster: (x, F.one_hot(cluster).float()))
def given_members(m, x, member):
    return m.head(torch.einsum("nk,nd->kd", member, x) / (member.sum(0).unsqueeze(1) + 1e-6))


@spells("one_hot_sums", lambda m, x, cluster: (x[:256] * 16, cluster[:256]))
def few_members(m, x, cluster):
    member = F.one_hot(cluster, 4).to(x).T
    return m.head((member @ x).div(member.count_nonzero(1)[:, None]))


@spells("linear_attention")
def three_operands(m, x):
    q, k, v = m.stem(x).chunk(3, -1)
    q, k = F.elu(q) + 1, F.elu(k) + 1
    z = 1 / (torch.einsum("nld,nd->nl", q, k.sum(1)) + 1e-6)
    return torch.einsum("nld,nmd,nl->nlm", q, torch.einsum("nsd,nsm->nmd", k, v), z)


@spells("linear_attention", lambda m, x: (x * 2,))
def padded_values(m, x):
    q, k, v = m.stem(x).split(32, -1)
    out = q.relu() @ (k.relu().mT @ F.pad(v, (0, 1), value=1.0))
    return out[..., :-1] / (out[..., -1:] + 1e-6)


@spells("late_scale")
def by_its_own_width(m, q, k):
    return m.head(torch.einsum("id,jd->ij", q, k) * (1 / q.size(-1)))


@spells("late_scale", lambda m, q, k: (q[:, :128] * 2, k[:, :128] * 2))
def smaller_k(m, q, k):
    return m.head(F.linear(q, k).div_(128))


@spells("sinkhorn", lambda m, cost, values: (torch.exp(-cost / 0.05), values))
def given_kernel(m, kernel, values):
    v = kernel.new_ones(24)
    for _ in range(4):
        u = kernel.mv(v).reciprocal()
        v = torch.einsum("ij,i->j", kernel, u) ** -1
    return m.head((u[:, None] * kernel * v) @ values)


# ---------------------------------------------------------------- look-alikes


@spells("residual_subtraction", lambda m, x: m.add_module("layer", nn.Linear(64, 64)))
def one_learned_layer(m, x):
    return m.head(torch.sub(x, m.layer(x)))


@spells("residual_subtraction")
def manual_layer_norm(m, x):
    h = m.block(x)
    h = h - h.mean(-1, keepdim=True)
    return m.head(h / (h.pow(2).mean(-1, keepdim=True) + 1e-6).sqrt())


@spells("residual_subtraction")
def squared_relu(m, x):
    return m.head(m.block[2](m.block[0](x).relu().square()))


@spells("greedy_token")
def sampled_from_the_top(m, hidden):
    return m.table((m.head(m.norm(hidden)) / 0.7).softmax(-1).topk(1).indices)


@spells("attention_scale", lambda m, x: (rand(1, 1024, 64),))
def long_and_soft_capped(m, x):
    q, k, v = m.stem(x).chunk(3, -1)
    scores = (torch.einsum("bid,bjd->bij", q, k) * q.size(-1) ** -0.5 / 50).tanh() * 50
    return m.head(torch.bmm(F.dropout(scores.softmax(-1), 0.0), v))


@spells("attention_scale", lambda m, x: (rand(1, 1024, 64),))
def manual_softmax(m, x):
    q, k, v = m.stem(x).chunk(3, -1)
    scores = q @ k.mT / math.sqrt(q.size(-1))
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return m.head(weights / weights.sum(-1, keepdim=True) @ v)


@spells("attention_scale", lambda m, x: m.register_parameter("t", nn.Parameter(torch.ones(1) * 5)))
def cosine_attention(m, x):
    q, k, v = m.stem(x).chunk(3, -1)
    return m.head((F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).mT * m.t).softmax(-1) @ v)


@spells("log_softmax")
def log_of_softmax(m, x):
    return (m.head(x).softmax(-1) + 1e-9).log()


@spells("log_softmax")
def less_logsumexp(m, x):
    logits = m.head(F.normalize(x) * 8)
    return logits - logits.exp().sum(-1, keepdim=True).log()


@spells("snake")
def after_a_matmul(m, x):
    h = m.stem.weight[..., 0] @ x
    return m.head(h + (m.alpha + 1e-9).reciprocal() * torch.sin(h * m.alpha).pow(2))


@spells("snake")
def by_a_cosine(m, x):
    h = m.stem(x)
    return m.head(h + (1 - torch.cos(2 * m.alpha * h)) / (2 * m.alpha))


@spells("frozen_depthwise", lambda m, x: m.register_buffer("w", m.layers[0].weight.data.clone()))
def weights_in_a_buffer(m, x):
    return m.layers[2](F.conv2d(x, m.w, padding=1, groups=16).relu())


@spells("frozen_depthwise", lambda m, x: m.register_buffer("w", torch.ones(16, 1, 3, 3) / 9))
def blur_pool(m, x):
    return m.layers[2](F.conv2d(m.layers(x), m.w, stride=2, groups=16))
