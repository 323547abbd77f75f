"""Follow a value back to its origin or on to its readers. Chains can be too long for recursion."""

from collections.abc import Callable, Iterator

from torch import fx

from amp_fx.passes.graph import nodes


def back(node: fx.Node, passes: Callable[[fx.Node], bool]) -> list[fx.Node]:
    """The chain from `node` along first inputs. It ends with the first node that does not pass."""
    chain = [node]
    while passes(chain[-1]) and (first := nodes.first_input(chain[-1])) is not None:
        chain.append(first)
    return chain


def ends(node: fx.Node, passes: Callable[[fx.Node], bool]) -> Iterator[fx.Node]:
    """The users of `node`. A user that `passes` is replaced by its own users, and so on."""
    pending, passed = list(reversed(node.users)), set()
    while pending:
        user = pending.pop()
        if user.op == "output" or not passes(user):
            yield user
        elif user not in passed:
            passed.add(user)
            pending += reversed(user.users)
