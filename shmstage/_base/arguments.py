"""Checks of plain arguments: counts, sizes, flags and timeouts."""

import inspect
import numbers
import operator
import os
import re
import reprlib
import time
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any, TypeVar

import numpy as np

from shmstage._base.errors import InvalidArgumentError

F = TypeVar("F", bound=Callable[..., Any])
INT64_MAX = 2**63 - 1
MEMORY_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d{1,20})?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE | re.ASCII)


def refuse(name: str, value: object, expected: str) -> InvalidArgumentError:
    huge = isinstance(value, int) and value.bit_length() > 256  # Python will not print these
    return InvalidArgumentError(f"{name} is {'huge' if huge else reprlib.repr(value)}, expected {expected}")


def integer(name: str, value: Any, least: int = 0, most: int = INT64_MAX) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise refuse(name, value, "an integer") from None
    if isinstance(value, bool) or not least <= number <= most:
        raise refuse(name, value, f"an integer from {least} to {'2**63 - 1' if most == INT64_MAX else most}")
    return number


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise refuse(name, value, "True or False")
    return bool(value)


def copy_choice(value: Any) -> bool:
    """Checks a read's `copy` argument, if it is not None. It comes first, where other libraries take a timeout."""
    if not isinstance(value, bool | np.bool_):
        hint = ". To wait for at most so many seconds, pass timeout=." * isinstance(value, numbers.Number)
        raise refuse("copy", value, f"True, False or None{hint}")
    return bool(value)


def seconds(name: str, value: Any) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool | np.timedelta64)
    if not is_number or not value >= 0:
        raise refuse(name, value, "0 or more seconds, as an int or a float")
    return float(min(value, 1e18))


class Deadline:
    """One timeout, spread over several waits."""

    def __init__(self, timeout: Any) -> None:
        self._end = None if timeout is None else time.monotonic() + seconds("timeout", timeout)

    def left(self) -> float | None:
        return None if self._end is None else max(self._end - time.monotonic(), 0.0)


def byte_count(name: str, value: Any) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, str):
        return integer(name, value)
    if not (match := _SIZE.fullmatch(value)):
        raise refuse(name, value, 'a number of bytes, or a size such as "512MiB" or "2GB"')
    amount, prefix, binary = match.groups()
    unit = (1024 if binary else 1000) ** (" kmgt".index((prefix or " ").lower()))
    size = Fraction(amount) * unit
    if 0 < size < 1:
        raise refuse(name, value, "at least one byte, or 0 for no limit")
    return integer(name, int(size))


def show_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("KB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def printable(value: object) -> str:
    """The value's text, with control characters escaped."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value))


def spelled_out(keywords: type, defaults: Mapping[str, Any]) -> Callable[[F], F]:
    """Has `help()` show a function's `**options` one by one. `keywords` is their TypedDict."""

    def decorate(function: F) -> F:
        own = inspect.signature(function)
        parameters = [each for each in own.parameters.values() if each.kind is not each.VAR_KEYWORD]
        parameters += [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=defaults[name])
            for name in keywords.__annotations__
            if name not in own.parameters
        ]
        vars(function)["__signature__"] = own.replace(parameters=parameters)
        return function

    return decorate
