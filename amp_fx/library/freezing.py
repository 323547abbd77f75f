"""The calls of a model under ``freeze=True``, and the freeing of its weights."""

import contextvars
import functools
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from amp_fx import backend, compat
from amp_fx.compat import frozen_weights
from amp_fx.errors import AmpFxError
from amp_fx.freezing import store
from amp_fx.freezing.graphs import CALL, Call
from amp_fx.library import caches, graphs
from amp_fx.observe.verdict import Verdict

_NEEDS_GRADIENTS = (
    "freeze=True has no effect on a call that needs gradients. For inference, call the model under "
    "torch.no_grad() or torch.inference_mode()."
)
# The KV cache of the last call, and the `Call.request` of the steps that decode from it.
_DECODING: contextvars.ContextVar[tuple[Any, object]] = contextvars.ContextVar("amp_fx_decoding")


def run(part: Any, module: nn.Module, with_hooks: bool, args: Any, kwargs: Any) -> Any:
    """Run an outermost call, and then free the weights that it shows to be spare."""
    keeps_weights = part.compiler.settings.keep_weights
    if torch.is_grad_enabled():
        _before_gradients(module, keeps_weights)
    token = CALL.set(call := Call(_request(args, kwargs)))
    try:
        if compat.inductor_setting("freezing"):  # it would put a copy into each graph
            with frozen_weights.without_inductor_freezing():
                output = graphs.run(part, module, with_hooks, args, kwargs)
        else:
            output = graphs.run(part, module, with_hooks, args, kwargs)
    finally:
        CALL.reset(token)
    if not (keeps_weights or all(binding.is_settled for binding in call.ran)):
        shared = part.compiler.shared
        _free(module, call, {name for kind, name in shared if kind == part.base.__name__})
    return output


def _before_gradients(module: nn.Module, keeps_weights: bool) -> None:
    trained = (weight for weight in module.parameters() if weight.requires_grad)
    if not module.training and next(trained, None) is not None:
        backend.amp_fx.warn_once([_NEEDS_GRADIENTS])
    if not keeps_weights and any(w.requires_grad for w in module.parameters()):
        require_weights(module, "A call that computes gradients", lambda w: w.requires_grad)


def _request(args: Any, kwargs: Mapping[str, Any]) -> object:
    """Return one object for all steps that add a token to the cache of the call before them."""
    cache = next(filter(caches.is_cache, (*kwargs.values(), *args)), None)
    if cache is None:
        return None
    tokens = kwargs.get("decoder_input_ids", kwargs.get("input_ids"))
    is_step = isinstance(tokens, torch.Tensor) and tokens.shape[-1:] == (1,)
    last, request = _DECODING.get((lambda: None, None))
    if not (is_step and last() is cache):
        _DECODING.set((weakref.ref(cache), request := object()))
    return request if is_step else None


def _free(module: nn.Module, call: Call, shared: Collection[str]) -> None:
    """Free the spare weights of the graphs that have run, unless a check still needs them."""
    if call.needs_originals or any(each.verdict is Verdict.PENDING for each in call.ran.values()):
        return
    with store.LOCK, compat.real_tensors(), torch.no_grad():
        spare, was_mapped = _settle(call), False
        for name, weight in module.named_parameters():
            stored = store.find(weight)
            if stored in spare and name not in shared and not stored.has_moved_on(weight):
                was_mapped |= _is_mapped(weight)
                stored.free(weight, name)
        if was_mapped:
            _unmap(module)
    if spare:
        for owner in module.modules():
            if any(map(frozen_weights.is_freed, owner.parameters(recurse=False))):
                frozen_weights.hook_state_dicts(owner, before_saving, before_loading)
        frozen_weights.return_free_memory()


def _settle(call: Call) -> set[store.Stored]:
    """Leave the repairs of a call's graphs with their weights, and return the spare weights."""
    spare = set()
    while call.ran:  # the bindings hold the weights' memory too
        binding, outcome = call.ran.popitem()
        binding.is_settled = True
        spare |= {stored for stored in binding.stored if stored.is_spare}
        for stored in binding.stored if outcome.raised else ():
            stored.add_repair(outcome)
    return spare


def _is_mapped(tensor: torch.Tensor) -> bool:
    """Whether a tensor lies in memory that is not PyTorch's, as in a mapped checkpoint."""
    if not compat.has_data(tensor) or nn.parameter.is_lazy(tensor) or not tensor.is_cpu:
        return False
    is_foreign = not (tensor.untyped_storage().resizable() or frozen_weights.is_freed(tensor))
    return is_foreign and not tensor.is_shared()


def _unmap(module: nn.Module) -> None:
    """Copy what is left in a mapped checkpoint, since one bias keeps the whole file in memory."""
    left = [each for each in (*module.parameters(), *module.buffers()) if _is_mapped(each)]
    freed = sum(each.nbytes for each in module.parameters() if frozen_weights.is_freed(each))
    are_apart = len({*map(compat.storage_id, left)}) == len(left)
    if are_apart and sum(each.nbytes for each in left) < freed:
        for tensor in left:
            store.set_data(tensor, tensor.detach().clone)
            if store.find(tensor):
                store.current(tensor)


def shared_weights(root: nn.Module, parts: Iterable[nn.Module]) -> set[tuple[str, str]]:
    """Return the class and weight names of the parts that share a weight with the rest of `root`.

    A call of such a part, as of T5's encoder, cannot show that the weight is spare.
    """
    paths = {module: f"{name}." for name, module in root.named_modules()}
    everywhere = list(root.named_parameters(remove_duplicate=False))
    found = set()
    for part in (each for each in parts if each is not root):
        outside = {id(weight) for name, weight in everywhere if not name.startswith(paths[part])}
        names = (name for name, weight in part.named_parameters() if id(weight) in outside)
        found |= {(type(part).__name__, name) for name in names}
    return found


def require_weights(
    module: nn.Module, subject: str, needs: Callable[[Any], bool] = lambda weight: True
) -> None:
    """Raise if `subject`, which starts a sentence, needs a weight of `module` that is freed."""
    for name, weight in module.named_parameters():
        if frozen_weights.is_freed(weight) and needs(weight):
            raise _lost(subject, name)


def _lost(subject: str, name: str) -> AmpFxError:
    return AmpFxError(
        f"{subject} needs the weight {name}, but keep_weights=False has freed it. {store.REMEDY}"
    )


def thaw(module: nn.Module) -> None:
    """Drop the forms of a module's weights, and the hooks that freeing them has added."""
    store.forget(module.parameters())
    for owner in module.modules():
        frozen_weights.unhook_state_dicts(owner, before_saving, before_loading)


def convert(self: nn.Module, function: Any, *args: Any, **kwargs: Any) -> Any:
    """The method behind ``to`` of a generated class. It drops the forms of converted weights."""
    require_weights(self, "Converting the model", lambda weight: _changes(function, weight))
    below = super(getattr(type(self), compat.PART).owner, self)
    result = getattr(below, frozen_weights.APPLY)(function, *args, **kwargs)
    entries = ((weight, store.find(weight)) for weight in self.parameters())
    store.forget([weight for weight, old in entries if old and not old.has_layout_of(weight)])
    return result


def _changes(function: Any, weight: torch.Tensor) -> bool:
    """Whether a conversion reads the values of a weight, as it does to give it another dtype."""
    empty = weight.detach().new_empty((0,) * weight.dim())
    converted = function(empty)
    return converted is not empty and not converted.is_meta


# Pickles of a model whose weights were freed and loaded again name these two hooks.


def before_saving(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    for name, weight in module.named_parameters(recurse=False):
        if frozen_weights.is_freed(weight):
            raise _lost("Saving the model, as state_dict does,", prefix + name)


def before_loading(
    module: nn.Module, state: Mapping[str, Any], prefix: str, metadata: Any, *_: Any
) -> None:
    """Give memory to each freed weight that is about to be loaded in place."""
    if metadata.get("assign_to_params_buffers"):
        return
    for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
        value = state.get(prefix + name)
        if (
            frozen_weights.is_freed(weight)
            and torch.is_tensor(value)
            and value.shape == weight.shape
        ):
            # It is filled now, so that a load that fails later leaves no unset values.
            store.set_data(weight, functools.partial(_filled_like, weight, value))


def _filled_like(weight: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(weight).copy_(value)
