"""The queues that ops return. Their inserts are ops too, so they count as a run's writers, as `stage` does."""

from __future__ import annotations

from typing import Any, TypeVar

from shmstage._base.errors import CancelledError
from shmstage._broker import kinds
from shmstage._containers.base import wrap
from shmstage._containers.fifo import AioQueue, FIFOQueue, PaddingFIFOQueue, queue_capacity
from shmstage._containers.options import Request
from shmstage._containers.reservation import Reservation

Q = TypeVar("Q", bound="Fifo")


_kept: dict[str, FIFOQueue] = {}  # by id. A program may drop its queue, and be killed only later.


def _is_done_with(queue: FIFOQueue) -> bool:
    try:
        return not queue.size()
    except CancelledError:
        return True


def _keep(queue: FIFOQueue) -> None:
    for identity in [identity for identity, each in _kept.copy().items() if _is_done_with(each)]:
        _kept.pop(identity, None)
    if not (description := queue._handle.description).temporary:
        _kept.setdefault(description.id, queue)


class Fifo(FIFOQueue):
    def _note_insert(self) -> None:
        if not self._handle.is_writer:
            self._handle.begin_writing()
            _keep(self)

    def enqueue(self, values: Any, *, timeout: float | None = None) -> None:
        self._note_insert()
        self._core.put(values, timeout)

    def enqueue_many(self, values: Any, *, timeout: float | None = None) -> None:
        self._note_insert()
        self._core.put_many(values, timeout)

    def _reserve(self, *arguments: Any, **keywords: Any) -> Reservation:
        self._note_insert()
        return super()._reserve(*arguments, **keywords)

    @property
    def aio(self) -> AioQueue:
        return _Aio(self)


class Padding(Fifo, PaddingFIFOQueue):
    pass


class _Aio(AioQueue):
    _container: Fifo

    async def enqueue(self, values: Any, *, timeout: float | None = None) -> None:
        self._container._note_insert()
        await super().enqueue(values, timeout=timeout)

    async def enqueue_many(self, values: Any, *, timeout: float | None = None) -> None:
        self._container._note_insert()
        await super().enqueue_many(values, timeout=timeout)


def opened(kind: type[Q], capacity: int | None, dtypes: Any, shapes: Any, where: dict[str, Any]) -> Q:
    stored = kinds.PADDING_FIFO_QUEUE if kind is Padding else kinds.FIFO_QUEUE
    queue: Q = wrap(Request(stored, dtypes, shapes, queue_capacity(capacity), is_for_an_op=True, **where).open(), kind)
    return queue
