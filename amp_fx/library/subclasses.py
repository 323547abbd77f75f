"""Generated classes that have the names of their bases."""

from typing import Any


class _Unregistered:
    """Blocks a base's ``__init_subclass__``, which could register the subclass as a model."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        pass


def mixin(members: dict[str, Any]) -> type:
    """Return a class with `members`, to go first among the bases."""
    return type("Compiled", (_Unregistered,), members)


def named_like(
    like: type, bases: tuple[type, ...], members: dict[str, Any], meta: Any = None
) -> type:
    """Return a class with the names of `like`, by which libraries save and look up models."""
    names = {name: getattr(like, name) for name in ("__module__", "__qualname__", "__doc__")}
    first = () if any(issubclass(base, _Unregistered) for base in bases) else (_Unregistered,)
    return (meta or type(like))(like.__name__, (*first, *bases), names | members)
