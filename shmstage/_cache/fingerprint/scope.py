"""The values outside an object that the program's own code for it reads: globals, closures and class attributes."""

import dis
import functools
import itertools
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from shmstage._containers.digest import is_filled

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


class Variable(NamedTuple):
    name: str
    value: Any


def _is_in_program(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    is_outside_libraries = bool(file) and not str(file).startswith(_INSTALLED) and not module.startswith("shmstage")
    return module == "__main__" or is_outside_libraries


def _is_the_programs(value: Any) -> bool:
    """Whether a class or a function is not a library's."""
    return _is_in_program(str(value.__module__))


@functools.lru_cache(1024)
def _names(code: types.CodeType) -> set[tuple[str, str]]:
    """The globals that this code reads, each with the attribute that it then takes, or with ""."""
    steps = itertools.pairwise(dis.get_instructions(code))
    own = {
        (step.argval, after.argval if after.opname == "LOAD_ATTR" else "")
        for step, after in steps
        if step.opname == "LOAD_GLOBAL"
    }
    return own.union(*(_names(inner) for inner in code.co_consts if type(inner) is types.CodeType))


def _globals_of(function: types.FunctionType) -> Iterator[Variable]:
    """The globals that a function reads.

    Of a program's arguments or its module of settings, only the attributes that it uses count.
    """
    for name, attribute in _names(function.__code__):
        value = function.__globals__.get(name)
        is_namespace = type(value).__name__ in ("Namespace", "SimpleNamespace")
        if (is_namespace or (type(value) is types.ModuleType and _is_in_program(value.__name__))) and attribute in vars(
            value
        ):
            yield Variable(f"{name}.{attribute}", vars(value)[attribute])
        elif name in function.__globals__:
            yield Variable(name, value)


def _read_by(value: Any) -> list[Variable]:
    if type(value) is types.FunctionType and _is_the_programs(value):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        closed = [Variable(name, cell.cell_contents) for name, cell in cells if name != "__class__" and is_filled(cell)]
        return [*_globals_of(value), *closed]
    bases = filter(_is_the_programs, reversed((value if isinstance(value, type) else type(value)).__mro__))
    members = {name: member for base in bases for name, member in vars(base).items()}
    return [
        Variable(name, member.fget if type(member) is property else getattr(member, "__func__", member))
        for name, member in members.items()
        if name in ("__getitem__", "__getitems__", "__call__") or not name.startswith(("__", "_abc_"))
    ]


def variables_of(root: Any) -> Iterator[Variable]:
    """The variables that this code reads, each under a name of its own.

    It follows calls of functions, and leaves out modules.
    """
    queue, seen = [("", root)], {id(root)}
    for prefix, holder in queue:
        for variable in sorted(_read_by(holder), key=lambda variable: variable.name):
            name, value = prefix + variable.name, variable.value
            if type(value) is types.FunctionType:
                if id(value) not in seen:
                    seen.add(id(value))
                    queue.append((f"{name}.", value))
                    yield variable._replace(name=name, value=(value.__code__, value.__defaults__))
            elif not issubclass(type(value), types.ModuleType):
                yield variable._replace(name=name)
