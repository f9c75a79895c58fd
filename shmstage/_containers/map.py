"""MapStagingArea: elements by int64 key, whole or a few components at a time."""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Any

from shmstage._base.arguments import flag
from shmstage._broker import kinds
from shmstage._containers.aio import Aio, async_lease, async_method, async_reserve
from shmstage._containers.base import Container
from shmstage._containers.lease import Lease
from shmstage._containers.options import Options, Request, checked
from shmstage._containers.reservation import Reservation
from shmstage._schema.elements import parse_indices, selection

if TYPE_CHECKING:
    from typing_extensions import Unpack


class MapStagingArea(Container, kind=kinds.MAP):
    """A staging area whose elements are put and got by key.

    A key that a get awaits, or last timed out on, is admitted past both limits, so waiting for keys
    in order cannot deadlock.

    Args:
        dtypes: One dtype, a sequence or a dict of them.
        shapes: In the structure of `dtypes`; -1 or None is a free dimension.
        ordered: Promise that a get without a key takes the smallest.
        capacity: How many complete keys it holds before `put` blocks. 0 is no limit.
        **options: Such as `shared_name` and `memory_limit`. `Container` explains them.
    """

    def __init__(
        self,
        dtypes: Any,
        shapes: Any = None,
        *,
        ordered: bool = False,
        capacity: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        self._adopt(Request(kinds.MAP, dtypes, shapes, capacity, ordered=ordered, **checked(self, options)).open())

    def put(
        self, key: int, values: Any, indices: Any = None, *, replace: bool = False, timeout: float | None = None
    ) -> None:
        """Copy in an element, or just the components in `indices`, waiting for room.

        Readers see a key once all its components have come. With `replace`, a whole element takes the place of whatever
        the key has, in one step.

        Raises:
            DuplicateKeyError: The key already has one of these components, or is leased.
        """
        if replace is False or not flag("replace", replace):
            self._core.put_key(key, values, indices, timeout)
        else:
            self._core.replace_key(key, values, indices, timeout)

    def reserve(
        self, key: int, shapes: Any = None, *, replace: bool = False, timeout: float | None = None
    ) -> Reservation:
        """Wait for room for a whole element, to fill in place. With `replace`, the old one stays meanwhile."""
        return self._reserve(key, shapes, timeout, replace=flag("replace", replace))

    def get(
        self,
        key: int | None = None,
        indices: Any = None,
        copy: bool | None = None,
        *,
        timeout: float | None = None,
    ) -> tuple[int, Any]:
        """Remove a key, or just its components in `indices`, waiting until it is complete.

        Without a key it takes the smallest there is.

        Raises:
            InvalidArgumentError: One of these components has been taken already.
            OutOfRangeError: The map is closed, and the key is not in it.
        """
        if indices is None:
            return self._core.get_key(key, None, copy, timeout)
        positions, components = self._choose(indices)
        key_found, arrays = self._core.get_key(key, components, copy, timeout)
        return key_found, selection(self._callbacks.schema, positions, arrays)

    def lease(self, key: int | None = None, copy: bool | None = None, *, timeout: float | None = None) -> Lease:
        """Like `get`, but `(key, values)` comes back unless it is acknowledged. Until then the key stays taken."""
        return self._core.lease_key(key, copy, timeout, Lease, self._handle)

    def leases(self, copy: bool | None = None) -> Iterator[Lease]:
        """Iterate over leases of the smallest keys until it is closed and drained, and every lease is settled."""
        return self._until_closed(functools.partial(self.lease, None, copy))

    def keys(self, *, timeout: float | None = None) -> list[int]:
        """Return the keys that can be read now, in ascending order. Incomplete and leased ones are left out."""
        self.size()  # which takes back the leases of the dead
        return self._core.keys(timeout)

    def peek(self, key: int, indices: Any = None, copy: bool | None = True, *, timeout: float | None = None) -> Any:
        """Copy a key's values without removing them, waiting until it is complete.

        `copy=False` reads them in place. A write to those arrays does not change the element.
        """
        if indices is None:
            return self._core.peek_key(key, None, copy, timeout)
        positions, components = self._choose(indices)
        return selection(self._callbacks.schema, positions, self._core.peek_key(key, components, copy, timeout))

    def discard(self, key: int, *, or_next: bool = False, timeout: float | None = None) -> bool:
        """Drop a key with all its components, even if it is leased, and return whether it was there.

        If it was not, `or_next` drops the element that is put next under it, unless `clear` is called or this handle
        detaches first.
        """
        return self._core.discard(key, timeout, flag("or_next", or_next))

    def incomplete_size(self) -> int:
        """Return how many keys still lack components. It never waits."""
        return self._core.shown(False)[1]

    def _choose(self, indices: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The positions of the entries that `indices` names, and of their components."""
        positions = self._callbacks.labelled(parse_indices, self._callbacks.schema, indices)
        return positions, self._callbacks.schema.components_of(positions)

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        return self._until_closed(self.get)

    @property
    def aio(self) -> AioMap:
        """This object's blocking methods, as coroutines."""
        return AioMap(self)


class AioMap(Aio):
    put = async_method(MapStagingArea.put)
    reserve = async_reserve(MapStagingArea.reserve)
    get = async_method(MapStagingArea.get)
    peek = async_method(MapStagingArea.peek)
    discard = async_method(MapStagingArea.discard)
    lease = async_lease(MapStagingArea.lease)
    keys = async_method(MapStagingArea.keys)

    def leases(self, copy: bool | None = None) -> AsyncIterator[Lease]:
        return self._until_closed(functools.partial(self.lease, None, copy))

    def __aiter__(self) -> AsyncIterator[tuple[int, Any]]:
        return self._until_closed(self.get)
