"""What a worker hands back for a task, as one record of bytes: a header, and then every array on a cache line.

All else that it has to say is a note, which travels apart so that `memory_limit` can never hold it up.
A record begins with its note's key, or 0.
"""

import math
import pickle
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmstage._containers import pickling
from shmstage._containers.reservation import Reservation
from shmstage._loader.failures import Failure
from shmstage._loader.stack import Stack
from shmstage._loader.stream import Place

LINE = 64
WORD = 8
VIEW_BYTES = 16 << 10  # a smaller field is copied, lest a kept label pin its images


class Note(NamedTuple):
    failure: Failure | None = None
    exhausted: bool = False  # the worker's iterable dataset has ended
    place: Place | None = None  # in that dataset, unless it is just one batch further on
    warning: str | None = None

    @property
    def replaces_batch(self) -> bool:
        return self.exhausted or self.failure is not None


NOTHING_TO_NOTE = Note()


def _strided(memory: NDArray[Any], dtype: str, shape: Any, strides: Any, requires_grad: bool) -> Any:
    return pickling.tensor_of(memory, dtype, False).as_strided(shape, strides).detach().requires_grad_(requires_grad)


class _Pickler(pickling.Pickler):
    most_arrays = most_axes = sys.maxsize

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and value.flags.fnc and value.ndim > 1:
            return np.transpose, (value.T,)
        return self.set_aside(value) if type(value) is Stack else super().reducer_override(value)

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


def _aligned(size: int) -> int:
    return -(-size // LINE) * LINE


def write(reserve: Callable[[tuple[int]], Reservation], note_key: int, batch: Any) -> None:
    body, *sources = pickling.pack(batch, _Pickler)
    layout, size = [], 0
    for source in sources:
        layout.append((source.shape, source.dtype.str, size))
        size += _aligned(math.prod(source.shape) * source.dtype.itemsize)
    header = pickle.dumps((body.tobytes(), layout))
    head = note_key.to_bytes(WORD, "little") + len(header).to_bytes(WORD, "little") + header
    start = _aligned(len(head))
    with reserve((start + size,)) as record:
        record.data[: len(head)] = head
        for source, (shape, dtype, offset) in zip(sources, layout, strict=True):
            target: NDArray[Any] = np.ndarray(shape, dtype, record, start + offset)
            if type(source) is Stack:
                source.write(target)
            else:
                np.copyto(target, source)


def write_without_batch(reserve: Callable[[tuple[int]], Reservation], note_key: int) -> None:
    with reserve((WORD,)) as record:
        record.data[:] = note_key.to_bytes(WORD, "little")


def read_note_key(record: NDArray[np.uint8]) -> int:
    return int.from_bytes(record.data[:WORD], "little")


def read_batch(record: NDArray[np.uint8]) -> Any:
    memory = record.data
    end = 2 * WORD + int.from_bytes(memory[WORD : 2 * WORD], "little")
    body, layout = pickle.loads(memory[2 * WORD : end])
    start, arrays = _aligned(end), [np.frombuffer(body, np.uint8)]
    for shape, dtype, offset in layout:
        array: NDArray[Any] = np.ndarray(shape, dtype, record, start + offset)
        arrays.append(array.copy() if array.nbytes < VIEW_BYTES <= record.size else array)
    return pickling.unpack(arrays)
