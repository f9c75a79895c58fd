"""What a pool and its workers send each other: an object's arrays, and then one array of ours.

A task ends with the place and key of each array that is stored apart. A reply ends with its task's key and an outcome.
"""

import functools
import itertools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import xxhash

from shmstage._base import torch_internals
from shmstage._base.errors import Error
from shmstage._containers import codec, shared_array, shared_list
from shmstage._containers.array_map import ArrayMap

RETURNED, RAISED, UNSENT, LOST, LOOK = range(5)
"""Outcomes. With UNSENT the result could not be pickled. LOOK is for no task: it only wakes the pool's thread."""
NOTHING = np.empty(0, np.int64)
SHARED_BYTES = 1 << 20  # from which an array is sent once for all the tasks that take it


class ReplyPickler(codec.MessagePickler):
    most_arrays = codec.Pickler.most_arrays - 1


def _shared_tensor(storage: Any, dtype: Any, layout: tuple[Any, ...], kind: type, requires_grad: bool) -> Any:
    import torch

    tensor = torch.empty(0, dtype=dtype, device="cpu").set_(storage, *layout)
    if kind is torch.nn.Parameter:
        return kind(tensor, requires_grad)
    return tensor.as_subclass(kind).requires_grad_(requires_grad)


class TaskPickler(ReplyPickler):
    """What the program has shared stays shared, as tensors do in the standard classes. Its task keeps it alive."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is shared_array.SharedArray:
            return shared_array.as_handle(value, is_kept=True)
        if shared_list.SharedList in type(value).__mro__:
            return shared_list.as_handle(value)
        if torch := sys.modules.get("torch"):
            if type(value) is torch.UntypedStorage and value.device.type == "cpu" and value.is_shared():
                return torch_internals.reduce_shared_storage(value)
            is_dense = isinstance(value, torch.Tensor) and value.is_cpu and value.layout is torch.strided
            if is_dense and value.is_leaf and value.is_shared() and value.numel() and not value.is_quantized:
                layout = value.storage_offset(), tuple(value.shape), value.stride()
                arguments = value.untyped_storage(), value.dtype, layout, type(value), value.requires_grad
                return _shared_tensor, arguments, vars(value) or None
        return super().reducer_override(value)


@functools.cache
def by_value(base: type[codec.Pickler]) -> type[codec.Pickler]:
    """A pickler that also sends lambdas, closures and the main module's classes, as cloudpickle does."""
    import cloudpickle

    class Pickler(base, cloudpickle.Pickler):  # type: ignore[valid-type, misc]
        def reducer_override(self, value: Any) -> Any:
            recipe = base.reducer_override(self, value)
            return cloudpickle.Pickler.reducer_override(self, value) if recipe is NotImplemented else recipe

        def dump(self, value: Any) -> None:
            self.globals_ref: dict[int, Any] = {}  # which an earlier object's functions have filled
            super().dump(value)

    return Pickler


def dumps_with(kind: type[codec.Pickler]) -> Callable[[Any], bytes]:
    whole = type("WholePickler", (kind,), {"most_arrays": 1})
    return lambda value: codec.pack(value, whole)[0].tobytes()


class _Stored:
    def __init__(self, key: int) -> None:
        self.key = key


Hashed = dict[Any, tuple[Any, _Stored]]
"""Arrays by their address and layout, each with its stored copy. Holding an array keeps its address its own."""


def _discard(arrays: ArrayMap, key: int) -> None:
    try:  # noqa: SIM105, as contextlib may have gone at exit
        arrays._core.discard(key, 1.0, False)
    except Error:
        pass


class SharedArguments:
    """Large arrays by their content. Each stays for as long as a task has it, or it is among the latest task's."""

    def __init__(self) -> None:
        self.arrays, self._keys = ArrayMap(None), itertools.count()
        self._stored: weakref.WeakValueDictionary[Any, _Stored] = weakref.WeakValueDictionary()
        self.latest: list[_Stored] = []

    def _store(self, array: Any) -> _Stored:
        content = xxhash.xxh3_128_digest(array.reshape(-1).view(np.uint8)), array.dtype, array.shape
        if not (stored := self._stored.get(content)):
            stored = _Stored(next(self._keys))
            weakref.finalize(stored, _discard, self.arrays, stored.key).atexit = False
            self.arrays._core.put_key(stored.key, [array], None, None)
            self._stored[content] = stored
        return stored

    def set_apart(self, arrays: list[Any], hashed: Hashed) -> tuple[Any, list[_Stored]]:
        """Takes the large ones out of a task's arrays. It returns the task's last array, and what it must keep.

        Those in `hashed` were read after this task was made, and are not read again. It is left with this task's.
        """
        places, kept, earlier = [], [], hashed.copy()
        hashed.clear()
        for place, array in enumerate(arrays):
            if array.nbytes >= SHARED_BYTES and array.flags.c_contiguous:
                where = array.ctypes.data, array.dtype, array.shape
                _, stored = hashed[where] = earlier.get(where) or (array, self._store(array))
                arrays[place] = NOTHING
                places.append((place, stored.key))
                kept.append(stored)
        self.latest = kept or self.latest
        return np.array(places, np.int64), kept
