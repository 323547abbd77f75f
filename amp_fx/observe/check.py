"""The first call's check: run a rewritten graph beside float32, and repair it if it is ruined."""

import dataclasses
import gc
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn

from amp_fx import compat
from amp_fx.compat import frozen_weights, rerun
from amp_fx.errors import AmpFxWarning, cause
from amp_fx.freezing import store
from amp_fx.observe import effects, repair
from amp_fx.observe.forward import Forward
from amp_fx.observe.replay import Planned, TracedGraph
from amp_fx.observe.verdict import FREED, Check, Verdict, warnings_for
from amp_fx.options import Options
from amp_fx.passes import pipeline
from amp_fx.passes.graph import nodes, weights
from amp_fx.passes.graph.caller import Caller
from amp_fx.passes.plan import Plan
from amp_fx.policy import ops
from amp_fx.policy.tables import LOW_ROLES


def rewrite(
    gm: fx.GraphModule,
    graph: TracedGraph,
    args: Sequence[Any],
    options: Options,
    known: Callable[[Plan, Options], Check | None] | None = None,
) -> tuple[Plan, Check]:
    """Rewrite `gm` in place and check it. If it is ruined, rewrite it again with more rules.

    Args:
        gm: The graph to rewrite.
        graph: Its traced form, which gets the added rules.
        args: Its inputs.
        options: The backend's options.
        known: It may give the outcome of an earlier check, which then stands.
    """
    plan = pipeline.run(gm, options, graph.caller)
    check = known and known(plan, options)
    check = check or guarded(lambda: run(graph, (gm, plan), args, options))
    if check.raised:
        graph.rules = check.rules
        rerun.restore_graph(gm, graph.gm)
        plan = pipeline.run(gm, options.with_first(check.rules), graph.caller)
    return plan, check


def rewrite_and_warn(gm: fx.GraphModule, args: Sequence[Any], options: Options) -> Plan:
    """Rewrite and check a graph outside Dynamo, and give the warnings to the caller's caller."""
    if why_off(options):
        plan, messages = pipeline.run(gm, options), []
    else:
        graph = TracedGraph(gm, Caller.capture(gm, target=options.target))
        plan, check = rewrite(gm, graph, gm.graph.process_inputs(*args), options)
        if check.verdict is Verdict.PENDING:  # no later call will come by
            check.verdict = Verdict.SKIPPED
        messages = warnings_for(check, options.tolerance)
    for message in (*plan.warnings, *messages):
        warnings.warn(f"amp_fx: {message}", AmpFxWarning, stacklevel=3)
    return plan


def why_off(options: Options) -> str:
    if options.policy.mimics_autocast:
        return "an autocast policy reproduces PyTorch"
    return "" if options.check else "the option check is False"


def guarded(measure: Callable[[], Check]) -> Check:
    """Call `measure` hidden from the program. If it fails, the check is skipped."""
    try:
        with compat.without_modes(), rerun.unobserved():
            return measure()
    except torch.OutOfMemoryError:
        reason = "running it eagerly takes more memory than is free"
    except Exception as error:  # the compiled graph may run where eager mode does not
        reason = f"running it eagerly fails with {cause(error)}"
    gc.collect()  # the traceback holds the run's tensors in a cycle
    return Check(Verdict.SKIPPED, reason)


def run(graph: TracedGraph, planned: Planned, args: Sequence[Any], options: Options) -> Check:
    """Measure a rewrite of `graph` on `args`, and find the rules that repair it."""
    (gm, plan), is_strict = planned, options.tolerance is not None
    if reason := why_off(options):
        return Check(Verdict.OFF, reason)
    if not any(decision.role in LOW_ROLES for decision in plan.walk()):
        return Check(Verdict.OFF, "nothing in the graph is lowered")
    if any(map(frozen_weights.is_freed, args)):
        return _carried_over(args)
    if obstacle := effects.obstacle(graph.gm, args):
        return Check(Verdict.SKIPPED, obstacle)
    if any(map(rerun.is_fake, args)):
        return Check(Verdict.PENDING, "it was compiled with fake tensors, as under DDP")
    if is_capturing():
        return Check(Verdict.PENDING, "a CUDA graph is being captured")
    if proves_nothing(graph, args):
        return Check(Verdict.PENDING, "its inputs are constant, as in a warm-up")
    devices = {arg.device for arg in args if isinstance(arg, torch.Tensor)}
    device = max(devices, key=lambda each: each.type != "cpu", default=torch.device("cpu"))
    omitted = effects.oversized(graph.gm, plan, device, graph.caller.grad_enabled and not is_strict)
    if omitted and (is_strict or any(node.graph is not graph.gm.graph for node in omitted)):
        return Check(Verdict.SKIPPED, "running it eagerly takes more memory than it may use")

    forward = Forward(graph, plan, args, omitted, forgives_ties=not is_strict)
    reference = forward.run(graph.gm, None)
    got = forward.run(gm, reference)
    if not (errors := repair.errors(got, reference, is_strict)):
        return Check(Verdict.SKIPPED, "no floating-point output is finite and not zero in float32")
    tolerance, worst = options.tolerance or repair.default_tolerance(plan), max(errors.values())
    check = Check(Verdict.PASSED, "", tolerance, worst, worst)
    if worst > tolerance or any(repair.near_overflow(got, plan)):
        check = repair.Search(forward, options, plan).run()
    if omitted and not check.reason:
        check.reason = f"it was measured only up to {omitted[0].name}, to save memory"
    return check


def _carried_over(args: Sequence[Any]) -> Check:
    """Return the repairs of the graphs that were checked before these weights were freed."""
    entries = filter(None, map(store.find, args))
    earlier = list({id(each): each for stored in entries for each in stored.repairs}.values())
    if not earlier:
        return Check(Verdict.SKIPPED, FREED)
    raised = dict.fromkeys(each for outcome in earlier for each in outcome.raised)
    return dataclasses.replace(earlier[0], raised=tuple(raised))


def is_capturing() -> bool:
    """Whether reading a value from the GPU would break a CUDA graph's capture."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def proves_nothing(graph: TracedGraph, args: Sequence[Any]) -> bool:
    """Whether the data are those of a warm-up: all constant, or one token repeated."""
    inputs = zip(graph.gm.graph.find_nodes(op="placeholder"), args, strict=True)
    data = {
        node: arg
        for node, arg in inputs
        if isinstance(arg, torch.Tensor) and arg.numel() != 1 and not _is_weight(node, arg)
    }
    data = {node: arg for node, arg in data.items() if arg.dtype != torch.bool}  # masks
    by_rows = graph.follows_a_break or any(map(nodes.op_before_split, data))
    constant = {node for node, arg in data.items() if _is_constant(arg, by_rows)}
    if not constant:
        return False
    # Positions vary in a warm-up too, and so do weights that are passed as arguments.
    readers = (node for node in graph.gm.graph.nodes if nodes.first_input(node) in data)
    first = next((node for node in readers if nodes.of(node).op == "embedding"), None)
    if first is not None:
        return nodes.first_input(first) in constant
    return all(map(_is_right_operand, data.keys() - constant))


def _is_right_operand(node: fx.Node) -> bool:
    return all(
        nodes.of(user).op in ops.MATRIX - ops.ATTENTION and nodes.first_input(user) is not node
        for user in node.users
    )


def _is_weight(node: fx.Node, value: torch.Tensor) -> bool:
    """A plain tensor that a module or a global holds does not vary from call to call either."""
    source = compat.source_name(node) or ""
    is_held = source.startswith("L['self'].") or "._modules[" in source
    return is_held or isinstance(value, nn.Parameter) or weights.is_weight(node)


def _is_constant(tensor: torch.Tensor, by_rows: bool) -> bool:
    """After a graph break, a constant batch has become equal rows of activations."""
    if not tensor.numel():
        return True
    tensor = tensor.detach().squeeze()
    if tensor.is_complex() or tensor.element_size() == 1:
        return bool((tensor == tensor[(0,) * tensor.dim()]).all())
    if by_rows and tensor.is_floating_point() and tensor.dim() > 1:
        return torch.equal(tensor[0], tensor[-1]) and torch.equal(tensor[1:], tensor[:-1])
    return bool(tensor.amin() == tensor.amax())
