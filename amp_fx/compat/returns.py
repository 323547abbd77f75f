"""A copy of a method whose result passes through another method, inside its own frame."""

import dis
import functools
import inspect
import types
from typing import Any


@functools.lru_cache(maxsize=128)
def returning_through(method: Any, name: str) -> Any:
    """Return a copy of `method` in which ``return x`` is ``return self.<name>(x)``, or None.

    After a graph break, Dynamo ends a graph where a frame returns, so a wrapper would come too
    late. Decorators are copied too, if they hold the function that they wrap in their closure.
    """
    if not inspect.isfunction(method):
        return None
    code, cells = method.__code__, method.__closure__ or ()
    if (wrapped := getattr(method, "__wrapped__", None)) is None:
        if not code.co_argcount:
            return None
        code = _rewritten(code, name)
    else:
        inner = returning_through(wrapped, name)
        holders = [at for at, cell in enumerate(cells) if _holds(cell, wrapped)]
        if inner is None or not holders:
            return None
        cells = tuple(types.CellType(inner) if at in holders else c for at, c in enumerate(cells))
    copy = types.FunctionType(code, method.__globals__, None, method.__defaults__, cells)
    copy.__kwdefaults__ = method.__kwdefaults__
    return functools.update_wrapper(copy, method)


def _holds(cell: types.CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # the cell is empty
        return False


def _rewritten(code: types.CodeType, name: str) -> types.CodeType:
    from torch._dynamo import bytecode_transformation as bytecode

    make, own = bytecode.create_instruction, code.co_varnames[0]

    def rewrite(instructions: list[Any], options: dict[str, Any]) -> None:
        options["co_names"] += (name,)
        for at, each in reversed(list(enumerate(instructions))):
            if each.opname != "RETURN_VALUE":
                continue
            each.opname, each.opcode = "NOP", dis.opmap["NOP"]  # jumps may lead to it
            added = [
                make("LOAD_DEREF" if own in code.co_cellvars else "LOAD_FAST", argval=own),
                make("LOAD_ATTR", argval=name),
                *bytecode.create_swap(2),
                *bytecode.create_call_function(1, push_null=True),
                make("RETURN_VALUE"),
            ]
            for new in added:
                new.positions = each.positions
            instructions[at + 1 : at + 1] = added

    return bytecode.transform_code_object(code, rewrite)[0]
