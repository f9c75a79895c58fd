"""FIFOQueue and PaddingFIFOQueue: elements in, batches out."""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator, Callable, Iterator
from typing import TYPE_CHECKING, Any

from shmstage._base.arguments import flag, integer, refuse, seconds
from shmstage._base.errors import InvalidArgumentError
from shmstage._broker import kinds
from shmstage._containers.aio import Aio, async_lease, async_method, async_reserve
from shmstage._containers.base import Container
from shmstage._containers.lease import Lease
from shmstage._containers.options import Options, Request, checked
from shmstage._containers.reservation import Reservation
from shmstage._core import direct_get, direct_put

if TYPE_CHECKING:
    from typing_extensions import Unpack

LARGEST_BATCH = 2**40


def queue_capacity(capacity: int | None) -> int | None:
    if capacity is None:
        return None
    if not (elements := integer("capacity", capacity, least=-(2**63))):
        raise refuse("capacity", 0, "1 or more, or -1 for no limit")
    return max(elements, 0)


def batch_reader(
    queue: Any, n: int, drop_remainder: bool, max_wait: float | None, return_shapes: bool
) -> Callable[[], Any]:
    """The call that `batches` repeats, on a queue, its asyncio version or a remote handle."""
    if not flag("drop_remainder", drop_remainder):
        limit = None if max_wait is None else seconds("max_wait", max_wait)
        return functools.partial(queue.dequeue_up_to, n, max_wait=limit, return_shapes=return_shapes)
    if max_wait is not None:
        raise InvalidArgumentError("max_wait gives smaller batches, and drop_remainder forbids them. Leave one out.")
    return functools.partial(queue.dequeue_many, n, return_shapes=return_shapes)


class FIFOQueue(Container, kind=kinds.FIFO_QUEUE):
    """A queue whose elements can be stacked into batches.

    Args:
        capacity: How many elements it holds before inserts block. Negative is no limit.
        dtypes: One dtype, a sequence or a dict of them.
        shapes: Fully known, in the structure of `dtypes`. Without them there are no batch dequeues.
        **options: Such as `shared_name` and `memory_limit`. `Container` explains them.
    """

    def __init__(self, capacity: int | None, dtypes: Any, shapes: Any = None, **options: Unpack[Options]) -> None:
        self._adopt(
            Request(kinds.FIFO_QUEUE, dtypes, shapes, queue_capacity(capacity), **checked(self, options)).open()
        )

    @direct_put
    def enqueue(self, values: Any, *, timeout: float | None = None) -> None:
        """Copy an element in, waiting for room.

        Raises:
            InvalidArgumentError: It does not match the dtypes or shapes.
            ResourceExhaustedError: It is larger than `memory_limit`, or shared memory is full.
            CancelledError: The queue is closed.
        """
        self._core.put(values, timeout)

    def enqueue_many(self, values: Any, *, timeout: float | None = None) -> None:
        """Split along axis 0, and enqueue the rows one by one as room appears.

        If it fails midway a prefix stays queued, whose length is the error's `enqueued`.
        """
        self._core.put_many(values, timeout)

    def reserve(self, shapes: Any = None, *, timeout: float | None = None) -> Reservation:
        """Wait for room, to fill in place: `with queue.reserve() as x: decode_into(x)`."""
        return self._reserve(0, shapes, timeout)

    @direct_get
    def dequeue(self, copy: bool | None = None, *, timeout: float | None = None) -> Any:
        """Remove the oldest element, unpadded, waiting for one.

        Raises:
            OutOfRangeError: The queue is closed and empty.
            PeerLostError: It is empty, and a producer has failed.
        """
        return self._core.get(copy, timeout)

    def dequeue_many(self, n: int, *, return_shapes: bool = False, timeout: float | None = None) -> Any:
        """Remove `n` elements as one batch, waiting until that many are queued.

        `return_shapes=True` gives (batch, shapes): per component, the unpadded shapes as int64 [n, rank].

        Raises:
            OutOfRangeError: The queue is closed with fewer than `n` left. They stay queued.
        """
        return self._core.get_batch(self._batch_size(n), timeout, False, None, flag("return_shapes", return_shapes))

    def dequeue_up_to(
        self, n: int, *, max_wait: float | None = None, return_shapes: bool = False, timeout: float | None = None
    ) -> Any:
        """Like `dequeue_many`, but once the queue is closed it returns what is left.

        With `max_wait`, once it has one element it waits at most so many seconds for the rest, or until its timeout,
        and then returns what it has.
        """
        shapes = flag("return_shapes", return_shapes)
        return self._core.get_batch(self._batch_size(n), timeout, True, self._max_wait(max_wait), shapes)

    def batches(
        self, n: int, drop_remainder: bool = False, *, max_wait: float | None = None, return_shapes: bool = False
    ) -> Iterator[Any]:
        """Iterate over batches of `n` until the queue is closed and drained. A remainder that is
        dropped stays queued."""
        return self._until_closed(batch_reader(self, self._batch_size(n, 1), drop_remainder, max_wait, return_shapes))

    def lease(self, copy: bool | None = None, *, timeout: float | None = None) -> Lease:
        """Like `dequeue`, but the element comes back unless the lease is acknowledged."""
        return self._core.lease(copy, timeout, Lease, self._handle)

    def leases(self, copy: bool | None = None) -> Iterator[Lease]:
        """Iterate over leases until it is closed and drained, and every lease is settled."""
        return self._until_closed(functools.partial(self.lease, copy))

    def lease_up_to(
        self, n: int, *, max_wait: float | None = None, return_shapes: bool = False, timeout: float | None = None
    ) -> Lease:
        """Like `dequeue_up_to`, but the batch's elements come back unless the lease is acknowledged."""
        size, shapes = self._batch_size(n, 1), flag("return_shapes", return_shapes)
        return self._core.lease_batch(size, timeout, True, self._max_wait(max_wait), shapes, Lease, self._handle)

    def _max_wait(self, max_wait: float | None) -> float | None:
        return None if max_wait is None else self._callbacks.labelled(seconds, "max_wait", max_wait)

    def _batch_size(self, n: int, least: int = 0) -> int:
        if None in self._callbacks.schema.shapes:
            raise InvalidArgumentError(
                f"{self._handle.description.label} has no shapes, so it has no batches. Declare them, or use dequeue."
            )
        return self._callbacks.labelled(integer, "n", n, least, LARGEST_BATCH)

    def __iter__(self) -> Iterator[Any]:
        return self._until_closed(self.dequeue)

    @property
    def aio(self) -> AioQueue:
        """This object's blocking methods, as coroutines."""
        return AioQueue(self)


class PaddingFIFOQueue(FIFOQueue, kind=kinds.PADDING_FIFO_QUEUE):
    """A FIFOQueue whose free dimensions are padded, at their end, to the largest in each batch.

    Args:
        capacity: How many elements it holds before inserts block. Negative is no limit.
        dtypes: One dtype, a sequence or a dict of them.
        shapes: In the structure of `dtypes`; -1 or None is a free dimension.
        padding_values: One scalar for all components, or one each. The default is zero, False or empty.
        **options: Such as `shared_name` and `memory_limit`. `Container` explains them.
    """

    def __init__(
        self,
        capacity: int | None,
        dtypes: Any,
        shapes: Any = None,
        *,
        padding_values: Any = None,
        **options: Unpack[Options],
    ) -> None:
        capacity = queue_capacity(capacity)
        self._adopt(
            Request(kinds.PADDING_FIFO_QUEUE, dtypes, shapes, capacity, padding_values, **checked(self, options)).open()
        )


class AioQueue(Aio):
    _container: FIFOQueue

    enqueue = async_method(FIFOQueue.enqueue)
    reserve = async_reserve(FIFOQueue.reserve)
    dequeue = async_method(FIFOQueue.dequeue)
    dequeue_many = async_method(FIFOQueue.dequeue_many)
    dequeue_up_to = async_method(FIFOQueue.dequeue_up_to)
    lease = async_lease(FIFOQueue.lease)
    lease_up_to = async_lease(FIFOQueue.lease_up_to)
    _enqueue_many = async_method(FIFOQueue.enqueue_many)

    async def enqueue_many(self, values: Any, *, timeout: float | None = None) -> None:
        # Converted once, not at every attempt.
        await self._enqueue_many(self._container._callbacks.convert(values, None, True), timeout=timeout)

    def batches(
        self, n: int, drop_remainder: bool = False, *, max_wait: float | None = None, return_shapes: bool = False
    ) -> AsyncIterator[Any]:
        size = self._container._batch_size(n, 1)
        return self._until_closed(batch_reader(self, size, drop_remainder, max_wait, return_shapes))

    def leases(self, copy: bool | None = None) -> AsyncIterator[Lease]:
        return self._until_closed(functools.partial(self.lease, copy))

    def __aiter__(self) -> AsyncIterator[Any]:
        return self._until_closed(self.dequeue)
