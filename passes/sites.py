"""Which of the user's modules a node belongs to, under its ``named_modules()`` name.

Dynamo gives a path from a local of the frame being compiled, such as ``L['self'].mlp.fc``. The
module at the head of that path is the anchor. After a graph break the anchor is some block deep in
the model, so its own name comes from the modules that are being called on the Python stack.
"""

import dataclasses
import enum
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

from torch import fx, nn

from amp_fx import compat
from amp_fx.passes import regions
from amp_fx.policy import Rule, globs

OWNER_KEY = "amp_fx_owner"  # on an inlined node: the path of the module that it came from
_ROOT = re.compile(r"\b([LG])\['([^']+)'\]")
_TOKEN = re.compile(r"\.([^.\[\]()]+)|\['([^']*)'\]|\[(-?\d+)\]|, '([^']*)'\)")
_CONTAINERS = ("_modules", "_parameters", "_buffers")

Path = tuple[str, ...]  # a Dynamo path starts with "L" or "G" and the variable's name
Renames = tuple[tuple[Path, Path], ...]


class Match(enum.Enum):
    NO = enum.auto()
    YES = enum.auto()
    SOME = enum.auto()  # for some of the modules that share this graph, but not for all


@dataclasses.dataclass(frozen=True)
class Site:
    anchor: nn.Module | None
    name: str  # relative to the anchor
    types: frozenset[str]  # of the module and its ancestors, up to the anchor
    in_helper: bool = False  # in a plain function that the anchor called, as others may too


def parse(path: str) -> Path:
    root = _ROOT.search(path)
    if root is None:
        return tuple(filter(None, path.split(".")))
    tokens = ("".join(groups) for groups in _TOKEN.findall(path, root.end()))
    return (f"{root[1]}[]", root[2], *(token for token in tokens if token not in _CONTAINERS))


def path_of(node: fx.Node) -> Path:
    """The innermost of the model's modules that was being called, or () for the frame's own code.

    A global module that a layer calls is no part of the model, so its work counts as the layer's.
    """
    paths = [parse(path) for path, _ in node.meta.get("nn_module_stack", {}).values()]
    innermost = next((p for p in reversed(paths) if p[:1] == ("L[]",)), paths[-1] if paths else ())
    return node.meta.get(OWNER_KEY) or innermost


def owner_of(weight: fx.Node) -> Path | None:
    """The module that holds a parameter or a buffer."""
    if weight.op == "get_attr":
        return parse(str(weight.target))[:-1]
    source = compat.source_name(weight) if weight.op == "placeholder" else None
    is_weight = source and ("._parameters[" in source or "._buffers[" in source)
    return parse(source)[:-1] if source and is_weight else None


def refined_path(node: fx.Node) -> Path:
    """Like `path_of`, but an op that runs a descendant's weights counts as that descendant's.

    MultiheadAttention uses `out_proj` in this way, and so does a fused encoder layer.
    """
    path = path_of(node)
    owner = next(filter(None, map(owner_of, node.all_input_nodes)), None)
    return owner if owner and owner[: len(path)] == path else path


class Sites:
    """Names the modules of one compile."""

    def __init__(self, gm: fx.GraphModule) -> None:
        self._gm = gm
        self._scopes: dict[str, Mapping[str, Any]] = {}
        self._callers: list[nn.Module] = []  # outermost first
        self._own: nn.Module | None = None
        self._sites: dict[tuple[Path, frozenset[str]], Site] = {}
        self._names: dict[int, dict[str, nn.Module]] = {}
        self._matches: dict[tuple[Rule, Site], Match] = {}
        self._found: dict[tuple[str | None, int], bool] = {}
        self._candidates: dict[Site, tuple[Sequence[Rule], list[Rule]]] = {}
        self._known_users: dict[tuple[Site, int], list[tuple[str, frozenset[str]]]] = {}
        self._aliases: dict[tuple[int, int], list[str]] = {}
        if frame := compat.frame_being_compiled():
            self._look_around(*frame)

    def _look_around(
        self, code: Any, local: Mapping[str, Any], globals_: Mapping[str, Any]
    ) -> None:
        self._scopes = {"L[]": local, "G[]": globals_}
        # A resumed frame may have dropped `self`, but the frame that it resumes still has it.
        resumed = code.co_name.startswith("torch_dynamo_resume_in_")
        self._own = None if resumed else _receiver(code, local)
        for frame in regions.python_stack():
            if frame.f_code.co_argcount == 0 or frame.f_globals.get("__package__") == __package__:
                continue
            module = _receiver_of(frame)
            same_file = frame.f_code.co_filename == code.co_filename
            if resumed and same_file and not frame.f_code.co_name.startswith("torch_dynamo_"):
                self._own, resumed = module, False
            if module is not None:
                self._callers.insert(0, module)

    def site(self, node: fx.Node, path: Path) -> Site:
        stack = node.meta.get("nn_module_stack", {}).values()
        types = frozenset(name for _, kind in stack for name in _type_names(kind))
        if (path, types) not in self._sites:
            self._sites[path, types] = self._resolve(path, types)
        return self._sites[path, types]

    def _resolve(self, path: Path, types: frozenset[str]) -> Site:
        if not path:
            anchor = self._own if self._own is not None else next(reversed(self._callers), None)
            in_helper = self._own is None and anchor is not None
            return Site(anchor, "", types | _type_names(type(anchor)), in_helper)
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
        return Site(anchor, ".".join(parts), types)

    def _anchor(self, path: Path) -> tuple[nn.Module | None, Path]:
        if not path[0].endswith("[]"):
            return None, path
        found: Any = self._scopes.get(path[0])
        for index, token in enumerate(path[1:], 2):
            found = _member(found, token)
            if isinstance(found, nn.Module):
                return found, path[index:]
        # The frame is gone, as when a graph is rewritten some time after Dynamo made it.
        return None, path[3:] if path[1] == "args" else path[2:]

    def is_sharded(self, site: Site) -> bool:
        """Whether FSDP holds a module's weights, of which the graph may see only a 16-bit copy."""
        if site.anchor is None:
            return False
        return compat.is_fsdp_managed(self._modules(site.anchor).get(site.name, site.anchor))

    def name(self, site: Site) -> str:
        """The name in the outermost model."""
        if site.anchor is None:
            return site.name
        return _join(self._names_of(site.anchor, self._roots(site.anchor)[0])[0], site.name)

    def match(self, rule: Rule, site: Site) -> Match:
        """Whether the `module` and `module_type` of a rule hold for a site."""
        if rule.module is None and rule.module_type is None:
            return Match.YES
        if (rule, site) not in self._matches:
            verdicts = {
                rule.matches_name(name) and rule.module_type in (None, *types)
                for name, types in self._served(rule, site)
            }
            verdict = Match.YES if all(verdicts) else Match.SOME if any(verdicts) else Match.NO
            self._matches[rule, site] = verdict
        return self._matches[rule, site]

    def _served(self, rule: Rule, site: Site) -> Iterator[tuple[str, frozenset[str]]]:
        """The name and types of each module for which Dynamo may run this same graph."""
        if site.anchor is None:
            yield site.name, site.types
            return
        # A glob is read against the outermost model in which it matches anything.
        roots = self._roots(site.anchor)
        root = next((r for r in roots if self._is_in(rule, r)), roots[0])
        yield from self._users(site, root)

    def _is_in(self, rule: Rule, root: nn.Module) -> bool:
        if (key := (rule.module, id(root))) not in self._found:
            self._found[key] = any(map(rule.matches_name, self._modules(root)))
        return self._found[key]

    def candidates(self, rules: Sequence[Rule], site: Site) -> list[Rule]:
        """The rules that are not plainly about other modules. A policy may have thousands."""
        if (known := self._candidates.get(site)) is None or known[0] is not rules:
            roots = [] if site.anchor is None or not rules else self._roots(site.anchor)
            users = [(site.name, site.types), *(u for r in roots for u in self._users(site, r))]
            names = "\n".join(name for name, _ in users)
            types = {None, *(kind for _, kinds in users for kind in kinds)}
            found = [
                rule
                for rule in rules
                if rule.module_type in types and globs.needs(rule.module or "")[1] in names
            ]
            known = self._candidates[site] = rules, found
        return known[1]

    def _users(self, site: Site, root: nn.Module) -> list[tuple[str, frozenset[str]]]:
        if (key := (site, id(root))) not in self._known_users:
            self._known_users[key] = list(self._find_users(site, root))
        return self._known_users[key]

    def _find_users(self, site: Site, root: nn.Module) -> Iterator[tuple[str, frozenset[str]]]:
        assert site.anchor is not None
        modules, shape = self._modules(root), _shape(site.anchor)
        kind = type(_unwrap(site.anchor))
        twins = [name for name, m in modules.items() if type(m) is kind and _shape(m) == shape]
        for name in twins:
            parts = name.split(".")
            ancestors = [modules[".".join(parts[:n])] for n in range(len(parts))]
            above = (text for module in ancestors for text in _type_names(type(module)))
            yield _join(name, site.name), site.types.union(above)
        if site.in_helper:
            yield "", _type_names(type(modules[""]))

    def _roots(self, anchor: nn.Module) -> list[nn.Module]:
        """The models that a user may mean: the outermost, and those that were compiled."""
        holders = self._holders(anchor)
        return [*holders[:1], *filter(compat.is_compiled, holders[1:])] or [anchor]

    def _holders(self, module: nn.Module | None) -> list[nn.Module]:
        if module is None:
            return []
        return [caller for caller in self._callers if self._names_of(module, caller)]

    def _names_of(self, module: nn.Module, root: nn.Module) -> list[str]:
        key, inner = (id(module), id(root)), _unwrap(module)
        if key not in self._aliases:
            self._aliases[key] = [name for name, m in self._modules(root).items() if m is inner]
        return self._aliases[key]

    def _modules(self, root: nn.Module) -> dict[str, nn.Module]:
        if id(root) not in self._names:
            self._names[id(root)] = dict(_walk(root, "", ()))
        return self._names[id(root)]


def _walk(module: nn.Module, name: str, above: tuple[int, ...]) -> Iterator[tuple[str, nn.Module]]:
    """``named_modules()`` without the names of wrappers."""
    module = _unwrap(module)
    if id(module) not in above:
        yield name, module
        for key, child in compat.children_of(module).items():
            if child is not None:
                yield from _walk(child, _join(name, key), (*above, id(module)))


def _unwrap(module: nn.Module) -> nn.Module:
    while name := compat.wrapped_child(module):
        module = module.get_submodule(name)
    return module


def _shape(module: nn.Module) -> list[tuple[int, ...]]:
    weights = module.parameters()
    return [() if nn.parameter.is_lazy(weight) else tuple(weight.shape) for weight in weights]


def _member(holder: Any, token: str) -> Any:
    if isinstance(holder, Mapping):
        return holder.get(token)
    if isinstance(holder, Sequence) and token.lstrip("-").isdigit():
        return holder[int(token)] if -len(holder) <= int(token) < len(holder) else None
    return getattr(holder, token, None)


def _receiver_of(frame: FrameType) -> nn.Module | None:
    snapshot = frame.f_locals
    module = _receiver(frame.f_code, snapshot)
    # Before Python 3.13 the frame keeps this snapshot, and with it all that its caller deletes
    # later. With more references than the frame's, ours and the count's, it is someone's locals().
    if sys.version_info < (3, 13) and sys.getrefcount(snapshot) <= 3 and sys.gettrace() is None:
        for name in (*frame.f_code.co_varnames, *frame.f_code.co_cellvars):
            snapshot.pop(name, None)
    return module


def _receiver(code: Any, local: Mapping[str, Any]) -> nn.Module | None:
    """The module whose method this frame runs."""
    first = local.get(code.co_varnames[0]) if code.co_argcount else None
    return first if issubclass(type(first), nn.Module) else None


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


def _join(*names: str) -> str:
    return ".".join(filter(None, names))
