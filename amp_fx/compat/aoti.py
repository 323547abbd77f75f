"""AOTInductor: export, the compile to a package, and the runner, which imports no compiler."""

import inspect
import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from amp_fx.compat.dispatcher import qualified_name
from amp_fx.compat.version import TORCH_VERSION

dumps, loads = pytree.treespec_dumps, pytree.treespec_loads
without_autocast = torch._C._DisableAutocast
_COMPLETE = {
    "aot_inductor.package_cpp_only": False,
    "aot_inductor.package_constants_in_so": True,
    "aot_inductor.package_constants_on_disk_format": None,
}
# Otherwise the code is for this machine's threads, and with more a reduction overruns its array.
_ANY_THREADS = {"cpp.dynamic_threads": True}
_C10_DTYPES = {number: number - 1 for number in range(1, 13)} | {13: 15}  # 13 is bfloat16
_KEEPING_VALUES = ("view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous", "clone")


def children_of(value: Any) -> tuple[list[Any], pytree.TreeSpec] | None:
    """Open one level of a container that is registered with pytree. Return None for a leaf."""
    if pytree.tree_is_leaf(value):
        return None
    return pytree.tree_flatten(value, is_leaf=lambda each: each is not value)


def register_result(name: str, build: Callable[..., Any]) -> Callable[[Any, int], pytree.TreeSpec]:
    """Register a pytree node that unflattens by ``build(leaves, context)``.

    Returns a function that makes its spec from a JSON context and a number of leaves.
    """
    kind = type("Result", (tuple,), {})
    pytree._private_register_pytree_node(
        kind,
        lambda node: ([None] * node[1], node[0]),
        lambda leaves, context: build(list(leaves), context),
        serialized_type_name=name,
    )
    return lambda context, leaves: pytree.tree_structure(kind((context, leaves)))


def is_plain(tensor: Tensor) -> bool:
    """Whether the values of `tensor` lie at its data pointer."""
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and not is_wrapper and torch._C._has_storage(tensor)


def version_of(tensor: Tensor) -> int:
    return tensor._version


def stand_in(model: nn.Module, names: list[str], run: Callable[..., Any]) -> nn.Module:
    """Return a module that calls `run`, and that shares all attributes with `model`.

    As the child of a wrapper, the model would have other names than those that rules match.
    """

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return run(*args, **kwargs)

    either = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, either) for name in ("self", *names)]
    forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    # Properties hide the instance's own entries, so that the model's hooks run only inside `run`.
    own = property(forward.__get__)
    members = {"forward": own, "_call_impl": own, "_compiled_call_impl": property(lambda _: None)}
    kind = type(type(model).__name__, (nn.Module,), {**members, "__module__": model.__module__})
    module: Any = object.__new__(kind)
    module.__dict__ = vars(model)  # export fakes and restores what it finds there
    return module


def traced_call(model: nn.Module, args: Any, kwargs: Any) -> Any:
    """Call `model` under export. An exported graph's nodes keep the names of their modules."""
    if not (isinstance(model, fx.GraphModule) and hasattr(model, "_in_spec")):
        return model(*args, **kwargs)
    from torch.export._tree_utils import reorder_kwargs

    with fx.traceback.preserve_node_meta():
        return fx.Interpreter(model).run(args, reorder_kwargs(kwargs, model._in_spec))  # type: ignore[arg-type]


def _tensor_inputs(program: ExportedProgram) -> list[fx.Node]:
    names = set(program.graph_signature.user_inputs)
    nodes = program.graph.find_nodes(op="placeholder")
    return [n for n in nodes if n.name in names and isinstance(n.meta.get("val"), Tensor)]


def embedding_rows(program: ExportedProgram) -> list[int | None]:
    """Return for each tensor input the rows of the smallest embedding that its values index."""

    def rows(node: fx.Node) -> Iterator[Any]:
        for user in node.users:
            name = (qualified_name(user.target) or "").removeprefix("aten::")
            if name == "embedding" and user.args[1] is node:
                yield user.all_input_nodes[0].meta["val"].shape[0]
            elif name in _KEEPING_VALUES:
                yield from rows(user)

    static = ([n for n in rows(node) if isinstance(n, int)] for node in _tensor_inputs(program))
    return [min(each, default=None) for each in static]


def device_of(program: ExportedProgram, kind: str) -> torch.device:
    """Return the device of this type that the program's first tensor on one has."""
    values = pytree.tree_leaves([node.meta.get("val") for node in program.graph.nodes])
    devices = (value.device for value in values if isinstance(value, Tensor))
    return next((device for device in devices if device.type == kind), torch.device(kind))


def conditions(program: ExportedProgram) -> list[str]:
    """Return what the trace assumed of the inputs' sizes, as Python with ``{0}`` for the first.

    As under ``torch.export``, a dynamic size may be 1, although it is traced as at least 2.
    """
    from torch.utils._sympy.printers import PythonPrinter

    sizes: dict[str, Any] = {
        f"{{{i}}}.shape[{dim}]": size
        for i, node in enumerate(_tensor_inputs(program))
        for dim, size in enumerate(node.meta["val"].shape)
    }
    found = [f"{name} == {size}" for name, size in sizes.items() if isinstance(size, int)]
    nodes: dict[str, Any] = {n: s.node for n, s in sizes.items() if isinstance(s, torch.SymInt)}
    if not nodes:
        return found
    shape_env, sources = next(iter(nodes.values())).shape_env, dict[Any, str]()
    # A derived size is linear in its symbol. One that is the symbol itself is the better source.
    for name, node in sorted(nodes.items(), key=lambda item: not item[1].expr.is_Symbol):
        offset, term = node.expr.as_coeff_Add()
        factor, symbol = term.as_coeff_Mul()
        if symbol.is_Symbol:
            source = name if node.expr.is_Symbol else f"(({name} - {offset}) // {factor})"
            sources.setdefault(symbol, source)
    by_name = {symbol.name: source for symbol, source in sources.items()}

    def printed(expression: Any) -> str:
        return re.sub(
            r"\w+", lambda m: by_name.get(m[0], m[0]), PythonPrinter().doprint(expression)
        )

    for name, node in nodes.items():
        if node.expr.free_symbols <= sources.keys() and printed(node.expr) != name:
            found.append(f"{name} == {printed(node.expr)}")
    for symbol, source in sources.items():
        bounds = shape_env.var_to_range[symbol]
        found.append(f"{source} >= {bounds.lower if bounds.lower > 2 else 1}")
        found += [f"{source} <= {bounds.upper}"] if bounds.upper.is_Integer else []
    for guard in shape_env.guards:
        expression = shape_env.replace(guard.expr)
        if expression.free_symbols and expression.free_symbols <= sources.keys():
            found.append(printed(expression))
    return found


def setting_that_omits_files(options: Mapping[str, Any]) -> str | None:
    """Return an option under which AOTInductor leaves out the built code or the weights."""
    names = (
        name
        for name, value in _COMPLETE.items()
        if (options.get(name, value) or None) != (value or None)
    )
    return next(names, None)


def write(
    program: ExportedProgram,
    result: pytree.TreeSpec,
    settings: dict[str, Any],
    folder: str,
    file: IO[bytes],
) -> None:
    """Compile `program` in `folder` and package it into `file`, with `result` as its output spec.

    Inductor would otherwise leave a copy of the weights in its cache, under a name that two models
    of one architecture share.
    """
    from torch._inductor.package import package_aoti

    signature = program.module_call_graph[0].signature
    assert signature is not None
    signature.out_spec = result
    where = {"aot_inductor.package": True, "aot_inductor.output_path": folder}
    gm: Any = program.module(check_guards=False)
    files: Any = torch._inductor.aot_compile(
        gm, *program.example_inputs, options=_ANY_THREADS | settings | _COMPLETE | where
    )
    if TORCH_VERSION < (2, 12):
        for calls in Path(folder).rglob("*.wrapper.json"):
            _renumber_dtypes(calls)
    package_aoti(file, files)


def _renumber_dtypes(file: Path) -> None:
    """Edit the op calls for torch 2.11, which reads export's number of a dtype as c10's."""
    calls = json.loads(file.read_text())
    for arg in (each["arg"] for call in calls["nodes"] for each in call["node"]["inputs"]):
        if number := arg.get("as_scalar_type"):
            arg["as_scalar_type"] = _C10_DTYPES.get(number, number)
    file.write_text(json.dumps(calls))


def is_defined(op: str) -> bool:
    """Whether the dispatcher has ``namespace::name.overload``. A name of another form counts."""
    space, _, name = op.partition("::")
    return not name or hasattr(getattr(torch.ops, space), name.partition(".")[0])


def runner(library: Path, device: torch.device) -> Any:
    """Load a compiled model. ``aoti_load_package`` would run the compiler, to probe the CPU."""
    kind = getattr(torch._C._aoti, f"AOTIModelContainerRunner{device.type.capitalize()}")
    has_files = device.type in ("cuda", "xpu")
    return kind(str(library), 1, *((str(device), str(library.parent)) if has_files else ()))
