"""Following a value through its readers, with no recursion: a chain of views can be long."""

from collections.abc import Callable, Iterator

from torch import fx


def ends(node: fx.Node, passes: Callable[[fx.Node], bool]) -> Iterator[fx.Node]:
    """The readers of `node`, with the readers of each that `passes` it on in the place of that."""
    pending, passed = list(reversed(node.users)), set()
    while pending:
        user = pending.pop()
        if user.op == "output" or not passes(user):
            yield user
        elif user not in passed:
            passed.add(user)
            pending += reversed(user.users)
