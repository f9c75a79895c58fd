"""What a worker hands back for a task, as one element: a pickle and its arrays, as in a Queue, and then a trailer.

The trailer has the key of a note, and the batch's Costs. The note has all else that the worker has to say. It
travels apart, so that `memory_limit` can never hold it up. Key 0 means that there is none, and all are exact as floats.
"""

import collections
import itertools
import math
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmstage._adapters.work import Work
from shmstage._containers import codec
from shmstage._containers.internals import Arrays
from shmstage._containers.reservation import Reservation
from shmstage._loader.batch.stack import Stack
from shmstage._loader.order.cursors import StreamState
from shmstage._loader.stats import Costs
from shmstage._workers.failures import Failure

CHEAP_SHARE = 1 / 8  # of a batch
WATCHED_BATCHES = 4
NOTE_KEY_BYTES = 8
COSTS_BYTES = 8 * len(Costs._fields)  # which memory_limit allows on top
_TRAILER = np.empty(1 + len(Costs._fields), np.float64)
Reserve = Callable[[Sequence[Any]], Reservation]


class Note(NamedTuple):
    failure: Failure | None = None
    exhausted: bool = False  # the worker's iterable dataset has ended
    stream_state: StreamState | None = None  # in that dataset, unless it is just one batch further on
    is_empty: bool = False  # every sample has been left out
    warning: str | None = None
    work: Work | None = None
    left_out: tuple[tuple[Any, Failure, str], ...] = ()  # for each sample that has raised: its index, error and summary

    @property
    def replaces_batch(self) -> bool:
        return self.exhausted or self.is_empty or self.failure is not None


NOTHING_TO_NOTE = Note()


class _Pickler(codec.Pickler):
    most_arrays = codec.Pickler.most_arrays - 1  # the trailer is one too

    def reducer_override(self, value: Any) -> Any:
        return self.set_aside(value) if isinstance(value, Stack) else super().reducer_override(value)

    def copy_of(self, array: Any) -> Any:
        _fill(copy := np.empty(array.shape, array.dtype), array)
        return copy


def _fill(target: NDArray[Any], source: NDArray[Any] | Stack) -> None:
    if isinstance(source, Stack):
        source.write(target)
    else:
        target[...] = source


def _write(reserve: Reserve, sources: list[Any], note_key: int, costs: Costs, began: float) -> None:
    packed = time.monotonic()
    with reserve([*sources, _TRAILER]) as (*targets, trailer):
        reserved = time.monotonic()
        for target, source in zip(targets, sources, strict=True):
            _fill(target, source)
        collating = costs.collating + (packed - began) + (time.monotonic() - reserved)
        trailer[:] = note_key, costs.loading, collating, reserved - packed, *costs[3:]


def write(reserve: Reserve, note_key: int, batch: Any, costs: Costs) -> None:
    began = time.monotonic()
    _write(reserve, codec.pack(batch, _Pickler), note_key, costs, began)


def write_without_batch(reserve: Reserve, note_key: int, costs: Costs) -> None:
    _write(reserve, [], note_key, costs, time.monotonic())


def nbytes(sources: Sequence[Any]) -> int:
    """The bytes of these arrays, as memory_limit counts them."""
    return sum(math.prod(source.shape) * source.dtype.itemsize for source in sources) - COSTS_BYTES


def read_trailer(element: Arrays) -> tuple[int, Costs]:
    note_key, *costs = element[-1].tolist()
    return int(note_key), Costs(*costs)


class BatchReader:
    """Unpickles batches. A view keeps its whole element, so it copies the fields that the program may keep alone.

    Those are the smallest, which cost little, and any that the program has been seen to keep.
    """

    def __init__(self) -> None:
        self._recent: collections.deque[dict[int, weakref.ref[Any]]] = collections.deque(maxlen=WATCHED_BATCHES)
        self._kept: set[int] = set()

    def read(self, element: Arrays) -> Any:
        arrays = list(element[:-1])
        views = [index for index in range(1, len(arrays)) if arrays[index].base is not None]
        if len(views) > 1:
            self._copy_some(arrays, sorted(views, key=lambda index: arrays[index].nbytes))
        return codec.unpack(arrays)

    def _copy_some(self, arrays: list[NDArray[Any]], views: list[int]) -> None:
        for earlier in list(self._recent)[:-1]:  # the loop still has the last
            if len(alive := {index for index, view in earlier.items() if view() is not None}) < len(earlier):
                self._kept |= alive
        sizes, left = [arrays[index].nbytes for index in views], {}
        total = sum(sizes)
        for index, size, with_smaller in zip(views, sizes, itertools.accumulate(sizes), strict=True):
            if with_smaller <= CHEAP_SHARE * total or (index in self._kept and size < (1 - CHEAP_SHARE) * total):
                arrays[index] = arrays[index].copy()
            else:
                left[index] = weakref.ref(arrays[index])
        self._recent.append(left)
