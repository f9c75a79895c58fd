"""How much of one pass has been delivered. A cursor never changes: each batch gives a new one."""

from __future__ import annotations

import zlib
from typing import Any, NamedTuple


def checksum(indices: Any) -> int:
    """A checksum of a batch's indices. Only numbers and strings count, as other objects differ between processes."""
    if hasattr(indices, "tolist"):
        indices = indices.tolist()
    if isinstance(indices, list | tuple):
        return zlib.crc32(repr([index if type(index) is int else checksum(index) for index in indices]).encode())
    return zlib.crc32(ascii(indices).encode()) if isinstance(indices, int | str) else 0


class Task(NamedTuple):
    """One batch that is to be loaded."""

    number: int  # in its pass
    indices: Any = None
    checksum: int | None = 0  # of the indices. None if they are our own list, so that it can wait for a state.
    seed: int | None = None  # for this batch alone
    left_out: tuple[int, ...] = ()  # the positions of the samples that have killed or hung their workers
    one_by_one: bool = False  # a worker has died in this batch, so each sample is loaded by itself


class IndexCursor(NamedTuple):
    """The cursor of a map-style dataset."""

    delivered: int = 0  # every batch before this one
    also_delivered: tuple[int, ...] = ()  # out of order
    latest: Task | None = None
    finished: bool = False  # it was saved with as many batches delivered as the sampler's length

    def after(self, task: Task) -> IndexCursor:
        delivered, others = self.delivered, [*self.also_delivered, task.number]
        while delivered in others:
            others.remove(delivered)
            delivered += 1
        return IndexCursor(delivered, tuple(others), task)


class StreamState(NamedTuple):
    """Where one process is in an iterable dataset. To get there, restore what is saved or else start afresh, and then
    load and drop `skip` batches."""

    saved: bytes | None = None  # pickled: the states of the dataset and of its iterator
    random: bytes | None = None  # pickled: a worker's global generators
    skip: int = 0
    fingerprint: int | None = None  # of the first samples after a fresh start
    in_last_epoch: bool = False  # it is the end of the pass before, whose saved state may say how this one goes

    def advanced(self) -> StreamState:
        return self._replace(skip=self.skip + 1)


class StreamCursor(NamedTuple):
    """The cursor of an iterable dataset."""

    delivered: int = 0
    states: tuple[StreamState | None, ...] = ()  # by worker
    next_worker: int = 0  # whose turn it is
    to_discard: int = 0  # batches that another rank had consumed when it saved this cursor
    ends: dict[int, StreamState | None] = {}  # noqa: RUF012  # where the workers that have run out would begin anew

    def after(self, worker: int, state: StreamState | None) -> StreamCursor:
        """The cursor after one more batch from this worker.

        `state` is None if that worker is just one batch further on.
        """
        states = list(self.states)
        states[worker] = state or (states[worker] or StreamState()).advanced()
        return StreamCursor(self.delivered + 1, tuple(states), (worker + 1) % len(states), self.to_discard, self.ends)

    def after_end(self, worker: int, state: StreamState | None) -> StreamCursor:
        return self._replace(ends={worker: state} | self.ends)

    def of_next_pass(self) -> StreamCursor:
        """Where processes that outlast this pass begin the next. That is known only if all of them have run out."""
        has_ended = len(self.ends) == len(self.states)
        return StreamCursor(states=tuple(map(self.ends.get, range(len(self.states)))) if has_ended else ())
