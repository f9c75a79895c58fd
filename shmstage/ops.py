"""One function per TensorFlow op. Values are lists of arrays.

Inserting ops create their container, and reading ops wait for it. `**where` stands for the keywords that pick it:
`shared_name`, `container`, `capacity` and `memory_limit`. An empty `shared_name` means one temporary default staging
area or map.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from shmstage._base.arguments import Deadline, integer, refuse
from shmstage._broker import kinds
from shmstage._containers.fifo import FIFOQueue, PaddingFIFOQueue
from shmstage._containers.internals import Internals
from shmstage._containers.lookup import ANY_DTYPES, Lookup, Where, call_key, found_before, remember
from shmstage._core import COMPONENT_LIMIT
from shmstage._device.ops import (
    infeed_dequeue,
    infeed_dequeue_tuple,
    infeed_enqueue,
    infeed_enqueue_tuple,
    outfeed_dequeue,
    outfeed_dequeue_tuple,
    outfeed_enqueue,
    outfeed_enqueue_tuple,
)
from shmstage._device.sharding import infeed_enqueue_sharded, outfeed_dequeue_sharded
from shmstage._schema import dtypes as dtype_rules
from shmstage._schema import elements
from shmstage._schema.schema import Schema

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from typing_extensions import Unpack

    Arrays = list[NDArray[Any]]

__all__ = [
    "fifo_queue", "infeed_dequeue", "infeed_dequeue_tuple", "infeed_enqueue", "infeed_enqueue_sharded",
    "infeed_enqueue_tuple", "map_clear", "map_incomplete_size", "map_peek", "map_size", "map_stage", "map_unstage",
    "map_unstage_no_key", "ordered_map_clear", "ordered_map_incomplete_size", "ordered_map_peek",
    "ordered_map_size", "ordered_map_stage", "ordered_map_unstage", "ordered_map_unstage_no_key",
    "outfeed_dequeue", "outfeed_dequeue_sharded", "outfeed_dequeue_tuple", "outfeed_enqueue",
    "outfeed_enqueue_tuple", "padding_fifo_queue", "stage", "stage_clear", "stage_peek", "stage_size", "unstage",
]  # fmt: skip


def stage(values: Any, *, timeout: float | None = None, **where: Unpack[Where]) -> None:
    """Put an element into the staging area that `shared_name` names. One that this op creates has no schema."""
    elements.require_list(values)
    call = call_key(kinds.STAGING_AREA, None, where)
    if (area := found_before(call)) is None:
        deadline, lookup = Deadline(timeout), Lookup(kinds.STAGING_AREA, False, None, **where)
        area = remember(call, lookup.created(lambda any: elements.convert(any, values, None, False)))
        timeout = deadline.left()
    schema = area.schema
    if schema.dtypes and len(values) != len(schema.dtypes):
        raise refuse("the number of values", len(values), f"{len(schema.dtypes)}, as in {area.description.label}")
    area.put(schema.join(values) if schema.dtypes else values, timeout)


def _read_area(dtypes: Any, position: int | None, timeout: float | None, where: Where) -> Arrays:
    expected = elements.expectation(dtypes)
    call = call_key(kinds.STAGING_AREA, expected, where)
    if (area := found_before(call)) is None:
        deadline, lookup = Deadline(timeout), Lookup(kinds.STAGING_AREA, False, dtypes, **where)
        area = remember(call, lookup.awaited(lambda schema: None, deadline))
        timeout = deadline.left()
    if position is None:
        return list(area.get_expected(expected, timeout))
    return list(area.peek_expected(position, expected, timeout))


def unstage(dtypes: Any, *, timeout: float | None = None, **where: Unpack[Where]) -> Arrays:
    """Remove the oldest element of the area that `shared_name` names. Other dtypes are an error, and it stays."""
    return _read_area(dtypes, None, timeout, where)


def stage_peek(index: int, dtypes: Any, *, timeout: float | None = None, **where: Unpack[Where]) -> Arrays:
    """Copy the element `index` places from the oldest, waiting until there is one."""
    return _read_area(dtypes, integer("index", index), timeout, where)


def stage_size(dtypes: Any, **where: Unpack[Where]) -> int:
    """Return how many elements are staged, which is 0 until the area exists."""
    area = Lookup(kinds.STAGING_AREA, False, dtypes, **where).existing()
    return int(area.size()) if area else 0


def stage_clear(dtypes: Any, **where: Unpack[Where]) -> None:
    """Drop every staged element."""
    if area := Lookup(kinds.STAGING_AREA, False, dtypes, **where).existing():
        area.clear()


_WIDEST = Schema("tuple", dtypes=(dtype_rules.BYTES,) * COMPONENT_LIMIT)  # for the indices of a map that is yet to come


def _listed(values: Any) -> Arrays:
    return list(values.values()) if isinstance(values, dict) else list(values)


def _checked_key(key: Any) -> int:
    return integer("key", key, -(2**63))


class _MapOps:
    """The seven map ops, for ordered maps or for unordered ones."""

    def __init__(self, ordered: bool) -> None:
        self._ordered = ordered

    def _lookup(self, dtypes: Any, where: Where) -> Lookup:
        return Lookup(kinds.MAP, self._ordered, dtypes, **where)

    def _reader(self, indices: Any, dtypes: Any, deadline: Deadline, where: Where) -> tuple[Any, Any]:
        """Finds the map to read. `dtypes` are those of the whole map or, as in TensorFlow, one for each index."""
        expected = elements.expectation(dtypes)
        indices = indices.tolist() if isinstance(indices, np.ndarray) else indices
        if not isinstance(indices, list | tuple | range) or len(indices[: len(expected) + 1]) != len(expected):
            indices = range(len(dtypes)) if indices is None else indices
            lookup = self._lookup(dtypes, where)
            return lookup.awaited(lambda schema: elements.parse_indices(schema, indices), deadline), indices
        area = self._lookup(ANY_DTYPES, where).awaited(lambda _: elements.parse_indices(_WIDEST, indices), deadline)
        schema = Internals(area).schema
        selected = [schema.dtypes[position] for position in sorted(elements.parse_indices(schema, indices))]
        if [dtype_rules.text_of(dtype) for dtype in selected] != [text for text, _ in expected]:
            has = ", ".join(map(dtype_rules.show, selected))
            raise refuse("dtypes", dtypes, f"[{has}], which components {list(indices)} of {area!r} have")
        return area, indices

    def stage(
        self,
        key: int,
        indices: Any,
        values: Any,
        dtypes: Any,
        *,
        timeout: float | None = None,
        **where: Unpack[Where],
    ) -> None:
        """Put the components `indices` of a key."""
        key, deadline, lookup = _checked_key(key), Deadline(timeout), self._lookup(dtypes, where)
        elements.require_list(values)
        indices = range(len(dtypes)) if indices is None else indices

        def check(schema: Schema) -> None:
            elements.convert(schema, values, indices, False)

        lookup.created(check).put(key, values, indices, timeout=deadline.left())

    def unstage(
        self, key: int, indices: Any, dtypes: Any, *, timeout: float | None = None, **where: Unpack[Where]
    ) -> Arrays:
        """Remove the components `indices` of a key, waiting until it is complete."""
        key, deadline = _checked_key(key), Deadline(timeout)
        area, indices = self._reader(indices, dtypes, deadline, where)
        return _listed(area.get(key, indices, timeout=deadline.left())[1])

    def unstage_no_key(
        self, indices: Any, dtypes: Any, *, timeout: float | None = None, **where: Unpack[Where]
    ) -> tuple[int, Arrays]:
        """Remove the components `indices` of the smallest key, and return (key, values)."""
        deadline = Deadline(timeout)
        area, indices = self._reader(indices, dtypes, deadline, where)
        key, values = area.get(None, indices, timeout=deadline.left())
        return key, _listed(values)

    def peek(
        self, key: int, indices: Any, dtypes: Any, *, timeout: float | None = None, **where: Unpack[Where]
    ) -> Arrays:
        """Copy the components `indices` of a key, waiting until it is complete."""
        key, deadline = _checked_key(key), Deadline(timeout)
        area, indices = self._reader(indices, dtypes, deadline, where)
        return _listed(area.peek(key, indices, timeout=deadline.left()))

    def size(self, dtypes: Any, **where: Unpack[Where]) -> int:
        """Return how many keys are complete, which is 0 until the map exists."""
        area = self._lookup(dtypes, where).existing()
        return int(area.size()) if area else 0

    def incomplete_size(self, dtypes: Any, **where: Unpack[Where]) -> int:
        """Return how many keys still lack components."""
        area = self._lookup(dtypes, where).existing()
        return int(area.incomplete_size()) if area else 0

    def clear(self, dtypes: Any, **where: Unpack[Where]) -> None:
        """Drop every key, complete or not."""
        if area := self._lookup(dtypes, where).existing():
            area.clear()


_unordered, _ordered = _MapOps(False), _MapOps(True)
map_stage, ordered_map_stage = _unordered.stage, _ordered.stage
map_unstage, ordered_map_unstage = _unordered.unstage, _ordered.unstage
map_unstage_no_key, ordered_map_unstage_no_key = _unordered.unstage_no_key, _ordered.unstage_no_key
map_peek, ordered_map_peek = _unordered.peek, _ordered.peek
map_size, ordered_map_size = _unordered.size, _ordered.size
map_incomplete_size, ordered_map_incomplete_size = _unordered.incomplete_size, _ordered.incomplete_size
map_clear, ordered_map_clear = _unordered.clear, _ordered.clear


def fifo_queue(
    component_types: Any,
    shapes: Any = (),
    capacity: int | None = -1,
    *,
    memory_limit: int | str | None = None,
    container: str = "",
    shared_name: str = "",
) -> FIFOQueue:
    """Create a FIFOQueue, or attach to it. Without a name it is a new, private one."""
    return FIFOQueue(
        capacity, component_types, shapes, memory_limit=memory_limit, container=container, shared_name=shared_name
    )


def padding_fifo_queue(
    component_types: Any,
    shapes: Any = (),
    capacity: int | None = -1,
    *,
    memory_limit: int | str | None = None,
    container: str = "",
    shared_name: str = "",
) -> PaddingFIFOQueue:
    """Create a PaddingFIFOQueue, or attach to it. Without a name it is a new, private one."""
    return PaddingFIFOQueue(
        capacity, component_types, shapes, memory_limit=memory_limit, container=container, shared_name=shared_name
    )
