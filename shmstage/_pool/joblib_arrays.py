"""How the joblib backend sends arrays. As with loky, a memmap is mapped anew, and a large array is read-only."""

import functools
import mmap
from typing import Any

import numpy as np

from shmstage._containers import codec
from shmstage._containers.tensor_layout import Call
from shmstage._pool import messages


def _memmap_under(array: Any) -> Any:
    """The memmap of which this array is a view, or None. Mode "c" does not count, as it may differ from its file."""
    while isinstance(base := array.base, np.ndarray):
        array = base
    return array if isinstance(base, mmap.mmap) and isinstance(array, np.memmap) and array.mode != "c" else None


def _mapped_again(kind: Any, file: tuple[Any, ...], shape: Any, dtype: Any, start: int, strides: Any) -> Any:
    name, mode, offset, nbytes = file
    whole = np.memmap(name, np.uint8, mode, offset, nbytes)
    array = np.ndarray.__new__(kind, shape, dtype, whole, start, strides)
    if kind is np.memmap:
        vars(array).update(vars(whole))  # flush() needs these attributes
    return array


def _reduce_mapped(array: Any, whole: Any) -> tuple[Any, ...]:
    if not whole.filename:
        raise ValueError("a writable memmap's file has no name, so no task could write to it. Give np.memmap a path.")
    file = whole.filename, "r+" if array.flags.writeable else "r", whole.offset, whole.nbytes
    start = array.ctypes.data - whole.ctypes.data
    return _mapped_again, (type(array), file, array.shape, array.dtype, start, array.strides)


def _read_only(array: Any) -> Any:
    array.setflags(write=False)
    return array


@functools.cache
def pickler(most_writable_bytes: int | None) -> type[codec.Pickler]:
    """A pickler of tasks, whose arrays above this size arrive read-only. With None, all stay writable.

    The tasks of one of joblib's batches share their arguments, so one's write would reach the next.
    """

    class Pickler(messages.TaskPickler):
        def reducer_override(self, value: Any) -> Any:
            if type(value) not in (np.ndarray, np.memmap) or value is self._tensor_memory or not value.size:
                return super().reducer_override(value)
            if (whole := _memmap_under(value)) is not None and (whole.filename or value.flags.writeable):
                return _reduce_mapped(value, whole)
            recipe = super().reducer_override(value)
            if recipe is NotImplemented or most_writable_bytes is None or value.nbytes <= most_writable_bytes:
                return recipe
            return _read_only, (Call(recipe[0], *recipe[1]),), *recipe[2:]

    return messages.by_value(Pickler)
