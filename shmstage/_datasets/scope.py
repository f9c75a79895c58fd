"""The values outside an object that the program's own code for it reads: globals, closures and class attributes."""

import dis
import functools
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def _is_the_programs(value: Any) -> bool:
    """Whether a class or a function is not a library's."""
    if (name := str(value.__module__)) == "__main__":
        return True
    file = getattr(sys.modules.get(name), "__file__", None)
    return bool(file) and not str(file).startswith(_INSTALLED) and not name.startswith("shmstage")


@functools.lru_cache(1024)
def _names(code: types.CodeType) -> set[str]:
    """The globals that it reads."""
    own = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    return own.union(*(_names(inner) for inner in code.co_consts if type(inner) is types.CodeType))


def _read_by(value: Any) -> dict[str, Any]:
    if type(value) is types.FunctionType and _is_the_programs(value):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        closed = {name: cell.cell_contents for name, cell in cells if name != "__class__" and is_filled(cell)}
        return {name: value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__} | closed
    bases = filter(_is_the_programs, reversed((value if isinstance(value, type) else type(value)).__mro__))
    members = {name: member for base in bases for name, member in vars(base).items()}
    return {
        name: member.fget if type(member) is property else getattr(member, "__func__", member)
        for name, member in members.items()
        if name in ("__getitem__", "__getitems__", "__call__") or not name.startswith(("__", "_abc_"))
    }


def is_filled(cell: types.CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True


def values_read_by(root: Any) -> Iterator[tuple[str, Any]]:
    """Each with a name of its own. It follows the functions that they call, and leaves out modules."""
    queue, seen = [("", root)], {id(root)}
    for prefix, holder in queue:
        for name, value in sorted(_read_by(holder).items()):
            if type(value) is types.FunctionType:
                if id(value) not in seen:
                    seen.add(id(value))
                    queue.append((f"{prefix}{name}.", value))
                    yield prefix + name, (value.__code__, value.__defaults__)
            elif not issubclass(type(value), types.ModuleType):
                yield prefix + name, value
