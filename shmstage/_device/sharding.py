"""One batch over all devices. Each op first waits for every device, so a timeout leaves them in step."""

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from shmstage import _core
from shmstage._base.arguments import Deadline, integer, refuse
from shmstage._base.errors import DeadlineExceededError, InvalidArgumentError, PeerLostError
from shmstage._device import host
from shmstage._schema import elements
from shmstage._schema.schema import Shape
from shmstage._schema.values import to_array

T = TypeVar("T")
_worked_out: dict[Any, Any] = {}
_CUT_SHORT = 2  # the counter of device 0's feed that is set while the feeds are out of step


def _axes(axis: Any, shapes: Sequence[Shape]) -> list[int]:
    """The axis of each component. That of a scalar means nothing."""
    given = axis if isinstance(axis, list | tuple) else [axis] * len(shapes)
    if len(given) != len(shapes):
        raise refuse("axis", axis, f"one axis, or one for each of the {len(shapes)} components")
    return [
        integer(f"the axis of component {index}", given[index], -len(shape), len(shape) - 1) % len(shape)
        if shape
        else 0
        for index, shape in enumerate(shapes)
    ]


def _shard_shape(index: int, shape: Shape, axis: int, count: int) -> Shape:
    if shape and shape[axis] > 0 and shape[axis] % count:
        raise InvalidArgumentError(
            f"component {index} has shape {shape}, and axis {axis} of size {shape[axis]} does not divide among "
            f"{count} devices. Pad or trim it to a multiple of {count}."
        )
    return (*shape[:axis], shape[axis] // count, *shape[axis + 1 :]) if shape else ()


def _slices(shapes: tuple[Shape, ...], axis: Any, count: int) -> list[list[Any]]:
    """For each device, the index of its part of each component."""
    axes = _axes(axis, shapes)
    parts = [_shard_shape(index, shape, axes[index], count) for index, shape in enumerate(shapes)]
    return [
        [
            (*[slice(None)] * at, slice(n * part[at], (n + 1) * part[at])) if part else ...
            for part, at in zip(parts, axes, strict=True)
        ]
        for n in range(count)
    ]


def _layout(dtypes: Any, shapes: Any, axis: Any, count: int) -> tuple[elements.Expected, list[int]]:
    """What each device is to send, and the axes to join that along."""
    whole = [shape for shape in elements.listed_schema(dtypes, shapes).shapes if shape is not None]
    if len(whole) != len(dtypes):
        raise refuse("shapes", shapes, "one shape per dtype")
    axes = _axes(axis, whole)
    return elements.expectation(dtypes, [_shard_shape(i, whole[i], axes[i], count) for i in range(len(axes))]), axes


def _remembered(work_out: Callable[..., T], *arguments: Any) -> T:
    """A function's result, which is kept for the next call with such arguments. A 2.0 does not pass for a 2."""
    key = work_out, repr(arguments)
    if (found := _worked_out.get(key)) is None:
        if len(_worked_out) >= 256:
            _worked_out.clear()
        found = _worked_out[key] = work_out(*arguments)
    return found


def _take_turn(first: host.Feed, deadline: Deadline) -> _core.ByteLock:
    """Lets one sharded op run at a time on each side, or their batches would mix. A dead process loses its turn."""
    if not (turn := first.internals.take_turn(deadline)):
        raise DeadlineExceededError("timed out behind another sharded op, which is waiting for a device")
    if first.internals.add_to_counter(_CUT_SHORT):
        turn.release()
        raise PeerLostError(
            "an earlier sharded op was killed or interrupted when it had served only some of the devices, so their "
            "batches would mix. Read what is left with plain ops if you need it, and start a new emulator."
        )
    return turn


def _on_all_devices(feeds: list[host.Feed], change: Callable[[host.Feed, Any], object], each: Iterable[Any]) -> None:
    """Changes one feed after another. If that does not finish, the next op learns so."""
    feeds[0].internals.set_counter(_CUT_SHORT, len(feeds) > 1)
    for feed, argument in zip(feeds, each, strict=False):
        change(feed, argument)
    feeds[0].internals.set_counter(_CUT_SHORT, 0)


def infeed_enqueue_sharded(values: Any, axis: Any = 0, *, container: str = "", timeout: float | None = None) -> None:
    """Split an array, or each of a list of them, into equal slices, and feed slice i to device i.

    Every device gets the whole of a scalar.
    """
    deadline, arrays = Deadline(timeout), []
    for index, value in enumerate(values if isinstance(values, list | tuple) else [values]):
        try:
            arrays.append(value if type(value) is np.ndarray else to_array(value, None))
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"component {index} {error}") from None
    shapes = tuple([array.shape for array in arrays])
    feeds = host.all_feeds(container, "infeed", deadline, lambda: _axes(axis, shapes))
    slices, reservations = _remembered(_slices, shapes, axis, len(feeds)), []
    turn = _take_turn(feeds[0], deadline)
    try:
        for feed, own in zip(feeds, slices, strict=True):
            reservations.append(feed.reserve_filled([*map(operator.getitem, arrays, own)], deadline.left()))
        _on_all_devices(feeds, host.Feed.publish, reservations)
    finally:
        for reservation in reservations:
            reservation.abort()
        turn.release()


def outfeed_dequeue_sharded(
    dtypes: Any, shapes: Any, axis: Any = 0, *, container: str = "", timeout: float | None = None
) -> list[NDArray[Any]]:
    """Take one element from every device, and join them along `axis`. `shapes` are those of the whole.

    With the shape `()`, each device sends a scalar, and the result has one value for each device.

    Raises:
        PeerLostError: A device has failed. Or one's step was interrupted; the whole batch is then dropped.
    """
    deadline = Deadline(timeout)
    feeds = host.all_feeds(container, "outfeed", deadline, lambda: _layout(dtypes, shapes, axis, 1))
    expected, axes = _remembered(_layout, dtypes, shapes, axis, len(feeds))
    turn = _take_turn(feeds[0], deadline)
    try:
        return _gather(feeds, expected, axes, deadline)
    finally:
        turn.release()


def _joined(parts: tuple[Any, ...], axis: int) -> Any:
    return np.concatenate(parts, axis) if parts[0].ndim else np.stack(parts)


def _gather(feeds: list[host.Feed], expected: elements.Expected, axes: list[int], deadline: Deadline) -> list[Any]:
    shards = [feed.read(expected, deadline.left(), peek=True) for feed in feeds]
    lost = [shard for shard in shards if type(shard) is PeerLostError]
    try:
        joined = [] if lost else [*map(_joined, zip(*shards, strict=True), axes)]
    except ValueError as error:
        raise InvalidArgumentError(f"the devices' results differ in shape, and stay in place: {error}") from None
    # These reads need not wait, unless a plain read has come in between.
    _on_all_devices(feeds, lambda feed, wanted: feed.read(wanted, deadline.left()), itertools.repeat(expected))
    if lost:
        raise lost[0]
    return joined
