"""Which of the user's modules a node belongs to, under its ``named_modules()`` name.

Dynamo gives a path from a local of the frame being compiled, such as ``L['self'].mlp.fc``. The
module at the head of that path is the anchor. After a graph break the anchor is some block deep in
the model, so its own name comes from the modules that are being called on the Python stack.
"""

import copy
import dataclasses
import enum
import functools
import re
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from torch import fx, nn

from amp_fx import compat
from amp_fx.passes.graph import stack
from amp_fx.policy import Rule, globs

OWNER_KEY = "amp_fx_owner"  # on an inlined node: the path of the module that it came from
_ROOT = re.compile(r"\b([LG])\['([^']+)'\]")
_TOKEN = re.compile(r"\.([^.\[\]()]+)|\['([^']*)'\]|\[(-?\d+)\]|, '([^']*)'\)")
_CONTAINERS = ("_modules", "_parameters", "_buffers", "__dict__")

_Result = TypeVar("_Result")
ModulePath = tuple[str, ...]  # a Dynamo path starts with "L" or "G" and the variable's name
Renames = tuple[tuple[ModulePath, ModulePath], ...]


class Match(enum.Enum):
    """Whether a rule holds for a module."""

    NO = enum.auto()
    YES = enum.auto()
    SOME = enum.auto()  # for some of the modules that share this graph, but not for all


@dataclasses.dataclass(frozen=True)
class ModuleRef:
    """A module that a graph mentions."""

    anchor: nn.Module | None
    name: str  # relative to the anchor
    types: frozenset[str]  # of the module and its ancestors, up to the anchor
    in_helper: bool = False  # in a plain function that the anchor called, as others may too


def parse(path: str) -> ModulePath:
    """Split a source such as ``L['self'].mlp.fc``, or a dotted name, into its parts."""
    root = _ROOT.search(path)
    if root is None:
        return tuple(filter(None, path.split(".")))
    rest = path[root.end() :].replace(".forward.__self__", "")
    tokens = ("".join(groups) for groups in _TOKEN.findall(rest))
    return (f"{root[1]}[]", root[2], *(token for token in tokens if token not in _CONTAINERS))


def path_of(node: fx.Node) -> ModulePath:
    """The innermost of the model's modules that was being called, or () for the frame's own code.

    A global module that a layer calls is no part of the model, so its work counts as the layer's.
    """
    paths = [parse(path) for path, _ in node.meta.get("nn_module_stack", {}).values()]
    innermost = next((p for p in reversed(paths) if p[:1] == ("L[]",)), paths[-1] if paths else ())
    return node.meta.get(OWNER_KEY) or innermost


def owner_of(weight: fx.Node) -> ModulePath | None:
    """The module that holds a parameter or a buffer."""
    if weight.op == "get_attr":
        return parse(str(weight.target))[:-1]
    source = compat.source_name(weight) if weight.op == "placeholder" else None
    return parse(source)[:-1] if source and compat.is_weight_source(source) else None


def refined_path(node: fx.Node) -> ModulePath:
    """Like `path_of`, but an op that runs a descendant's weights counts as that descendant's.

    MultiheadAttention uses `out_proj` in this way, and so does a fused encoder layer.
    """
    path = path_of(node)
    owner = next(filter(None, map(owner_of, node.all_input_nodes)), None)
    return owner if owner and owner[: len(path)] == path else path


def _cached(method: Callable[..., _Result]) -> Callable[..., _Result]:
    """Cache a method's results on its instance. `functools.cache` would keep the model alive."""

    @functools.wraps(method)
    def lookup(self: "ModuleNames", *args: Any) -> _Result:
        key = (method, *(id(arg) if isinstance(arg, nn.Module) else arg for arg in args))
        if key not in self._cache:
            self._cache[key] = method(self, *args)
        return self._cache[key]

    return lookup


class ModuleNames:
    """Names the modules of one graph, and matches rules against them.

    Only the constructor reads the stack and the frame being compiled. It keeps their modules.
    """

    def __init__(
        self, gm: fx.GraphModule, running: nn.Module | None = None, root: object = None
    ) -> None:
        """The arguments are those of `Caller.capture`."""
        self._gm = gm
        self._anchors: dict[ModulePath, nn.Module] = {}
        self._callers: list[nn.Module] = []  # outermost first
        self._own: nn.Module | None = None  # the module whose method the graph is of
        if running is not None:
            self._anchors, self._own = {("L[]", "self"): running}, running
            self._callers = stack.modules_in(stack.frames())[::-1]
        elif frame := compat.frame_being_compiled():
            code, local, globals_ = frame
            self._anchors = dict(_anchors(gm, {"L[]": local, "G[]": globals_}))
            self._read_stack(code, local)
        start = next((at for at, caller in enumerate(self._callers) if caller is root), 0)
        del self._callers[:start]
        held = {id(m): m for m in (*self._anchors.values(), self._own, *self._callers[-1:])}
        modules = (each for m in held.values() if m is not None for each in m.modules())
        self._in_eval_mode = {id(module) for module in modules if not module.training}
        self._refs_by_name: dict[str, set[ModuleRef]] = {}
        self._candidates: dict[ModuleRef, tuple[Sequence[Rule], list[Rule]]] = {}
        self._cache: dict[tuple[Any, ...], Any] = {}  # every plan of the graph shares it

    def weak_ref(self) -> Callable[[], "ModuleNames | None"]:
        """Return a reference that keeps no module alive, and gives None once one is gone."""
        bare, tree_map = copy.copy(self), compat.pytree.tree_map_only
        held = {name: vars(bare).pop(name) for name in ("_anchors", "_callers", "_own")}
        weak = tree_map(nn.Module, weakref.ref, held)
        bare._forget()

        def restored() -> ModuleNames | None:
            if any(each and each() is None for each in compat.pytree.tree_leaves(weak)):
                return None
            names = copy.copy(bare)
            vars(names).update(tree_map(weakref.ref, lambda each: each(), weak))
            names._forget()
            return names

        return restored

    def _forget(self) -> None:
        self._refs_by_name, self._candidates, self._cache = {}, {}, {}

    def _read_stack(self, code: Any, local: Mapping[str, Any]) -> None:
        # A resumed frame may have dropped `self`, but the frame that it resumes still has it.
        resumed = compat.is_resumed(code)
        self._own = None if resumed else stack.receiver(code, local)
        for frame in stack.frames():
            if not frame.f_code.co_argcount:
                continue
            module = stack.receiver_of(frame)
            same_file = frame.f_code.co_filename == code.co_filename
            if resumed and same_file and not frame.f_code.co_name.startswith("torch_dynamo_"):
                self._own, resumed = module, False
            if module is not None:
                self._callers.insert(0, module)

    def find(self, node: fx.Node, path: ModulePath) -> ModuleRef:
        """The module at `path`, with the types of the modules that were calling `node`."""
        called = node.meta.get("nn_module_stack", {}).values()
        types = frozenset(name for _, kind in called for name in _type_names(kind))
        return self._resolve(path, types)

    @_cached
    def _resolve(self, path: ModulePath, types: frozenset[str]) -> ModuleRef:
        if not path:
            anchor = self._own if self._own is not None else next(reversed(self._callers), None)
            in_helper = self._own is None and anchor is not None
            return ModuleRef(anchor, "", types | _type_names(type(anchor)), in_helper)
        anchor, rest = self._anchor(path)
        if path[0] == "G[]" and self._own is not None and not self._holders(anchor):
            return self._resolve((), types)
        module = self._gm if anchor is None else anchor
        types |= _type_names(type(anchor))
        parts = []
        for token in rest:
            wrapper = module is not None and compat.wrapped_child(module) == token
            if not wrapper and token not in compat.WRAPPER_NAMES:
                parts.append(token)
            child = _member(module, token)
            module = child if isinstance(child, nn.Module) else None  # type: ignore[assignment]
            types |= _type_names(type(module))
        return ModuleRef(anchor, ".".join(parts), types)

    def _anchor(self, path: ModulePath) -> tuple[nn.Module | None, ModulePath]:
        if not path[0].endswith("[]"):
            return None, path
        for length in range(2, len(path) + 1):
            if (anchor := self._anchors.get(path[:length])) is not None:
                return anchor, path[length:]
        # The frame is gone, as when a graph is rewritten some time after Dynamo made it.
        return None, path[3:] if path[1] == "args" else path[2:]

    def module(self, ref: ModuleRef) -> nn.Module | None:
        return None if ref.anchor is None else self._modules(ref.anchor).get(ref.name, ref.anchor)

    def is_training(self, ref: ModuleRef) -> bool:
        """Whether the module was in training mode. One that is not known counts as training."""
        return id(self.module(ref)) not in self._in_eval_mode

    def name(self, ref: ModuleRef) -> str:
        """The module's name in the outermost model."""
        name = ref.name
        if ref.anchor is not None:
            name = stack.join(self._names_of(ref.anchor, self._roots(ref.anchor)[0])[0], name)
        self._refs_by_name.setdefault(name, set()).add(ref)
        return name

    def matches_all(self, rule: Rule, name: str) -> bool:
        """Whether a rule holds for every module that a plan has reported under this name."""
        return all(self.match(rule, ref) is Match.YES for ref in self._refs_by_name.get(name, ()))

    @_cached
    def match(self, rule: Rule, ref: ModuleRef) -> Match:
        """Whether the `module` and `module_type` of a rule hold for a module."""
        if rule.module is None and rule.module_type is None:
            return Match.YES
        users = [(ref.name, ref.types)]
        if ref.anchor is not None:
            # A glob is read against the outermost model in which it matches anything.
            roots = self._roots(ref.anchor)
            users = self._users(ref, next((r for r in roots if self._is_in(rule, r)), roots[0]))
        verdicts = {
            rule.matches_name(name) and rule.module_type in (None, *types) for name, types in users
        }
        return Match.YES if all(verdicts) else Match.SOME if any(verdicts) else Match.NO

    @_cached
    def _is_in(self, rule: Rule, root: nn.Module) -> bool:
        return any(map(rule.matches_name, self._modules(root)))

    def candidates(self, rules: Sequence[Rule], ref: ModuleRef) -> list[Rule]:
        """The rules that are not plainly about other modules. A policy may have thousands."""
        if (known := self._candidates.get(ref)) is None or known[0] is not rules:
            roots = [] if ref.anchor is None or not rules else self._roots(ref.anchor)
            users = [(ref.name, ref.types), *(u for r in roots for u in self._users(ref, r))]
            names = "\n".join(name for name, _ in users)
            types = {None, *(kind for _, kinds in users for kind in kinds)}
            found = [
                rule
                for rule in rules
                if rule.module_type in types and globs.needs(rule.module or "")[1] in names
            ]
            known = self._candidates[ref] = rules, found
        return known[1]

    @_cached
    def _users(self, ref: ModuleRef, root: nn.Module) -> list[tuple[str, frozenset[str]]]:
        """The name and types of each module for which Dynamo may run this same graph."""
        assert ref.anchor is not None
        modules, shape = self._modules(root), _shape(ref.anchor)
        kind = type(stack.unwrap(ref.anchor))
        alike = [name for name, m in modules.items() if type(m) is kind and _shape(m) == shape]
        users = [("", _type_names(type(modules[""])))] if ref.in_helper else []
        for name in alike:
            parts = name.split(".")
            ancestors = [modules[".".join(parts[:n])] for n in range(len(parts))]
            above = (text for module in ancestors for text in _type_names(type(module)))
            users.append((stack.join(name, ref.name), ref.types.union(above)))
        return users

    def _roots(self, anchor: nn.Module) -> list[nn.Module]:
        """The models that a user may mean: the outermost, and those that were compiled."""
        holders = self._holders(anchor)
        return [*holders[:1], *filter(compat.is_compiled, holders[1:])] or [anchor]

    def _holders(self, module: nn.Module | None) -> list[nn.Module]:
        if module is None:
            return []
        return [caller for caller in self._callers if self._names_of(module, caller)]

    @_cached
    def _names_of(self, module: nn.Module, root: nn.Module) -> list[str]:
        inner = stack.unwrap(module)
        return [name for name, each in self._modules(root).items() if each is inner]

    @_cached
    def _modules(self, root: nn.Module) -> dict[str, nn.Module]:
        return dict(stack.named(root))


def _anchors(
    gm: fx.GraphModule, scopes: Mapping[str, Mapping[str, Any]]
) -> Iterator[tuple[ModulePath, nn.Module]]:
    """The first module on each path that the graph or a subgraph mentions, with the path to it."""
    nodes = [n for m in gm.modules() if isinstance(m, fx.GraphModule) for n in m.graph.nodes]
    called = {path for n in nodes for path, _ in n.meta.get("nn_module_stack", {}).values()}
    owners = (each for n in nodes for each in (owner_of(n), n.meta.get(OWNER_KEY)))
    for path in filter(None, {*map(parse, called), *owners}):
        found: Any = scopes.get(path[0])
        for length, token in enumerate(path[1:], 2):
            found = _member(found, token)
            if isinstance(found, nn.Module):
                yield path[:length], found
                break


def _shape(module: nn.Module) -> list[tuple[int, ...]]:
    weights = module.parameters()
    return [() if nn.parameter.is_lazy(weight) else tuple(weight.shape) for weight in weights]


def _member(holder: Any, token: str) -> Any:
    if isinstance(holder, Mapping):
        return holder.get(token)
    if isinstance(holder, Sequence) and token.lstrip("-").isdigit():
        return holder[int(token)] if -len(holder) <= int(token) < len(holder) else None
    return getattr(holder, token, None)


def _type_names(kind: type | str) -> frozenset[str]:
    """The names that a rule's `module_type` may use for a class, those of its bases included."""
    if isinstance(kind, str):  # torch.export keeps only the qualified name
        return frozenset((kind, kind.rpartition(".")[2]))
    if not issubclass(kind, nn.Module):
        return frozenset()
    names = {f"{base.__module__}.{base.__qualname__}" for base in kind.__mro__}
    for base in kind.__mro__:
        names.add(base.__name__)
        if getattr(nn, base.__name__, None) is base:
            names |= {f"nn.{base.__name__}", f"torch.nn.{base.__name__}"}
    return frozenset(names)
