"""The public `compile` and `uncompile`."""

from typing import Any, TypeVar

import torch
from torch import nn

from amp_fx.library import calls, classes, freezing, parts
from amp_fx.library.settings import Settings

Model = TypeVar("Model")


def compile(
    model: Model,
    *,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    autocast: bool = True,
    cache_dtype: torch.dtype | str | None = None,
    loss_only: bool = False,
    freeze: bool = False,
    keep_weights: bool = True,
    **options: Any,
) -> Model:
    """Compile a module or a pipeline with amp_fx, in place, and return it.

    That covers ``forward``, ``generate`` and each model of a pipeline. The first call of the model
    compiles it. A second `compile` replaces the first.

    The model keeps its class name, its parameter names and the signature of ``forward``, so
    ``state_dict`` and ``save_pretrained`` write what they wrote before. Copies and unpickled models
    are compiled too, and loading a pickle needs amp_fx. Under ``torch.export`` and
    ``torch.compiler.set_stance("force_eager")`` it runs as the plain model.

    Args:
        model: An ``nn.Module``, or a pipeline of diffusers or transformers.
        dynamic: As for ``torch.compile``. With None, the sequence lengths of inference with a KV
            cache are dynamic from the first call on.
        fullgraph: As for ``torch.compile``: whether a graph break is an error.
        autocast: Whether a linear, convolution or RNN layer that Dynamo does not capture is lowered
            by itself, under the policy. Its result keeps its dtype, and no autocast block is
            opened around the model.
        cache_dtype: The dtype in which an empty KV cache of transformers stores keys and values:
            ``"bf16"``, ``"fp16"``, ``"fp32"`` or that ``torch.dtype``. With None, ``generate``
            stores each layer in the dtype in which that layer's attention runs.
        loss_only: Whether a call that needs gradients and has a loss returns only that, so that
            large logits need never be held whole. The loss is the field or key named ``loss``, or
            the scalars of a tuple. Other fields and items become None, and other keys are left
            out. Calls without gradients or without a loss are unchanged.
        freeze: Whether calls that need no gradients read weights that are cast, quantized and
            packed once. All graphs share that one copy. It follows changes of the weights, as by
            ``load_state_dict``, and it is freed with the model.
        keep_weights: With `freeze`, whether the original weights stay. With False, each is freed
            after the first call that has frozen it, and large embedding tables are stored in 16
            bits. Saving, copying, training and `uncompile` then raise, until ``load_state_dict``
            brings the weights back.
        **options: The backend's options, such as `dtype`, `policy` and `mode`, and Inductor's.

    Returns:
        `model` itself.

    Raises:
        OptionError: `model` cannot be compiled, or an argument is not valid. The model is left as
            it was.
        PolicyError: The policy is not valid, or its file cannot be read.
        AmpFxError: An earlier `compile` with ``keep_weights=False`` has freed the weights.
    """
    roots = parts.roots(model)
    flags = {"fullgraph": fullgraph, "autocast": autocast, "loss_only": loss_only}
    flags |= {"freeze": freeze, "keep_weights": keep_weights}
    settings, shared = Settings.parse(options, dynamic, cache_dtype, **flags), set()
    for root in roots:
        freezing.require_weights(root, "Compiling the model again")
        shared |= set() if keep_weights else freezing.shared_weights(root, parts.of(root))
    compiler = calls.Compiler(settings, shared)
    for root in roots:
        freezing.thaw(root)
        earlier = [module for module in root.modules() if calls.part_of(module)]
        overflowing = parts.overflowing_fp16(root)
        for module in dict.fromkeys([*parts.of(root), *earlier]):
            classes.attach(module, compiler, module in overflowing)
    return model


def uncompile(model: Model) -> Model:
    """Undo `compile`, in place, and return the plain model.

    Its weights, hooks and wrappers stay, and copies that were made earlier stay compiled. A model
    that is not compiled is left as it is. The copies that `freeze` made are freed.

    Args:
        model: An ``nn.Module``, or a pipeline of diffusers or transformers.

    Returns:
        `model` itself.

    Raises:
        OptionError: `model` is neither a module nor a pipeline.
        AmpFxError: ``keep_weights=False`` has freed the weights. The model is left as it was.
    """
    roots = [model] if isinstance(model, nn.Module) else parts.roots(model)
    for root in roots:
        freezing.require_weights(root, "uncompile")
    for root in roots:
        freezing.thaw(root)
        for module in root.modules():
            if calls.part_of(module):
                classes.detach(module)
    return model
