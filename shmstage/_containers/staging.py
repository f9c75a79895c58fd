"""StagingArea: a bounded buffer that can be peeked into."""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Any

from shmstage._base.arguments import integer
from shmstage._broker import kinds
from shmstage._containers.aio import Aio, async_lease, async_method, async_reserve
from shmstage._containers.base import Container
from shmstage._containers.lease import Lease
from shmstage._containers.options import Options, Request, checked
from shmstage._containers.reservation import Reservation
from shmstage._core import direct_get, direct_put

if TYPE_CHECKING:
    from typing_extensions import Unpack


class StagingArea(Container, kind=kinds.STAGING_AREA):
    """A buffer of arrays that hands out its oldest element first.

    Args:
        dtypes: One dtype, a sequence or a dict of them. None accepts any array or tuple of arrays.
        shapes: In the structure of `dtypes`; -1 or None is a free dimension.
        capacity: How many elements it holds before `put` blocks. 0 is no limit.
        **options: Such as `shared_name` and `memory_limit`. `Container` explains them.
    """

    def __init__(
        self,
        dtypes: Any = None,
        shapes: Any = None,
        *,
        capacity: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        self._adopt(Request(kinds.STAGING_AREA, dtypes, shapes, capacity, **checked(self, options)).open())

    @direct_put
    def put(self, values: Any, *, timeout: float | None = None) -> None:
        """Copy an element in, waiting for room.

        Raises:
            InvalidArgumentError: It does not match the dtypes or shapes.
            ResourceExhaustedError: It is larger than `memory_limit`, or shared memory is full.
            CancelledError: The area is closed.
        """
        self._core.put(values, timeout)

    @direct_get
    def get(self, copy: bool | None = None, *, timeout: float | None = None) -> Any:
        """Remove the oldest element, waiting for one.

        The arrays are this reader's own. `copy=False` reads them in place, True copies them, and None picks.

        Raises:
            OutOfRangeError: The area is closed and empty.
            PeerLostError: It is empty, and a producer has failed.
        """
        return self._core.get(copy, timeout)

    def lease(self, copy: bool | None = None, *, timeout: float | None = None) -> Lease:
        """Like `get`, but the element comes back unless the lease is acknowledged."""
        return self._core.lease(copy, timeout, Lease, self._handle)

    def leases(self, copy: bool | None = None) -> Iterator[Lease]:
        """Iterate over leases until it is closed and drained, and every lease is settled."""
        return self._until_closed(functools.partial(self.lease, copy))

    def peek(self, index: int, copy: bool | None = True, *, timeout: float | None = None) -> Any:
        """Copy the element `index` places from the oldest, waiting until there is one.

        `copy=False` reads it in place. A write to those arrays does not change the element.
        """
        position = self._callbacks.labelled(integer, "index", index)
        return self._core.peek(position, copy, timeout)

    def reserve(self, shapes: Any = None, *, timeout: float | None = None) -> Reservation:
        """Wait for room, to fill in place: `with area.reserve() as x: decode_into(x)`."""
        return self._reserve(0, shapes, timeout)

    def __iter__(self) -> Iterator[Any]:
        return self._until_closed(self.get)

    @property
    def aio(self) -> AioStagingArea:
        """This object's blocking methods, as coroutines."""
        return AioStagingArea(self)


class AioStagingArea(Aio):
    put = async_method(StagingArea.put)
    get = async_method(StagingArea.get)
    lease = async_lease(StagingArea.lease)
    peek = async_method(StagingArea.peek)
    reserve = async_reserve(StagingArea.reserve)

    def leases(self, copy: bool | None = None) -> AsyncIterator[Lease]:
        return self._until_closed(functools.partial(self.lease, copy))

    def __aiter__(self) -> AsyncIterator[Any]:
        return self._until_closed(self.get)
