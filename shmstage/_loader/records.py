"""What a worker hands back, as one record of bytes: a header, and then every array on a cache line."""

import copy
import enum
import math
import pickle
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmstage._containers import pickling
from shmstage._containers.reservation import Reservation
from shmstage._loader.stack import Stack

LINE = 64
VIEW_BYTES = 16 << 10  # a smaller field is copied, lest a kept label pin its images


class Outcome(enum.IntEnum):
    BATCH = 0
    FAILURE = 1
    EXHAUSTED = 2


class _Pickler(pickling.Pickler):
    most_arrays = most_axes = sys.maxsize

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Stack:
            return super().reducer_override(value)
        if not value.tensor_dtype:
            return self.set_aside(value)
        rows = copy.copy(value)
        rows.tensor_dtype = None
        return pickling.tensor_of, (rows, value.tensor_dtype, False)


def _aligned(size: int) -> int:
    return -(-size // LINE) * LINE


def write(reserve: Callable[[tuple[int]], Reservation], outcome: Outcome, value: Any) -> None:
    body, *sources = pickling.pack(value, _Pickler)
    layout, size = [], 0
    for source in sources:
        layout.append((source.shape, source.dtype.str, size))
        size += _aligned(math.prod(source.shape) * source.dtype.itemsize)
    header = pickle.dumps((int(outcome), body.tobytes(), layout))
    start = _aligned(8 + len(header))
    with reserve((start + size,)) as record:
        record.data[: 8 + len(header)] = len(header).to_bytes(8, "little") + header
        for source, (shape, dtype, offset) in zip(sources, layout, strict=True):
            target: NDArray[Any] = np.ndarray(shape, dtype, record, start + offset)
            if type(source) is Stack:
                source.write(target)
            else:
                np.copyto(target, source)


def read(record: NDArray[np.uint8]) -> tuple[int, Any]:
    memory = record.data
    end = 8 + int.from_bytes(memory[:8], "little")
    outcome, body, layout = pickle.loads(memory[8:end])
    start, arrays = _aligned(end), [np.frombuffer(body, np.uint8)]
    for shape, dtype, offset in layout:
        array: NDArray[Any] = np.ndarray(shape, dtype, record, start + offset)
        arrays.append(array.copy() if array.nbytes < VIEW_BYTES <= record.size else array)
    return outcome, pickling.unpack(arrays)
