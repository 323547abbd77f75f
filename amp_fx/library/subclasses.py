"""Generated classes that have the names of their bases."""

from typing import Any


class Unregistered:
    """Blocks a base's ``__init_subclass__``, which could register the subclass as a model."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        pass


def named_like(
    like: type, bases: tuple[type, ...], members: dict[str, Any], meta: Any = None
) -> type:
    """Return a class with the names of `like`, by which libraries save and look up models."""
    names = {name: getattr(like, name) for name in ("__module__", "__qualname__", "__doc__")}
    first = () if any(issubclass(base, Unregistered) for base in bases) else (Unregistered,)
    return (meta or type(like))(like.__name__, (*first, *bases), names | members)
