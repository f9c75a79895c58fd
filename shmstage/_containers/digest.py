"""A digest of any object's value, which is the same in every process. Pickles of equal objects often differ."""

import contextlib
import functools
import hashlib
import io
import marshal
import os
import pathlib
import pickle
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from shmstage._base.generators import has_state
from shmstage._containers.base import Container

MOST_BYTES = 64 << 20  # of one array. Of a larger one, evenly spaced pieces count; see `whole_large_arrays`.
PIECES = 1024
DEEPEST = 100
_SCALARS = (type(None), bool, int, float, complex, str)
_FOUNDATIONS = {*sys.stdlib_module_names, "torch", "numpy"}
_CACHED_FUNCTION = type(functools.cache(len))
_MANY = 256  # items, which are worth handing to marshal at once


class Digester:
    """Digests objects as pickle sees them, classes by their names and methods, and random generators by their types.

    Attributes:
        code: The classes and functions that it has met.
        texts: The strings and paths that it has met, of which some may name files. Some are in plain containers.
    """

    def __init__(self) -> None:
        self.code: list[Any] = []
        self.texts: list[Any] = []
        self._large: list[Any] = []
        self._known: dict[int, tuple[Any, bytes]] = {}  # the object is kept, so that its id stays its own
        self._depth = 0

    def __call__(self, value: Any) -> bytes:
        if type(value) in _SCALARS:
            if type(value) is str:
                self.texts.append(value)
            return marshal.dumps(value, 2)
        if id(value) not in self._known and self._depth < DEEPEST:
            self._known[id(value)] = value, b"cycle"
            self._depth += 1
            hashed = hashlib.sha256(type(value).__qualname__.encode())
            for piece in self._pieces(value):
                hashed.update(piece)
            self._depth -= 1
            self._known[id(value)] = value, hashed.digest()
        return self._known.get(id(value), (None, b"deep"))[1]

    def whole_large_arrays(self) -> bytes:
        """A digest of all bytes of the large arrays that it has met."""
        hashed = xxhash.xxh3_128()
        for array in self._large:
            if isinstance(array, str):  # a mapped file counts by its size and time
                with contextlib.suppress(OSError):
                    hashed.update(b"%d %d;" % (os.path.getsize(array), os.stat(array).st_mtime_ns))
                continue
            for piece in np.nditer(array, ["external_loop", "buffered"], order="C", buffersize=1 << 16):
                hashed.update(np.asarray(piece).tobytes())
        return hashed.digest()

    def _pieces(self, value: Any) -> Iterator[Any]:
        kind, torch = type(value), sys.modules.get("torch")
        if kind in (list, tuple):
            yield from self._items(value)
        elif kind is dict:
            yield from (self(list(value)), self(list(value.values())))
        elif issubclass(kind, pathlib.PurePath):
            yield self(os.fspath(value))
        elif kind in (set, frozenset):
            count, digests = len(self.texts), sorted(map(self, value))
            self.texts[count:] = sorted(self.texts[count:], key=repr)
            yield from digests
        elif kind in (bytes, bytearray, pickle.PickleBuffer):
            yield from self._array(np.asarray(memoryview(value)))
        elif issubclass(kind, np.ndarray):
            yield from self._array(value)
        elif has_state(value):
            return
        elif issubclass(kind, type | types.ModuleType):
            self.code += [value] if issubclass(kind, type) else []
            yield value.__name__.encode()
            yield from map(_digest_of_code, _methods(value) if issubclass(kind, type) else ())
        elif kind is types.CodeType:
            yield _digest_of_code(value)
        elif kind is types.FunctionType:
            self.code.append(value)
            cells = [cell.cell_contents for cell in value.__closure__ or () if is_filled(cell)]
            yield self((value.__code__, value.__defaults__, value.__kwdefaults__, cells))
        elif torch and issubclass(kind, torch.Tensor) and value.layout is torch.strided and value.is_cpu:
            yield self((str(value.dtype), tuple(value.shape), vars(value)))
            dense = (value.dequantize() if value.is_quantized else value).detach().resolve_conj().resolve_neg()
            dense = dense.as_subclass(torch.Tensor)
            integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}.get(dense.element_size())
            yield from self._array(np.from_dlpack(dense.view(integers or dense.dtype)))
        elif issubclass(kind, io.IOBase) and isinstance(name := getattr(value, "name", None), str):
            yield self(name if not value.closed and value.readable() else None)
        elif str(kind.__module__).startswith("h5py.") and hasattr(kind, "file") and value.id.valid:
            yield self((value.file.filename, value.name))
        elif hasattr(kind, "_digested"):
            yield self(value._digested())
        elif not issubclass(kind, Container):
            if kind.__module__ == "pyarrow.lib" and kind.__name__.endswith("StringArray"):  # as in a DataFrame
                self.texts += filter(None, value.to_pylist())
            if kind is _CACHED_FUNCTION and type(value.__wrapped__) is types.FunctionType:
                self.code.append(value.__wrapped__)
            yield self(_recipe(value))

    def _items(self, items: Any) -> Iterator[bytes]:
        for start in range(0, len(items), _MANY):
            chunk = items[start : start + _MANY]
            try:
                if len(chunk) == _MANY and _is_plain(chunk[0]):
                    yield marshal.dumps(chunk, 2)  # which, unlike later versions, ignores which items are one object
                    self.texts += [chunk] if next(strings_in(chunk[:1]), None) else []
                    continue
            except ValueError:  # not all are plain
                pass
            yield from map(self, chunk)

    def _array(self, array: Any) -> Iterator[Any]:
        yield self((str(array.dtype), array.shape, np.ma.getmask(array) if np.ma.isMaskedArray(array) else None))
        self.texts += [os.fspath(name)] if (name := isinstance(array, np.memmap) and array.filename) else []
        array = np.asarray(array)
        if array.dtype.kind == "S" and array.nbytes <= MOST_BYTES:
            self.texts += map(os.fsdecode, array.reshape(-1).tolist())
        if array.dtype.hasobject or (array.dtype.kind == "U" and array.nbytes <= MOST_BYTES):
            yield self(array.reshape(-1).tolist())
        elif array.nbytes <= MOST_BYTES:
            yield array.tobytes()
        else:
            self._large.append(os.fspath(name) if name else array)
            length = max(4096 // array.itemsize, 1)
            starts = np.linspace(0, max(array.size - length, 0), PIECES).astype(int)
            yield from (array.flat[start : start + length].tobytes() for start in starts)


def is_filled(cell: types.CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True


def _is_plain(value: Any, depth: int = 0) -> bool:
    """Whether a value is what JSON could hold. Of a list, it looks at the first few items."""
    if type(value) in (list, tuple, dict) and depth < 8:
        return all(_is_plain(part, depth + 1) for part in (value.values() if type(value) is dict else value[:8]))
    return type(value) in _SCALARS


def strings_in(values: Any) -> Iterator[str]:
    """The strings in a plain container, at any depth. It passes over lists of floats, such as polygons."""
    for value in values:
        if type(value) is str:
            yield value
        elif type(value) in (tuple, dict) or (type(value) is list and value and type(value[0]) is not float):
            yield from strings_in(value.values() if type(value) is dict else value)


def _methods(kind: type) -> list[types.CodeType]:
    """The code of a class's methods and its bases', except for those of Python and torch, which others patch."""
    bases = (base for base in kind.__mro__ if str(base.__module__).partition(".")[0] not in _FOUNDATIONS)
    members = (member for base in bases for _, member in sorted(vars(base).items()))
    functions = (member.__func__ if isinstance(member, staticmethod | classmethod) else member for member in members)
    return [function.__code__ for function in functions if type(function) is types.FunctionType]


@functools.lru_cache(4096)
def _digest_of_code(code: types.CodeType) -> bytes:
    return Digester()((code.co_code, code.co_consts, code.co_names))


def _recipe(value: Any) -> Any:
    """What pickle would rebuild a value from, or else its attributes, as for an open file or a lock."""
    try:
        recipe = value.__reduce_ex__(5)
    except Exception:
        return getattr(value, "__dict__", None)
    if isinstance(recipe, str):
        return recipe
    return [*recipe[1:3], *(None if items is None else list(items) for items in recipe[3:5])]
