"""Queue: multiprocessing.Queue's interface. It is the only container that unpickles."""

from __future__ import annotations

import functools
import os
import queue
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Any, Generic

from shmstage._base.arguments import integer
from shmstage._base.errors import CancelledError, DeadlineExceededError
from shmstage._broker import kinds
from shmstage._containers.aio import Aio, async_method
from shmstage._containers.base import Container
from shmstage._containers.codec import MessagePickler, pack, unpack_taken
from shmstage._containers.item_type import Item
from shmstage._containers.lease import ComingLease, Lease, ObjectLease
from shmstage._containers.options import Options, Request, checked

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Full(DeadlineExceededError, queue.Full):
    pass


class Empty(DeadlineExceededError, queue.Empty):
    pass


class Closed(CancelledError, ValueError):
    pass


class Queue(Container, Generic[Item], kind=kinds.QUEUE):
    """A queue of any picklable objects, whose arrays and tensors travel beside the pickle.

    Reading from it trusts everyone who can write to it.

    Args:
        maxsize: How many objects it holds before `put` blocks. 0 or less is no limit, or the limit
            of an existing queue.
        **options: Such as `shared_name` and `memory_limit`. `Container` explains them.
    """

    _closed_in, _kind = 0, kinds.QUEUE

    def __init__(self, maxsize: int = 0, **options: Unpack[Options]) -> None:
        capacity = max(integer("maxsize", maxsize, least=-(2**63)), 0) or None
        self._adopt(Request(self._kind, capacity=capacity, **checked(self, options)).open())

    def put(self, obj: Item, block: bool = True, timeout: float | None = None) -> None:
        """Pickle an object and put it in, waiting for room.

        Raises:
            queue.Full: There was no room in time.
            InvalidArgumentError: It holds a tensor that is inside an autograd graph.
        """
        self._give(pack(obj, MessagePickler, self._handle), block, timeout)

    def _give(self, arrays: list[Any], block: bool = True, timeout: float | None = None) -> None:
        if self._closed_in:
            self._require_open()
        try:
            self._core.put(arrays, timeout if block and timeout is None else patience(block, timeout))
        except DeadlineExceededError as error:
            raise Full(*error.args) from None
        except CancelledError as error:
            raise Closed(*error.args) from None

    def get(self, block: bool = True, timeout: float | None = None) -> Item:
        """Remove the oldest object, waiting for one.

        If unpickling it raises, the object is not gone: that error has a `retry()`, which tries again.

        Raises:
            queue.Empty: None came in time.
        """
        found: Item = unpack_taken(self._take(block, timeout))
        return found

    def _take(self, block: bool = True, timeout: float | None = None) -> Any:
        if self._closed_in:
            self._require_open()
        try:
            return self._core.get(None, timeout if block and timeout is None else patience(block, timeout))
        except DeadlineExceededError as error:
            raise Empty(*error.args) from None

    def lease(self, copy: bool | None = None, *, timeout: float | None = None) -> Lease[Item]:
        """Like `get`, but the object comes back unless the lease is acknowledged."""
        return self._lease_as(ObjectLease, copy, timeout=timeout)

    def _lease_as(self, kind: type[Lease], copy: bool | None, *, timeout: float | None) -> Lease:
        if self._closed_in:
            self._require_open()
        try:
            return self._core.lease(copy, timeout if timeout is None else patience(True, timeout), kind, self._handle)
        except DeadlineExceededError as error:
            raise Empty(*error.args) from None

    def leases(self, copy: bool | None = None) -> Iterator[Lease[Item]]:
        """Iterate over leases until it is closed and drained, and every lease is settled."""
        return self._until_closed(functools.partial(self.lease, copy))

    def put_nowait(self, obj: Item) -> None:
        """Put an object in, or raise queue.Full at once."""
        self.put(obj, False)

    def get_nowait(self) -> Item:
        """Remove the oldest object, or raise queue.Empty at once."""
        return self.get(False)

    def qsize(self) -> int:
        """Return the exact number of objects in the queue."""
        return self.size()

    def empty(self) -> bool:
        """Whether the queue holds no object."""
        return not self.size()

    def full(self) -> bool:
        """Whether the queue holds `maxsize` objects."""
        return 0 < self._handle.description.capacity <= self.size()

    def close(self, cancel_pending_enqueues: bool = False, *, timeout: float | None = None) -> None:
        """Close the queue: a named one for every process, and a private one, like multiprocessing's, for this process
        only.
        """
        if self._handle.description.shared_name:
            super().close(cancel_pending_enqueues, timeout=timeout)
        else:
            self._closed_in = os.getpid()

    def is_closed(self) -> bool:
        return self._closed_in == os.getpid() or super().is_closed()

    def join_thread(self) -> None:
        """Do nothing. There is no feeder thread to wait for: an object is in the queue once `put` returns."""

    def cancel_join_thread(self) -> None:
        """Do nothing. There is no feeder thread, so exiting never waits for one."""

    def _require_open(self) -> None:
        if self._closed_in == os.getpid():
            raise Closed(f"{self!r} is closed in this process")

    def _is_readable(self, patience: Any) -> bool:
        return self._closed_in == os.getpid() or super()._is_readable(patience)

    def __iter__(self) -> Iterator[Item]:
        return map(unpack_taken, self._until_closed(self._take))

    @property
    def aio(self) -> AioObjects[Item]:
        """This object's blocking methods, as coroutines."""
        return AioObjects(self)


def patience(block: bool, timeout: Any) -> Any:
    return 0.0 if not block or (isinstance(timeout, int | float) and timeout < 0) else timeout


class AioObjects(Aio, Generic[Item]):
    _give = async_method(Queue._give)
    _take = async_method(Queue._take)
    _lease_as = async_method(Queue._lease_as)
    close = async_method(Queue.close)

    async def put(self, obj: Item, block: bool = True, timeout: float | None = None) -> None:
        await self._give(pack(obj, MessagePickler, self._container._handle), timeout=patience(block, timeout))

    async def get(self, block: bool = True, timeout: float | None = None) -> Item:
        found: Item = unpack_taken(await self._take(timeout=patience(block, timeout)))
        return found

    def lease(self, copy: bool | None = None, *, timeout: float | None = None) -> ComingLease:
        return ComingLease(self._lease_as(ObjectLease, copy, timeout=patience(True, timeout)))

    def leases(self, copy: bool | None = None) -> AsyncIterator[Lease[Item]]:
        return self._until_closed(functools.partial(self.lease, copy))

    def __aiter__(self) -> AsyncIterator[Item]:
        return self._until_closed(self.get)
