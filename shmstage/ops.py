"""One function per TensorFlow op. Values are lists of arrays.

Inserting ops create their container, and reading ops wait for it. `**where` stands for the keywords that pick it:
`shared_name`, `container`, `capacity`, `memory_limit` and `temporary`. An empty `shared_name` means one temporary
default staging area or map.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from shmstage._base.arguments import Deadline, integer, refuse, spelled_out
from shmstage._broker import kinds
from shmstage._containers import op_queues
from shmstage._containers.fifo import FIFOQueue, PaddingFIFOQueue
from shmstage._containers.internals import Internals
from shmstage._containers.lookup import ANY_DTYPES, NAMESPACE, WHERE, Call, Calls, Lookup, Where, environment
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


_op = spelled_out(Where, WHERE)
_variable = environment.get
_stages, _area_reads = Calls(), Calls()


def _joining(schema: Schema, label: str) -> Callable[[Any], Any] | None:
    """The function that gives a list of all values the structure of a container's elements, if they need one."""

    def join(values: Any) -> Any:
        if len(values) != len(schema.dtypes):
            raise refuse("the number of values", len(values), f"{len(schema.dtypes)}, as in {label}")
        return schema.join(values)

    return join if schema.structure in ("array", "dict") else None


def _whole(container: Any) -> Call:
    inside = Internals(container)
    return Call(container, None, _joining(inside.schema, inside.description.label))


@_op
def stage(values: Any, *, timeout: float | None = None, **where: Unpack[Where]) -> None:
    """Put an element into the staging area that `shared_name` names. One that this op creates has no schema.

    Raises:
        AlreadyExistsError: The area holds unread elements of a run that broke off.
    """
    if type(values) is not list:
        elements.require_list(values)
    call = _stages.last
    is_new = call.where != where or call.namespace is not _variable(NAMESPACE) or call.core.unlinked
    if is_new and not (call := _stages.find(where, None, None)):
        deadline, lookup = Deadline(timeout), Lookup(kinds.STAGING_AREA, False, None, **where)
        area = lookup.created(lambda any: elements.convert(any, values, None, False))
        call, timeout = _stages.keep(_whole(area), where, None, None), deadline.left()
    if not call.handle.is_writer:
        call.handle.begin_writing()
    call.core.put(call.join(values) if call.join else values, timeout)


def _area_to_read(dtypes: Any, timeout: float | None, where: Where) -> tuple[Call, float | None]:
    expected, deadline = elements.expectation(dtypes), Deadline(timeout)
    area = Lookup(kinds.STAGING_AREA, False, dtypes, **where).awaited(lambda schema: None, deadline)
    return _area_reads.keep(Call(area, expected), where, dtypes, None), deadline.left()


@_op
def unstage(dtypes: Any, *, timeout: float | None = None, **where: Unpack[Where]) -> Arrays:
    """Remove the oldest element of the area that `shared_name` names. Other dtypes are an error, and it stays."""
    call = _area_reads.last
    is_new = call.where != where or call.namespace is not _variable(NAMESPACE) or call.core.unlinked
    if (is_new or call.dtypes != dtypes) and not (call := _area_reads.find(where, dtypes, None)):
        call, timeout = _area_to_read(dtypes, timeout, where)
    return [*call.core.get_expected(call.components, timeout)]


@_op
def stage_peek(index: int, dtypes: Any, *, timeout: float | None = None, **where: Unpack[Where]) -> Arrays:
    """Copy the element `index` places from the oldest, waiting until there is one."""
    position = integer("index", index)
    if not (call := _area_reads.find(where, dtypes, None)):
        call, timeout = _area_to_read(dtypes, timeout, where)
    return [*call.core.peek_expected(position, call.components, timeout)]


@_op
def stage_size(dtypes: Any, **where: Unpack[Where]) -> int:
    """Return how many elements are staged, which is 0 until the area exists."""
    if call := _area_reads.find(where, dtypes, None):
        return int(call.core.shown(False)[0])
    if (area := Lookup(kinds.STAGING_AREA, False, dtypes, **where).existing()) and dtypes is not None:
        _area_reads.keep(Call(area, elements.expectation(dtypes)), where, dtypes, None)
    return int(area.size()) if area else 0


@_op
def stage_clear(dtypes: Any, **where: Unpack[Where]) -> None:
    """Drop every staged element."""
    if area := Lookup(kinds.STAGING_AREA, False, dtypes, **where).existing():
        area.clear()


_WIDEST = Schema("tuple", dtypes=(dtype_rules.BYTES,) * COMPONENT_LIMIT)  # for the indices of a map that is yet to come


def _checked_key(key: Any) -> int:
    return integer("key", key, -(2**63))


class _MapOps:
    """The seven map ops, for ordered maps or for unordered ones."""

    def __init__(self, ordered: bool) -> None:
        self._ordered, self._stages, self._reads, self._sizes = ordered, Calls(), Calls(), Calls()

    def _lookup(self, dtypes: Any, where: Where) -> Lookup:
        return Lookup(kinds.MAP, self._ordered, dtypes, **where)

    def _map_to_read(self, indices: Any, dtypes: Any, deadline: Deadline, where: Where) -> tuple[Any, Any]:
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

    def _reader(self, indices: Any, dtypes: Any, timeout: float | None, where: Where) -> tuple[Call, float | None]:
        area, chosen = self._map_to_read(indices, dtypes, deadline := Deadline(timeout), where)
        schema, (_, components) = Internals(area).schema, area._choose(chosen)
        is_whole = schema.structure == "tuple" and len(components) == len(schema.dtypes)
        return self._reads.keep(Call(area, None if is_whole else components), where, dtypes, indices), deadline.left()

    def _writer(self, indices: Any, values: Any, dtypes: Any, where: Where) -> Call:
        lookup = self._lookup(dtypes, where)
        chosen = range(len(dtypes)) if indices is None else indices
        area = lookup.created(lambda schema: elements.convert(schema, values, chosen, False))
        positions, _ = area._choose(chosen)
        is_whole = positions == tuple(range(len(dtypes)))
        return self._stages.keep(_whole(area) if is_whole else Call(area, positions), where, dtypes, indices)

    @_op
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
        """Put the components `indices` of a key.

        Raises:
            AlreadyExistsError: The map holds unread elements of a run that broke off.
        """
        if type(values) is not list:
            elements.require_list(values)
        if not (call := self._stages.find(where, dtypes, indices)):
            key, deadline = _checked_key(key), Deadline(timeout)
            call, timeout = self._writer(indices, values, dtypes, where), deadline.left()
        if not call.handle.is_writer:
            call.handle.begin_writing()
        call.core.put_key(key, call.join(values) if call.join else values, call.components, timeout)

    @_op
    def unstage(
        self, key: int, indices: Any, dtypes: Any, *, timeout: float | None = None, **where: Unpack[Where]
    ) -> Arrays:
        """Remove the components `indices` of a key, waiting until it is complete."""
        if key is None or not (call := self._reads.find(where, dtypes, indices)):
            key, (call, timeout) = _checked_key(key), self._reader(indices, dtypes, timeout, where)
        return [*call.core.get_key(key, call.components, None, timeout)[1]]

    @_op
    def unstage_no_key(
        self, indices: Any, dtypes: Any, *, timeout: float | None = None, **where: Unpack[Where]
    ) -> tuple[int, Arrays]:
        """Remove the components `indices` of the smallest key, and return (key, values)."""
        if not (call := self._reads.find(where, dtypes, indices)):
            call, timeout = self._reader(indices, dtypes, timeout, where)
        key, values = call.core.get_key(None, call.components, None, timeout)
        return key, [*values]

    @_op
    def peek(
        self, key: int, indices: Any, dtypes: Any, *, timeout: float | None = None, **where: Unpack[Where]
    ) -> Arrays:
        """Copy the components `indices` of a key, waiting until it is complete."""
        if not (call := self._reads.find(where, dtypes, indices)):
            key, (call, timeout) = _checked_key(key), self._reader(indices, dtypes, timeout, where)
        return [*call.core.peek_key(key, call.components, True, timeout)]

    def _counts(self, dtypes: Any, where: Where) -> Any:
        if not (call := self._sizes.find(where, dtypes, None)):
            if not (area := self._lookup(dtypes, where).existing()):
                return 0, 0
            call = self._sizes.keep(Call(area), where, dtypes, None)
        return call.core.shown(False)

    @_op
    def size(self, dtypes: Any, **where: Unpack[Where]) -> int:
        """Return how many keys are complete, which is 0 until the map exists."""
        return int(self._counts(dtypes, where)[0])

    @_op
    def incomplete_size(self, dtypes: Any, **where: Unpack[Where]) -> int:
        """Return how many keys still lack components."""
        return int(self._counts(dtypes, where)[1])

    @_op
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
    temporary: bool | None = None,
) -> FIFOQueue:
    """Create a FIFOQueue, or attach to it. Without a name it is a new, private one."""
    where = {"memory_limit": memory_limit, "container": container, "shared_name": shared_name, "temporary": temporary}
    return op_queues.opened(op_queues.Fifo, capacity, component_types, shapes, where)


def padding_fifo_queue(
    component_types: Any,
    shapes: Any = (),
    capacity: int | None = -1,
    *,
    memory_limit: int | str | None = None,
    container: str = "",
    shared_name: str = "",
    temporary: bool | None = None,
) -> PaddingFIFOQueue:
    """Create a PaddingFIFOQueue, or attach to it. Without a name it is a new, private one."""
    where = {"memory_limit": memory_limit, "container": container, "shared_name": shared_name, "temporary": temporary}
    return op_queues.opened(op_queues.Padding, capacity, component_types, shapes, where)
