"""ArrayMap: elements of any arrays, by key. It is not public. A loader's batches and a pool's tasks travel in one."""

from collections.abc import Iterable
from typing import Any

from shmstage._broker import kinds
from shmstage._containers.base import Container
from shmstage._containers.internals import Arrays
from shmstage._containers.options import Request
from shmstage._containers.reservation import Reservation
from shmstage._schema import elements


class ArrayMap(Container, kind=kinds.ARRAY_MAP):
    """Like an ordered MapStagingArea with no schema, whose elements are put and taken whole."""

    def __init__(self, memory_limit: int | None = None) -> None:
        self._adopt(Request(kinds.ARRAY_MAP, ordered=True, memory_limit=memory_limit).open())

    def reserve_like(self, key: int, models: Iterable[Any]) -> Reservation:
        """Waits for room for arrays with the `dtype` and `shape` of each model. The caller must fill all of them.

        Raises:
            DuplicateKeyError: The key is there or is being written.
        """
        sources = [elements.source_like(model.dtype, model.shape) for model in models]
        return Reservation(self._handle, *self._core.reserve_unguarded(key, sources, None), timeout=None)

    def get(self, key: int | None, timeout: float) -> tuple[int, Arrays]:
        """Removes that key, or the smallest, and returns it with its arrays."""
        return self._core.get_key(key, None, None, timeout)

    def peek(self, key: int, timeout: float) -> Arrays:
        arrays: Arrays = self._core.peek_key(key, None, True, timeout)
        return arrays
