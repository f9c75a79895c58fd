"""A container's methods, on a node that cannot map it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from shmstage._base.arguments import integer
from shmstage._base.errors import Error, InvalidArgumentError
from shmstage._broker.description import Description
from shmstage._containers import aio
from shmstage._containers.base import CLASSES, failure_text, until_closed
from shmstage._containers.codec import Pickler, pack, unpack_taken
from shmstage._containers.fifo import batch_reader
from shmstage._containers.internals import area_like
from shmstage._containers.lease import ComingLease, Lease
from shmstage._containers.objects import patience
from shmstage._containers.shared_array import SharedArray
from shmstage._ray.lease import RemoteLease
from shmstage._ray.link import Link

_producers = itertools.count()


class _Pickler(Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is SharedArray:
            raise InvalidArgumentError("a SharedArray cannot be shared with another node. Send np.asarray() of it.")
        return super().reducer_override(value)


class _LocalReservation:
    """A reservation in a private container on this node. Its element is sent on exit, so it waits for room then."""

    def __init__(self, description: Description, shapes: Any, insert: Callable[[Any], Any]) -> None:
        self._area, self._insert = area_like(description), insert
        self._reservation = self._area.reserve(shapes)

    def abort(self) -> None:
        self._reservation.abort()

    def __enter__(self) -> Any:
        return self._reservation.__enter__()

    def _published(self, failure: object) -> list[Any]:
        """The element, unless the reservation has been aborted."""
        self._reservation.__exit__(failure)
        return [self._area.get() for _ in range(self._area.size())]

    def __exit__(self, failure: object, *details: object) -> None:
        for element in self._published(failure):
            self._insert(element)

    async def __aenter__(self) -> Any:
        return self.__enter__()

    async def __aexit__(self, failure: object, *details: object) -> None:
        for element in self._published(failure):
            await self._insert(element)


class _Methods:
    """What the blocking and the asyncio methods share. `_call` sends a method by name."""

    def __init__(self, link: Link, description: Description) -> None:
        self._link, self._description = link, description
        self._read = description.kind.read

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def _until_closed(self, read: Any) -> Any:
        raise NotImplementedError

    def _leasing(self, finish: Callable[[Any], RemoteLease], *call: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not inspect.isfunction(getattr(CLASSES[self._description.kind], name)):
            raise AttributeError(name)
        if name in ("reserve", "batches", "lease", "leases", "lease_up_to") or (
            self._description.kind.holds_objects and name[:3] in ("put", "get")
        ):
            return getattr(self, f"_{name}")
        return functools.partial(self._call, name)

    def _reserve(self, *args: Any, **kwargs: Any) -> _LocalReservation:
        reserve = getattr(CLASSES[self._description.kind], "reserve")  # noqa: B009
        given = inspect.signature(reserve).bind(self, *args, **kwargs).arguments
        key = (given["key"],) if "key" in given else ()
        options = {name: given[name] for name in ("timeout", "replace") if name in given}
        insert = functools.partial(self._call, self._description.kind.insert, *key, **options)
        return _LocalReservation(self._description, given.get("shapes"), insert)

    def _batches(
        self, n: int, drop_remainder: bool = False, *, max_wait: float | None = None, return_shapes: bool = False
    ) -> Any:
        return self._until_closed(batch_reader(self, integer("n", n, least=1), drop_remainder, max_wait, return_shapes))

    def _lease(self, *args: Any, timeout: float | None = None, **kwargs: Any) -> Any:
        is_object = self._description.kind.holds_objects
        finish = functools.partial(RemoteLease, self._link, is_object=is_object)
        if is_object:
            copy = args[0] if args else kwargs.get("copy")
            return self._leasing(finish, "_lease_as", Lease, copy, timeout=patience(True, timeout))
        return self._leasing(finish, "lease", *args, timeout=timeout, **kwargs)

    def _lease_up_to(self, n: int, **options: Any) -> Any:
        finish = functools.partial(RemoteLease, self._link, is_object=False)
        return self._leasing(finish, "lease_up_to", n, **options)

    def _leases(self, copy: bool | None = None) -> Any:
        return self._until_closed(functools.partial(self._lease, copy=copy))

    # A Queue's objects cross as arrays, so the actor never needs their classes.
    def _put(self, obj: Any, block: bool = True, timeout: float | None = None) -> Any:
        return self._call("_give", pack(obj, _Pickler), timeout=patience(block, timeout))


class Remote(_Methods):
    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return self._link.call(method, *args, **kwargs)

    def _get(self, block: bool = True, timeout: float | None = None) -> Any:
        return unpack_taken(self._call("_take", timeout=patience(block, timeout)))

    _put_nowait = functools.partialmethod(_Methods._put, block=False)
    _get_nowait = functools.partialmethod(_get, block=False)

    def _until_closed(self, read: Any) -> Iterator[Any]:
        return until_closed(read)

    def _leasing(self, finish: Callable[[Any], RemoteLease], *call: Any, **kwargs: Any) -> RemoteLease:
        return finish(self._call(*call, **kwargs))

    def __iter__(self) -> Iterator[Any]:
        return self._until_closed(getattr(self, self._read))

    @contextlib.contextmanager
    def producing(self, *, timeout: float | None = None) -> Iterator[Remote]:
        self._call("producing", number := next(_producers), timeout)
        try:
            yield self
        except BaseException as error:
            with contextlib.suppress(Error):
                self._call("produced", number, failure_text(error))
            raise
        self._call("produced", number, None)

    def detach(self) -> None:
        self._link.detach()

    @property
    def aio(self) -> AioRemote:
        return AioRemote(self._link, self._description)


class AioRemote(_Methods):
    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return self._link.acall(method, *args, **kwargs)

    async def _get(self, block: bool = True, timeout: float | None = None) -> Any:
        return unpack_taken(await self._call("_take", timeout=patience(block, timeout)))

    def _until_closed(self, read: Any) -> AsyncIterator[Any]:
        return aio.until_closed(read)

    def _leasing(self, finish: Callable[[Any], RemoteLease], *call: Any, **kwargs: Any) -> ComingLease:
        async def lease() -> RemoteLease:
            return finish(await self._call(*call, **kwargs))

        return ComingLease(lease())

    def __aiter__(self) -> AsyncIterator[Any]:
        return self._until_closed(getattr(self, self._read))
