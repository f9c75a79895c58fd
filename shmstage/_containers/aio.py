"""The asyncio versions. Each is its blocking method, retried on the event loop."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from shmstage._base.errors import OutOfRangeError
from shmstage._containers.base import Container
from shmstage._containers.lease import ComingLease, Lease
from shmstage._containers.reservation import Reservation

P = ParamSpec("P")
R = TypeVar("R")


async def call(container: Container, method: Callable[..., R], *args: Any, timeout: Any = None, **kwargs: Any) -> R:
    """Awaits a blocking method.

    It passes a Waiter as the `timeout`, with which the core raises WouldBlock and never sleeps.
    """
    from shmstage._containers.listener import retry  # asyncio is slow to import

    return await retry(container._core, lambda waiter: method(*args, timeout=waiter, **kwargs), timeout)


def async_method(method: Callable[Concatenate[Any, P], R]) -> Callable[Concatenate[Aio, P], Coroutine[Any, Any, R]]:
    @functools.wraps(method)
    async def awaitable(self: Aio, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return await call(self._container, method, self._container, *args, **kwargs)

    return awaitable


def async_lease(method: Callable[Concatenate[Any, P], Lease]) -> Callable[Concatenate[Aio, P], ComingLease]:
    awaitable = async_method(method)

    @functools.wraps(method)
    def lease(self: Aio, /, *args: P.args, **kwargs: P.kwargs) -> ComingLease:
        return ComingLease(awaitable(self, *args, **kwargs))

    return lease


async def until_closed(read: Callable[[], Awaitable[R]], begin: Callable[[], None] = lambda: None) -> AsyncIterator[R]:
    begin()
    with contextlib.suppress(OutOfRangeError):
        while True:
            yield await read()


class AioReservation:
    """A reservation that is yet to be made. Use it with `async with`, or await it for the plain Reservation."""

    def __init__(self, container: Container, reserve: Callable[..., Reservation], timeout: float | None) -> None:
        self._call = functools.partial(call, container, timeout=timeout)
        self._reserve = reserve
        self._timeout = timeout
        self._reservation: Reservation | None = None

    async def _acquire(self) -> Reservation:
        if self._reservation is None:
            reservation: Any = await self._call(self._reserve)
            reservation._timeout = self._timeout
            self._reservation = reservation
        assert self._reservation is not None
        return self._reservation

    def __await__(self) -> Generator[Any, None, Reservation]:
        return self._acquire().__await__()

    async def __aenter__(self) -> Any:
        return (await self._acquire()).__enter__()

    async def __aexit__(self, failure: object, *details: object) -> None:
        try:
            if failure is None:
                await self._call((await self._acquire())._publish)
        finally:
            self.abort()

    def abort(self) -> None:
        """Discard the element, and give the room back."""
        if self._reservation is not None:
            self._reservation.abort()


def async_reserve(
    method: Callable[Concatenate[Any, P], Reservation],
) -> Callable[Concatenate[Aio, P], AioReservation]:
    @functools.wraps(method)
    def reserve(self: Aio, /, *args: Any, timeout: float | None = None, **kwargs: Any) -> AioReservation:
        return AioReservation(self._container, functools.partial(method, self._container, *args, **kwargs), timeout)

    return cast("Callable[Concatenate[Aio, P], AioReservation]", reserve)


class Aio:
    """A container's blocking calls as coroutines. Cancelling one loses no element."""

    def __init__(self, container: Container) -> None:
        self._container = container

    clear = async_method(Container.clear)
    close = async_method(Container.close)

    def _until_closed(self, read: Callable[[], Awaitable[R]]) -> AsyncIterator[R]:
        return until_closed(read, self._container._warn_if_late)
