"""Broadcast: one copy of each element, for any number of readers."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from shmstage._base.arguments import flag, integer
from shmstage._base.errors import InvalidArgumentError
from shmstage._broker import kinds
from shmstage._containers import aio
from shmstage._containers.base import CLASSES, Container, until_closed
from shmstage._containers.codec import MessagePickler, pack, unpack_taken
from shmstage._containers.options import Options, Request, checked
from shmstage._containers.reservation import Reservation

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

_READS_OF_OTHER_KINDS = ("get", "get_nowait", "dequeue", "peek", "lease", "leases")


class Broadcast(Container, kind=kinds.BROADCAST):
    """A stream that every subscriber reads, from the same memory.

    Args:
        dtypes: One dtype, a sequence or a dict of them. None accepts any array or tuple of arrays. `object` accepts
            any picklable object, as a Queue does, and reading then trusts everyone who can write.
        shapes: In the structure of `dtypes`; -1 or None is a free dimension.
        capacity: How far the slowest ordinary subscriber may fall behind before `put` blocks. 0 is no limit.
        subscribers: Inserts wait until there are this many subscriptions at once, and then never for that again.
        **options: Such as `shared_name` and `memory_limit`. `Container` explains them.
    """

    def __init__(
        self,
        dtypes: Any = None,
        shapes: Any = None,
        *,
        capacity: int | None = None,
        subscribers: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        kind, dtypes = (kinds.OBJECT_BROADCAST, None) if dtypes is object else (kinds.BROADCAST, dtypes)
        self._adopt(Request(kind, dtypes, shapes, capacity, subscribers=subscribers, **checked(self, options)).open())

    def put(self, values: Any, *, timeout: float | None = None) -> None:
        """Copy an element in, waiting for the slowest ordinary subscriber to leave room.

        Raises:
            InvalidArgumentError: It does not match the dtypes or shapes.
            ResourceExhaustedError: It is larger than `memory_limit`, or shared memory is full.
            CancelledError: The stream is closed.
        """
        self._core.put(self._packed(values), timeout)

    def _packed(self, values: Any) -> Any:
        return pack(values, MessagePickler, self._handle) if self._handle.description.kind.holds_objects else values

    def _give(self, arrays: Any, *, timeout: float | None) -> None:
        self._core.put(arrays, timeout)

    def reserve(self, shapes: Any = None, *, timeout: float | None = None) -> Reservation:
        """Wait for room, to fill in place: `with stream.reserve() as x: decode_into(x)`."""
        return self._reserve(0, shapes, timeout)

    def subscribe(
        self, latest: bool = False, *, depth: int | None = None, timeout: float | None = None
    ) -> Subscription:
        """Begin to read, from now: every element in order, or with `latest=True` always the newest.

        With `depth`, it gets the newest so many of those that it has not read, in order. Like `latest`, that delays
        nobody, and the limits do not count those elements.
        """
        most = 0 if depth is None else self._callbacks.labelled(integer, "depth", depth, 1)
        if self._callbacks.labelled(flag, "latest", latest) and most:
            raise InvalidArgumentError("latest=True gives one element, and depth several. Leave one out.")
        return Subscription(self, bool(latest), most, timeout)

    def _is_readable(self, patience: Any) -> NoReturn:
        raise InvalidArgumentError(f"{self!r} is read through subscriptions. Wait for what its subscribe() returns.")

    if not TYPE_CHECKING:  # a checker that saw __getattr__ would take any misspelt name

        def __getattr__(self, name):
            hint = " It is read through subscriptions: call get() on what its subscribe() returns."
            raise AttributeError(f"a Broadcast has no {name!r}.{hint * (name in _READS_OF_OTHER_KINDS)}")

    def __iter__(self) -> NoReturn:
        raise TypeError(f"{self!r} is read through subscriptions. Iterate over what its subscribe() returns.")

    @property
    def aio(self) -> AioBroadcast:
        """This object's blocking methods, as coroutines."""
        return AioBroadcast(self)


CLASSES[kinds.OBJECT_BROADCAST] = Broadcast


class AioBroadcast(aio.Aio):
    _container: Broadcast

    _give = aio.async_method(Broadcast._give)
    reserve = aio.async_reserve(Broadcast.reserve)

    async def put(self, values: Any, *, timeout: float | None = None) -> None:
        await self._give(self._container._packed(values), timeout=timeout)


class Subscription:
    """One reader's position in a Broadcast, which `Broadcast.subscribe` gives.

    It ends with its `with` block or `close`, when it is dropped, when its handle detaches, or when its process dies.
    It cannot be pickled, and a forked child must subscribe for itself. `Broadcast.subscribe` makes one.

    Raises:
        CancelledError: From a read, once it has ended.
        InvalidArgumentError: From a read in a forked child.
    """

    __module__ = "shmstage"

    def __init__(self, stream: Broadcast, latest: bool, depth: int, timeout: float | None) -> None:
        self._stream, self._core, self._latest = stream, stream._core, latest
        self._has_objects = stream._handle.description.kind.holds_objects
        self._position = self._core.subscribe(latest, depth, timeout)

    @property
    def missed(self) -> int:
        """How many elements its reads have skipped, because of `latest=True`, `depth` or a `clear`."""
        return self._position.missed

    def get(self, copy: bool | None = None, *, timeout: float | None = None) -> Any:
        """Return the next element, or with `latest=True` the newest that it has not seen, waiting for one.

        The arrays are this reader's own: no other subscriber sees what it writes to them.

        Raises:
            OutOfRangeError: The stream is closed, and has no more for this subscription.
            PeerLostError: It has no more, and a producer has failed.
        """
        found = self._core.get_next(self._position, copy, timeout)
        return unpack_taken(found) if self._has_objects else found

    def _take(self, copy: bool | None = None, *, timeout: float | None = None) -> Any:
        return self._core.get_next(self._position, copy, timeout)

    def close(self) -> None:
        """End this subscription alone. It never waits, and may be repeated."""
        self._position.end()

    def _is_readable(self, patience: Any) -> bool:
        return self._core.is_readable(self._position, patience)

    def _warn_if_late(self) -> None:
        if not self._latest:
            self._stream._warn_if_late()

    def __iter__(self) -> Iterator[Any]:
        self._warn_if_late()
        elements = until_closed(self._take)
        return map(unpack_taken, elements) if self._has_objects else elements

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a subscription cannot be pickled. Send its Broadcast, and subscribe where it is read.")

    def __repr__(self) -> str:
        return f"<shmstage.Subscription to {self._stream!r}{', latest' * self._latest}>"

    @property
    def aio(self) -> AioSubscription:
        """This object's blocking methods, as coroutines."""
        return AioSubscription(self)


class AioSubscription:
    def __init__(self, subscription: Subscription) -> None:
        self._subscription = subscription

    async def get(self, copy: bool | None = None, *, timeout: float | None = None) -> Any:
        found = await aio.call(self._subscription._stream, self._subscription._take, copy, timeout=timeout)
        return unpack_taken(found) if self._subscription._has_objects else found

    def __aiter__(self) -> AsyncIterator[Any]:
        return aio.until_closed(self.get, self._subscription._warn_if_late)
