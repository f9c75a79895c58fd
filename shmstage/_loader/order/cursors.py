"""How much of one pass has been delivered. A cursor never changes: each batch gives a new one.

The two kinds have one interface.
"""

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


NEXT_BATCH = Task(0)  # the one task of an iterable dataset


class IndexCursor(NamedTuple):
    """The cursor of a map-style dataset."""

    delivered: int = 0  # every batch before this one
    also_delivered: tuple[int, ...] = ()  # out of order
    latest: Task | None = None
    finished: bool = False  # it was saved with as many batches delivered as the sampler's length

    @property
    def to_discard(self) -> int:
        return 0

    @property
    def next_worker(self) -> int:
        return 0

    @property
    def states(self) -> tuple[()]:
        return ()

    @property
    def ends(self) -> tuple[()]:
        return ()

    def after(self, task: Task, worker: int, state: None) -> IndexCursor:
        delivered, others = self.delivered, [*self.also_delivered, task.number]
        while delivered in others:
            others.remove(delivered)
            delivered += 1
        return IndexCursor(delivered, tuple(others), task)

    def after_end(self, worker: int, state: None) -> IndexCursor:
        return self

    def of_next_pass(self, loaded_ahead: int | None, *, has_run: bool) -> IndexCursor:
        return IndexCursor()

    def told(self, epoch: int | None) -> IndexCursor:
        return self

    def unstarted(self) -> IndexCursor:
        return IndexCursor()


class StreamState(NamedTuple):
    """Where one process is in an iterable dataset. To get there, restore what is saved or else start afresh, and then
    load and drop `skip` batches."""

    saved: bytes | None = None  # pickled: the states of the dataset and of its iterator
    random: bytes | None = None  # pickled: a worker's global generators
    skip: int = 0
    fingerprint: int | None = None  # of the first samples after a fresh start
    in_last_epoch: bool = False  # it is of an earlier pass, one batch before the point where that was left
    later_passes: tuple[Any, ...] = ()  # that were left before any state was taken: the told_epoch and batches of each
    told_epoch: int | None = None  # what the dataset was told after all those

    def advanced(self) -> StreamState:
        return self._replace(skip=self.skip + 1)

    def left_after(self, batches: int) -> StreamState:
        """The state for the next pass, if this one is left after so many more batches.

        Only loading those again shows how the dataset then goes on: one may start over, and another not.
        """
        if self.in_last_epoch:
            return self._replace(later_passes=(*self.later_passes, (self.told_epoch, batches)), told_epoch=None)
        return self._replace(skip=self.skip + batches - 1, in_last_epoch=True)


class StreamCursor(NamedTuple):
    """The cursor of an iterable dataset."""

    delivered: int = 0
    states: tuple[StreamState | None, ...] = ()  # by worker
    next_worker: int = 0  # whose turn it is
    to_discard: int = 0  # batches that another rank had consumed when it saved this cursor
    ends: dict[int, StreamState | None] = {}  # noqa: RUF012  # where the workers that have run out would begin anew
    before: tuple[StreamState | None, ...] = ()  # `states` before the latest batch, unless it comes from a state

    @property
    def finished(self) -> bool:
        return False

    def after(self, task: Task, worker: int, state: StreamState | None) -> StreamCursor:
        """The cursor after one more batch from this worker.

        `state` is None if that worker is just one batch further on.
        """
        states = list(self.states)
        states[worker] = state or (states[worker] or StreamState()).advanced()
        return StreamCursor(
            self.delivered + 1, tuple(states), (worker + 1) % len(states), self.to_discard, self.ends, self.states
        )

    def after_end(self, worker: int, state: StreamState | None) -> StreamCursor:
        return self._replace(ends={worker: state} | self.ends)

    def of_next_pass(self, loaded_ahead: int | None, *, has_run: bool) -> StreamCursor:
        """Where the next pass begins.

        Args:
            loaded_ahead: How many batches each process loads beyond those delivered. None if it ends with the pass.
            has_run: The pass has had an iterator.
        """
        if loaded_ahead is None:
            return StreamCursor()
        if len(self.ends) == len(self.states):
            states = tuple(map(self.ends.get, range(len(self.states))))
        elif has_run and any(state and (state.saved or state.in_last_epoch) for state in self.states):
            states = self._when_left(loaded_ahead)
        else:
            return StreamCursor()
        return StreamCursor(states=states)

    def _when_left(self, loaded_ahead: int) -> tuple[StreamState | None, ...]:
        if loaded_ahead:
            left = [(state or StreamState()).left_after(loaded_ahead) for state in self.states]
            return tuple(self.ends.get(worker, state) for worker, state in enumerate(left))
        if self.delivered:
            return tuple((state or StreamState()).left_after(1) for state in self.before)
        return tuple(state and state.left_after(0) for state in self.states)

    def told(self, epoch: int | None) -> StreamCursor:
        """This cursor of a pass that is yet to begin, once the dataset has been told an epoch."""
        states = [each._replace(told_epoch=epoch) if each and each.in_last_epoch else each for each in self.states]
        return self if epoch is None else self._replace(states=tuple(states))

    def unstarted(self) -> StreamCursor:
        return StreamCursor(states=self.states)
