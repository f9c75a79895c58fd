"""The values outside an object that the program's own code for it reads: globals, closures and class attributes."""

import dis
import functools
import importlib.machinery
import itertools
import pathlib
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


def _all_names(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_all_names(inner) for inner in code.co_consts if type(inner) is types.CodeType))


def _imported_sources(code: types.CodeType) -> Iterator[bytes]:
    """The text of the program's own modules that this code imports as it runs. None is imported for this."""
    for name in (step.argval for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME"):
        path: Any = None
        for part in name.split("."):
            if not (spec := importlib.machinery.PathFinder.find_spec(part, path)):
                break
            if spec.origin and spec.origin.endswith(".py") and not spec.origin.startswith(_INSTALLED):
                yield pathlib.Path(spec.origin).read_bytes()
            path = spec.submodule_search_locations or []


def _attributes_among(names: set[str], module: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """The attributes with these names, of one of the program's modules and of those within it."""
    if type(module) is types.ModuleType and id(module) not in seen:
        seen.add(id(module))
        if _is_in_program(module.__name__) or getattr(module, "__file__", 0) is None:  # or a folder with no __init__
            for name in sorted(names & vars(module).keys()):
                yield name, vars(module)[name]
                yield from _attributes_among(names, vars(module)[name], seen)


def more_of(code: Any) -> list[Any]:
    """What a class or function may read that `variables_of` leaves out. Format 1 fixes what that one has."""
    if not _is_the_programs(code):
        return []
    if type(code) is not types.FunctionType:
        members = (member for base in filter(_is_the_programs, code.__mro__) for member in vars(base).values())
        functions = (getattr(each, "fget", getattr(each, "func", getattr(each, "__func__", each))) for each in members)
        return [each for each in functions if callable(each) and getattr(each, "__name__", "") != "__init__"]
    names, seen = _all_names(code.__code__), set[int]()
    used = [code.__globals__[name] for name in sorted(names & code.__globals__.keys())]
    attributes = [pair for module in used for pair in _attributes_among(names, module, seen)]
    return [
        *(each for each in used if type(each) is types.FunctionType),
        *attributes,
        *_imported_sources(code.__code__),
    ]
