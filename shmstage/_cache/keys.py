"""The digest of a memoized call's arguments. Each counts by its type and its whole value."""

import decimal
import enum
import fractions
import os
import pathlib
import stat
import sys
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash

_BY_REPR = (type(None), bool, float, complex, decimal.Decimal, fractions.Fraction, range)
CLOCK_TICK = 0.011  # seconds by which a file's times may lag
LONGEST_PATH = 4096


def _file_stamp(path: Any) -> tuple[Any, ...] | None:
    """The place, size and times of the file that has this name, if there is one."""
    try:
        file = os.stat(path)
        if stat.S_ISREG(file.st_mode) and 0 <= (age := time.time() - file.st_ctime) < CLOCK_TICK:
            time.sleep(CLOCK_TICK - age)  # or the next write could leave the times as they are
            file = os.stat(path)
    except (OSError, ValueError):
        return None
    is_file = stat.S_ISREG(file.st_mode)
    return (os.path.abspath(path), file.st_size, file.st_mtime_ns, file.st_ctime_ns) if is_file else None


def _add(hashed: Any, value: Any, name: str) -> None:
    def add_text(*parts: Any) -> None:
        hashed.update(f"{parts!a};".encode())

    kind, torch = type(value), sys.modules.get("torch")
    add_text(kind.__module__.replace("__mp_main__", "__main__"), kind.__qualname__)
    if kind in _BY_REPR:
        add_text(value)
    elif kind is int:
        add_text(hex(value))
    elif kind in (str, bytes, bytearray, np.str_, np.bytes_) or isinstance(value, pathlib.PurePath):
        text = os.fspath(value) if isinstance(value, pathlib.PurePath) else value
        data = text.encode("utf-8", "surrogatepass") if isinstance(text, str) else bytes(text)
        add_text(len(data), len(data) < LONGEST_PATH and kind is not bytearray and _file_stamp(text))
        hashed.update(data)
    elif isinstance(value, enum.Enum):
        _add(hashed, value.value, name)
    elif (kind in (np.ndarray, np.memmap) or isinstance(value, np.generic)) and not value.dtype.hasobject:
        add_text(value.dtype.descr, value.shape)
        hashed.update(value.tobytes())
    elif torch and kind is torch.Tensor and value.layout is torch.strided and not value.is_quantized:
        add_text(value.dtype, value.shape, value.device, value.requires_grad)
        dense = torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value.detach())
        hashed.update(dense.reshape(-1).view(torch.uint8).numpy())
    elif kind in (list, dict) or (isinstance(value, tuple) and not hasattr(value, "__dict__")):
        add_text(len(value))
        for item in value.items() if kind is dict else value:
            _add(hashed, item, name)
    else:
        what = "an array of objects" if kind is np.ndarray else f"a {kind.__qualname__}"
        raise TypeError(
            f"the argument {name!r} is or holds {what}, which memoize cannot compare. Memoize a "
            "function that takes only numbers, text, bytes, paths, arrays, tensors, and tuples, lists or dicts of them."
        )


def digest_of_arguments(group: bytes, arguments: Iterable[tuple[str, Any]]) -> bytes:
    hashed = xxhash.xxh3_128(group)
    for name, value in arguments:
        hashed.update(f"{name}=".encode())
        try:
            _add(hashed, value, name)
        except RecursionError:
            raise TypeError(f"the argument {name!r} holds itself, or is nested too deeply for memoize.") from None
    return hashed.digest()
