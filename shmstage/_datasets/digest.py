"""A digest of any object's value, which is the same in every process. Pickles of equal objects often differ."""

import hashlib
import marshal
import pickle
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from shmstage._containers.base import Container
from shmstage._datasets.generators import is_generator

MOST_BYTES = 64 << 20  # of one array. Of a larger one, evenly spaced pieces count.
PIECES = 1024
DEEPEST = 100
_SCALARS = (type(None), bool, int, float, complex, str)
_MANY = 256  # items, which are worth handing to marshal at once


class Digester:
    """Digests objects as pickle sees them. A random generator counts by its type, and is added to `generators`."""

    def __init__(self) -> None:
        self.generators: list[Any] = []
        self._known: dict[int, tuple[Any, bytes]] = {}  # the object is kept, so that its id stays its own
        self._depth = 0

    def __call__(self, value: Any) -> bytes:
        if type(value) in _SCALARS:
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

    def _pieces(self, value: Any) -> Iterator[Any]:
        kind, torch = type(value), sys.modules.get("torch")
        if kind in (list, tuple):
            yield from self._items(value)
        elif kind is dict:
            yield from (self(list(value)), self(list(value.values())))
        elif kind in (set, frozenset):
            yield from sorted(map(self, value))
        elif kind in (bytes, bytearray, pickle.PickleBuffer):
            yield from self._array(np.asarray(memoryview(value)))
        elif issubclass(kind, np.ndarray):
            yield from self._array(value)
        elif is_generator(value):
            self.generators.append(value)
        elif issubclass(kind, type | types.ModuleType):
            yield value.__name__.encode()
        elif kind is types.CodeType:
            yield self((value.co_code, value.co_consts, value.co_names))
        elif kind is types.FunctionType:
            cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
            yield self((value.__code__, value.__defaults__, value.__kwdefaults__, cells))
        elif torch and issubclass(kind, torch.Tensor) and value.layout is torch.strided and value.is_cpu:
            yield self((str(value.dtype), tuple(value.shape), vars(value)))
            dense = (value.dequantize() if value.is_quantized else value).detach().resolve_conj().resolve_neg()
            dense = dense.as_subclass(torch.Tensor)
            integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}.get(dense.element_size())
            yield from self._array(np.from_dlpack(dense.view(integers or dense.dtype)))
        elif hasattr(kind, "_digested"):
            yield self(value._digested())
        elif not issubclass(kind, Container):
            yield self(_recipe(value))

    def _items(self, items: Any) -> Iterator[bytes]:
        for start in range(0, len(items), _MANY):
            chunk = items[start : start + _MANY]
            first = chunk[0] if type(chunk[0]) is tuple else chunk[:1]
            try:
                if len(chunk) == _MANY and all(type(part) in _SCALARS for part in first):
                    yield marshal.dumps(chunk, 2)  # which, unlike later versions, ignores which items are one object
                    continue
            except ValueError:  # not all are plain
                pass
            yield from map(self, chunk)

    def _array(self, array: Any) -> Iterator[Any]:
        yield self((str(array.dtype), array.shape, np.ma.getmask(array) if np.ma.isMaskedArray(array) else None))
        array = np.asarray(array)
        if array.dtype.hasobject:
            yield self(array.reshape(-1).tolist())
        elif array.nbytes <= MOST_BYTES:
            yield array.tobytes()
        else:
            length = max(4096 // array.itemsize, 1)
            starts = np.linspace(0, max(array.size - length, 0), PIECES).astype(int)
            yield from (array.flat[start : start + length].tobytes() for start in starts)


def _recipe(value: Any) -> Any:
    """What pickle would make it from, or else its attributes, as for an open file or a lock."""
    try:
        recipe = value.__reduce_ex__(5)
    except Exception:
        return getattr(value, "__dict__", None)
    if isinstance(recipe, str):
        return recipe
    return [*recipe[1:3], *(None if items is None else list(items) for items in recipe[3:5])]
