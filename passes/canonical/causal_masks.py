"""Pass ``is_causal`` for a mask that is proven to be only causal, and drop one that masks nothing.

Fused kernels then skip the masked blocks, and flash attention, which takes no mask, can run.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.compat.attention import can_guard
from amp_fx.passes.canonical.fusion_checks import SDPA
from amp_fx.passes.canonical.manual_attention import ManualAttention
from amp_fx.passes.context import Context
from amp_fx.passes.graph import autocast, editing, saturation
from amp_fx.passes.graph.autocast import AutocastScope
from amp_fx.passes.graph.closed_forms import Affine, Form, Piecewise, Size
from amp_fx.passes.graph.examples import tensor
from amp_fx.passes.graph.known_tensors import KnownTensors
from amp_fx.passes.graph.nodes import NodeInfo, NodeInfos
from amp_fx.passes.plan import Plan, roles
from amp_fx.policy import Role

NOTES_KEY = "amp_fx_notes"  # on attention, until it is planned: what was done to its arguments


@dataclasses.dataclass(frozen=True)
class Proof:
    """Says that a mask is causal, or else that it masks nothing."""

    is_causal: bool
    margins: tuple[Size, ...] = ()  # it holds for the sizes at which each of these is at least zero

    def use(self, node: fx.Node) -> None:
        """Make Dynamo guard the sizes that the proof needs, and note it on the attention."""
        for margin in self.margins:
            bool(margin >= 0)  # evaluating a symbolic condition installs its guard
        causal = "its mask is only causal, so is_causal replaces it"
        text = causal if self.is_causal else "its mask hides no key, so it is dropped"
        note(node, text + " while the length fits the window" * bool(self.margins))


def note(node: fx.Node, text: str) -> None:
    node.meta[NOTES_KEY] = (*node.meta.get(NOTES_KEY, ()), text)


def with_notes(plan: Plan, infos: NodeInfos) -> Plan:
    """Add the notes to the reasons. Other arguments can mean another kernel, with other strides."""
    return plan.changed(
        {
            node.name: {"reason": "; ".join((decision.reason, *notes)), "relayout": True}
            for node, decision in zip(infos, plan.decisions, strict=True)
            if (notes := node.meta.pop(NOTES_KEY, ()))
        }
    )


def may_rewrite(info: NodeInfo, scope: AutocastScope, context: Context) -> bool:
    """Whether a node is SDPA on plain tensors that neither the program nor the policy keeps."""
    if info.op != SDPA or context.options.policy.mimics_autocast:
        return False
    given = [tensor(arg) for arg in info.node.all_input_nodes if tensor(arg) is not None]
    if not all(map(compat.is_plain, given)) or roles.untouchable(info, scope, context):
        return False
    rule = roles.user_rule(info, context, Role.LOW)
    return rule is None or rule.role is not Role.KEEP


def drop(gm: fx.GraphModule, infos: NodeInfos, known: KnownTensors, context: Context) -> bool:
    """Drop the masks of SDPA that have a proof. Returns whether there was any."""
    scopes, changed = autocast.track(gm.graph, context.scope), False
    for node, info in infos.items():
        mask = info.argument(3, "attn_mask") if info.op == SDPA else None
        form = known.read_by(node, mask)
        if not isinstance(form, Piecewise) or info.argument(5, "is_causal"):
            continue
        if not may_rewrite(info, scopes[node], context):
            continue
        query, key = tensor(info.argument(0, "query")), tensor(info.argument(1, "key"))
        kinds = (form.table, ~form.table) if form.table.dtype == torch.bool else _added(form.table)
        scores = (*query.shape[:-1], key.shape[-2])
        if proof := _prove(form.tests, *kinds, tensor(mask).shape, scores, context):
            editing.set_argument(node, 3, "attn_mask", None)
            editing.set_argument(node, 5, "is_causal", proof.is_causal)
            proof.use(node)
            changed = True
    return changed


def prove_manual(found: ManualAttention, known: KnownTensors, context: Context) -> Proof | None:
    """One proof for all the masks of a manual attention."""
    proofs = []
    for mask in found.masks:
        forms: list[Form | None] = [
            known.read_by(reader, mask.node) for reader in found.inside if reader in mask.node.users
        ]
        if len(forms) != 1 or not isinstance(form := forms[0], Piecewise):
            return None
        if mask.fill is None:
            kinds = _added(form.table)
        elif mask.fill <= max(-saturation.LOWEST_FILL, torch.finfo(mask.dtype).min):
            is_masked = (form.table != 0) == mask.true_is_masked
            kinds = ~is_masked, is_masked
        else:
            return None
        shapes = tensor(mask.node).shape, tensor(found.first).shape
        if (proof := _prove(form.tests, *kinds, *shapes, context)) is None:
            return None
        proofs.append(proof)
    margins = tuple(margin for proof in proofs for margin in proof.margins)
    return Proof(any(proof.is_causal for proof in proofs), margins) if proofs else None


def _added(table: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The entries of an added mask that keep a score, and those that no score can outweigh."""
    return table == 0, table.double() <= -saturation.LOWEST_FILL


def _prove(
    tests: tuple[Affine, ...],
    visible: torch.Tensor,
    masked: torch.Tensor,
    shape: Sequence[Size],
    scores: Sequence[Size],
    context: Context,
) -> Proof | None:
    """Prove what a mask of `shape` does, from the tables of its `visible` and `masked` entries.

    An affine form is lowest at a corner of a polygon, so a test is decided at those corners.
    """
    pairs = zip(reversed(shape), reversed(scores), strict=False)
    fits = all(compat.known_equal(n, 1) or compat.known_equal(n, size) for n, size in pairs)
    if not fits or len(shape) > len(scores):
        return None
    query, key = scores[-2] - 1, scores[-1] - 1  # the last of each
    everywhere = [(visible, [(0, 0), (query, 0), (0, key), (query, key)])]
    # is_causal aligns at the top left: query i sees the keys up to i, however many there are.
    causal = [
        (visible, [(0, 0), (query, 0), (query, query)]),
        (masked, [(0, 1), (0, key), (key - 1, key)]),
    ]
    for may_guard in (False, True)[: 1 + context.caller.is_dynamo_frame]:
        for regions in (everywhere, causal):
            margins: list[Size] = []
            if all(
                Piecewise(tests, table)
                .decided(_holds_at(corners, scores, margins if may_guard else None))
                .table.all()
                for table, corners in regions
            ):
                return Proof(regions is causal, tuple(margins))
    return None


def _holds_at(
    corners: list[Any], scores: Sequence[Size], margins: list[Size] | None
) -> Callable[[Affine], bool]:
    """A prover for a region. It adds what a guard must check to `margins`, if that is given."""

    def holds(test: Affine) -> bool:
        lowest = (test.at({-2: query, -1: key}).minimum(scores) for query, key in corners)
        unproven = [each for each in lowest if not compat.known_true(each >= 0)]
        if margins is None or not all(map(can_guard, unproven)):
            return not unproven
        margins.extend(unproven)
        return True

    return holds
