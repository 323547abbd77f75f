"""Generated classes that pass for the ones that they stand on."""

from typing import Any


class _Unregistered:
    """Keeps a base from hearing of its generated subclass, as a registry of models would."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        pass


def quiet(members: dict[str, Any]) -> type:
    """A mixin, to stand first among the bases."""
    return type("Compiled", (_Unregistered,), members)


def namesake(
    like: type, bases: tuple[type, ...], members: dict[str, Any], meta: Any = None
) -> type:
    """A class with the names of `like`, by which libraries save and look up models."""
    names = {name: getattr(like, name) for name in ("__module__", "__qualname__", "__doc__")}
    first = () if any(issubclass(base, _Unregistered) for base in bases) else (_Unregistered,)
    return (meta or type(like))(like.__name__, (*first, *bases), names | members)
