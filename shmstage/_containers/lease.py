"""Leases: elements that come back unless their reader says that it is done with them."""

from __future__ import annotations

from collections.abc import Coroutine, Generator
from typing import TYPE_CHECKING, Any, Generic, NoReturn

from shmstage import _core
from shmstage._base.cached import cached_property
from shmstage._broker import messages
from shmstage._containers.codec import unpack
from shmstage._containers.item_type import Item


class Lease(_core.Lease, Generic[Item]):
    """An element, or a batch, that has left its container but can still come back.

    `with lease as element:` acknowledges it if the block ends well, and gives it back if the block raises. So does
    `ack()` or `abort()`. It also goes back if its handle detaches or its process dies, and with a warning if it is
    dropped. The element stays valid whatever becomes of the lease, and no later attempt sees a write to it.

    Attributes:
        element: What was leased.
        attempt: How often it has been leased, counting this time.

    Raises:
        InvalidArgumentError: It has been settled already, or is used in a forked child.
        CancelledError: Its handle has detached, and has given it back.
    """

    __module__ = "shmstage"
    __slots__ = ()

    if TYPE_CHECKING:

        @property
        def element(self) -> Item: ...
        def __enter__(self) -> Item: ...

    async def __aenter__(self) -> Item:
        return self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        self.__exit__(*exception)

    def __reduce__(self) -> NoReturn:
        raise TypeError(messages.UNPICKLABLE_LEASE)


class ObjectLease(Lease):
    """A Queue's lease.

    It unpickles on first use, so that a reader can see the `attempt` of an object that fails to unpickle.
    """

    @cached_property
    def element(self) -> Any:
        return unpack(super().element)

    def __enter__(self) -> Any:
        super().__enter__()
        return element_or_abort(self)


def element_or_abort(lease: Any) -> Any:
    """Returns a lease's element, and aborts the lease if that fails. No `__exit__` runs after a failed `__enter__`."""
    try:
        return lease.element
    except BaseException:
        lease.abort()
        raise


class ComingLease(Coroutine[Any, Any, Any]):
    """A coroutine that gives a lease. `async with` awaits it, and enters that lease."""

    def __init__(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self._coroutine = coroutine

    def send(self, value: Any, /) -> Any:
        return self._coroutine.send(value)

    def throw(self, *exception: Any) -> Any:
        return self._coroutine.throw(*exception)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._coroutine.__await__()

    async def __aenter__(self) -> Any:
        self._lease = await self._coroutine
        return await self._lease.__aenter__()

    async def __aexit__(self, *exception: object) -> None:
        await self._lease.__aexit__(*exception)
