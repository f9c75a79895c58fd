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

from shmstage._containers import codec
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


class _Pickler(codec.Pickler):
    most_arrays = codec.Pickler.most_arrays - 1  # the trailer is one too

    def reducer_override(self, value: Any) -> Any:
        return self.set_aside(value) if type(value) is Stack else super().reducer_override(value)

    def copy_of(self, array: Any) -> Any:
        _fill(copy := np.empty(array.shape, array.dtype), array)
        return copy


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
    _write(reserve, codec.pack(batch, _Pickler), note_key, times, began)


def write_without_batch(reserve: Reserve, note_key: int, times: Times) -> None:
    _write(reserve, [], note_key, times, time.monotonic())


def nbytes(sources: Sequence[Any]) -> int:
    """As memory_limit counts them."""
    return sum(math.prod(source.shape) * source.dtype.itemsize for source in sources) - TIMES_BYTES


def read_trailer(element: Arrays) -> tuple[int, Times]:
    note_key, loading, collating, waiting = element[-1].tolist()
    return note_key, Times(loading / 1e9, collating / 1e9, waiting / 1e9)


def read_batch(element: Arrays) -> Any:
    return codec.unpack(element[:-1])
