"""What a worker hands back for a task, as one element: a pickle and its arrays, as in a Queue, and then a trailer.

The trailer has the key of a note, and the Times in nanoseconds. The note has all else that the worker has to say. It
travels apart, so that `memory_limit` can never hold it up. Key 0 means that there is none.
"""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmstage._containers import pickling
from shmstage._containers.internals import Arrays
from shmstage._containers.reservation import Reservation
from shmstage._loader.failures import Failure
from shmstage._loader.stack import Stack
from shmstage._loader.stats import Times
from shmstage._loader.stream import Place

NOTE_KEY_BYTES = 8
TIMES_BYTES = 8 * len(Times._fields)  # which memory_limit allows on top
_TRAILER = np.empty(1 + len(Times._fields), np.int64)
Reserve = Callable[[Sequence[Any]], Reservation]


class Note(NamedTuple):
    failure: Failure | None = None
    exhausted: bool = False  # the worker's iterable dataset has ended
    place: Place | None = None  # in that dataset, unless it is just one batch further on
    warning: str | None = None
    left_out: tuple[tuple[Any, Failure, str], ...] = ()  # for each sample that has raised: its index, error and summary

    @property
    def replaces_batch(self) -> bool:
        return self.exhausted or self.failure is not None


NOTHING_TO_NOTE = Note()


def _strided(memory: NDArray[Any], dtype: str, shape: Any, strides: Any, requires_grad: bool) -> Any:
    return pickling.tensor_of(memory, dtype, False).as_strided(shape, strides).detach().requires_grad_(requires_grad)


class _Pickler(pickling.Pickler):
    most_arrays = pickling.Pickler.most_arrays - 1  # the trailer is one too

    def reducer_override(self, value: Any) -> Any:
        return self.set_aside(value) if type(value) is Stack else super().reducer_override(value)

    def set_aside(self, array: Any) -> Any:
        """One that is past an element's limits goes into the pickle, as a copy so that it arrives writable."""
        if (recipe := super().set_aside(array)) is not NotImplemented:
            return recipe
        copy = np.empty(array.shape, array.dtype)
        _fill(copy, array)
        return copy.__reduce_ex__(5)

    def reduce_tensor(self, tensor: Any) -> tuple[Any, ...]:
        """Keeps the order of the axes in memory, such as channels_last, on which a model's arithmetic depends."""
        bits, strides = pickling.tensor_bits(tensor), tensor.stride()
        if (bits.flags.c_contiguous and 1 not in bits.shape) or 0 in strides or not bits.size:
            return super().reduce_tensor(tensor)
        order = sorted(range(bits.ndim), key=lambda axis: -strides[axis])
        in_memory_order = bits.transpose(order)
        if not in_memory_order.flags.c_contiguous:  # a slice, whose gaps are left out
            strides = [math.prod(in_memory_order.shape[order.index(axis) + 1 :]) for axis in range(bits.ndim)]
        return _strided, (in_memory_order, pickling.dtype_name(tensor), bits.shape, strides, tensor.requires_grad)


def _fill(target: NDArray[Any], source: NDArray[Any] | Stack) -> None:
    if isinstance(source, Stack):
        source.write(target)
    else:
        target[...] = source


def _write(reserve: Reserve, sources: list[Any], note_key: int, times: Times, began: float) -> None:
    packed = time.monotonic()
    with reserve([*sources, _TRAILER]) as (*targets, trailer):
        reserved = time.monotonic()
        for target, source in zip(targets, sources, strict=True):
            _fill(target, source)
        collating = times.collating + (packed - began) + (time.monotonic() - reserved)
        trailer[:] = note_key, int(1e9 * times.loading), int(1e9 * collating), int(1e9 * (reserved - packed))


def write(reserve: Reserve, note_key: int, batch: Any, times: Times) -> None:
    began = time.monotonic()
    _write(reserve, pickling.pack(batch, _Pickler), note_key, times, began)


def write_without_batch(reserve: Reserve, note_key: int, times: Times) -> None:
    _write(reserve, [], note_key, times, time.monotonic())


def nbytes(sources: Sequence[Any]) -> int:
    """As memory_limit counts them."""
    return sum(math.prod(source.shape) * source.dtype.itemsize for source in sources) - TIMES_BYTES


def read_trailer(element: Arrays) -> tuple[int, Times]:
    note_key, loading, collating, waiting = element[-1].tolist()
    return note_key, Times(loading / 1e9, collating / 1e9, waiting / 1e9)


def read_batch(element: Arrays) -> Any:
    return pickling.unpack(element[:-1])
