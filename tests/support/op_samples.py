"""One valid call for each op in the policy tables."""

import torch
import torch.nn.functional as F

aten = torch.ops.aten


def sample(name):
    """The function, and its positional arguments with float32 tensors on the CPU."""
    generator = torch.Generator().manual_seed(0)

    def t(*shape):
        return torch.rand(shape, generator=generator) * 0.8 + 0.1

    a, b, c = t(4, 4), t(4, 4), t(4, 4)
    spd = a @ a.T + torch.eye(4)
    v, w = t(4), t(4)
    labels, signs = torch.tensor([0, 2, 1, 3]), torch.tensor([1, -1, 1, -1])
    index = labels.repeat(4, 1)
    batch = (t(2, 4, 4), t(2, 4, 4))
    qkv = (t(1, 2, 4, 8), t(1, 2, 4, 8), t(1, 2, 4, 8))
    conv = (t(1, 2, 4, 4), t(2, 2, 3, 3), t(2), [1, 1], [0, 0], [1, 1], False, [0, 0], 1)
    grid = (t(1, 1, 4, 4), t(1, 2, 2, 2), 0, 0, False)
    pivots = torch.arange(1, 5, dtype=torch.int32)
    cudnn = (*conv[:2], [0, 0])

    table = {
        "_addmm_activation": (v, a, b),
        "_convolution": (aten._convolution.deprecated, *conv, False, False, True),
        "_grid_sampler_2d_cpu_fallback": grid,
        "_lstm_mps": (
            *(t(3, 2, 4), [t(1, 2, 4), t(1, 2, 4)], [t(16, 4), t(16, 4)]),
            *(False, 1, 0.0, False, False, False),
        ),
        "_mps_convolution": (*conv[:3], [0, 0], [1, 1], [1, 1], 1),
        "_native_multi_head_attention": (*[t(1, 3, 4)] * 3, 4, 2, t(12, 4), t(12), a, v),
        "_scaled_dot_product_flash_attention": qkv,
        "_softmax": (a, 1, False),
        "_thnn_fused_gru_cell": (t(2, 12), t(2, 12), t(2, 4), t(12), t(12)),
        "_thnn_fused_lstm_cell": (t(2, 16), t(2, 16), t(2, 4), t(16), t(16)),
        "_cudnn_rnn": (
            t(3, 2, 4),
            [a, b],
            2,
            None,
            t(1, 2, 4),
            None,
            1,
            4,
            0,
            1,
            False,
            0.0,
            False,
            False,
            [],
            None,
        ),
        "addbmm": (a, *batch),
        "addmv": (v, a, w),
        "addr": (a, v, w),
        "baddbmm": (a, *batch),
        "batch_norm": (a, v, w, None, None, True, 0.1, 1e-5, False),
        "bilinear": (a, b, t(2, 4, 4), None),
        "bmm": batch,
        "cat": ([a, b],),
        "chain_matmul": ([a, b, c],),
        "conv_tbc": (t(4, 2, 3), t(2, 3, 3), t(3)),
        "convolution": conv,
        "cosine_embedding_loss": (a, b, signs),
        "cross": (t(2, 3), t(2, 3), 1),
        "cross_entropy_loss": (a, labels),
        "ctc_loss": (t(6, 1, 4).log(), labels[None, 1:3], [6], [2]),
        "cudnn_convolution": (*cudnn, [1, 1], [1, 1], 1, False, False, True),
        "cudnn_convolution_transpose": (*cudnn, [0, 0], [1, 1], [1, 1], 1, False, False, True),
        "einsum": ("ij,jk->ik", [a, b]),
        "fake_quantize_per_tensor_affine": (a, 0.1, 0, 0, 255),
        "fractional_max_pool2d": (t(1, 1, 6, 6), [2, 2], [3, 3], t(1, 1, 2)),
        "fractional_max_pool3d": (t(1, 1, 6, 6, 6), [2] * 3, [3] * 3, t(1, 1, 3)),
        "frobenius_norm": (a, [0, 1]),
        "grid_sampler": grid,
        "grid_sampler_2d": grid,
        "grid_sampler_3d": (t(1, 1, 4, 4, 4), t(1, 2, 2, 2, 3), 0, 0, False),
        "group_norm": (a, 2, v, w),
        "gru_cell": (a, b, t(12, 4), t(12, 4)),
        "hinge_embedding_loss": (v, signs),
        "index_copy": (a, 0, labels, b),
        "index_put": (a, [labels], b),
        "layer_norm": (a, [4], v, w),
        "linalg_householder_product": (a, v),
        "linalg_multi_dot": ([a, b, c],),
        "linalg_tensorinv": (spd, 1),
        "linalg_tensorsolve": (spd, v),
        "logsumexp": (a, [1]),
        "lstm_cell": (a, [b, c], t(16, 4), t(16, 4), t(16), t(16)),
        "lu_solve": (a, spd, pivots),
        "margin_ranking_loss": (v, w, signs),
        "max_unpool2d": (t(1, 1, 2, 2), labels.view(1, 1, 2, 2), [4, 4]),
        "max_unpool3d": (t(1, 1, 1, 2, 2), labels.view(1, 1, 1, 2, 2), [2, 4, 4], [2] * 3, [0] * 3),
        "mkldnn_rnn_layer": (
            t(3, 2, 4),
            t(16, 4),
            t(16, 4),
            t(16),
            t(16),
            t(2, 4),
            t(2, 4),
            False,
            [],
            2,
            4,
            1,
            True,
            False,
            False,
            False,
        ),
        "multi_margin_loss": (a, labels),
        "multilabel_margin_loss": (a, index),
        "multilabel_margin_loss_forward": (a, index, 1),
        "mv": (a, v),
        "native_layer_norm": (a, [4], v, w, 1e-5),
        "nll_loss": (a, labels),
        "nll_loss2d": (t(1, 4, 2, 2), labels.view(1, 2, 2)),
        "norm": (aten.norm.Scalar, a),
        "orgqr": (a, v),
        "ormqr": (a, v, b),
        "poisson_nll_loss": (a, b, True, False, 1e-8, 1),
        "pow": (a, 3),
        "prelu": (a, v),
        "renorm": (a, 2, 0, 1.0),
        "rms_norm": (a, [4]),
        "scaled_dot_product_attention": (F.scaled_dot_product_attention, *qkv, t(4, 4)),
        "scatter_add": (a, 0, index, b),
        "stack": ([a, b],),
        "stft": (torch.stft, t(16), 4, 2, 4, torch.ones(4), False, "reflect", False, None, True),
        "tensordot": (a, b, [1], [0]),
        "view_as_complex": (t(4, 2),),
    }
    for names, args in {
        "addcdiv addcmul addmm triplet_margin_loss": (a, b, c),
        "atan2 binary_cross_entropy binary_cross_entropy_with_logits cdist cosine_similarity dist "
        "huber_loss kl_div l1_loss linalg_vecdot linear matmul mm mse_loss polar smooth_l1_loss "
        "soft_margin_loss": (a, b),
        "cholesky_solve triangular_solve": (a, spd),
        "linalg_lstsq": (torch.eye(4, 1) * 2, a),  # exact, as its rounding varies between calls
        "linalg_solve": (spd, a),
        "cumprod cumsum log_softmax softmax": (a, 1),
        "dot vdot": (v, w),
        "nanquantile quantile": (a, 0.4),
        "rnn_relu_cell rnn_tanh_cell": (a, b, c, spd),
    }.items():
        table |= dict.fromkeys(names.split(), args)

    if name not in table and name.removesuffix("_aa")[-2:] in ("1d", "2d", "3d"):
        n = int(name.removesuffix("_aa")[-2])
        image = t(1, 2, *[4] * n)
        if "conv" in name:
            table[name] = (image, t(2, 2, *[3] * n), t(2))
        elif "pad" in name:
            table[name] = (image, [1] * 2 * n)
        elif "upsample" in name:
            corners = [] if "nearest" in name else [False]
            table[name] = (getattr(aten, name).default, image, [6] * n, *corners)
        else:
            table[name] = (image, [2] * n)
    fallback = spd if name.startswith(("linalg", "cholesky", "inverse")) else a
    first, *rest = table.get(name, (fallback,))
    return (first, rest) if callable(first) else (getattr(aten, name), [first, *rest])
