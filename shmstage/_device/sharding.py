"""One batch over all devices. Each op first waits for every device, so a timeout leaves them in step."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmstage._base.arguments import Deadline, integer, refuse
from shmstage._base.errors import DeadlineExceededError, InvalidArgumentError, PeerLostError
from shmstage._broker.names import resolve_container
from shmstage._device import host
from shmstage._schema import elements
from shmstage._schema.schema import Schema, Shape
from shmstage._schema.values import to_array

_CUT_SHORT = 2  # the counter of device 0's feed that is set while the feeds are out of step


def _axes(axis: Any, shapes: list[Shape]) -> list[int]:
    given = axis if isinstance(axis, list | tuple) else [axis] * len(shapes)
    if len(given) != len(shapes):
        raise refuse("axis", axis, f"one axis, or one for each of the {len(shapes)} components")
    if () in shapes:
        raise InvalidArgumentError(f"component {shapes.index(())} is a scalar, which has no axis to shard")
    return [
        integer(f"the axis of component {index}", given[index], -len(shape), len(shape) - 1) % len(shape)
        for index, shape in enumerate(shapes)
    ]


def _shard_shape(index: int, shape: Shape, axis: int, count: int) -> Shape:
    if shape[axis] > 0 and shape[axis] % count:
        raise InvalidArgumentError(
            f"component {index} has shape {shape}, and axis {axis} of size {shape[axis]} does not divide among "
            f"{count} devices. Pad or trim it to a multiple of {count}."
        )
    return (*shape[:axis], shape[axis] // count, *shape[axis + 1 :])


def _feeds(container: str, side: str, deadline: Deadline) -> list[host.Feed]:
    container = resolve_container(container)
    count = host.device_count(container, side == "infeed", deadline)
    return [host.connect(container, side, ordinal, deadline.left())[0] for ordinal in range(count)]


@contextlib.contextmanager
def _turn(feeds: list[host.Feed], deadline: Deadline) -> Iterator[None]:
    """Lets one sharded op run at a time on each side, or their batches would mix. A dead process loses its turn."""
    with feeds[0].internals.turn(deadline.left()) as is_ours:
        if not is_ours:
            raise DeadlineExceededError("timed out behind another sharded op, which is waiting for a device")
        if feeds[0].internals.add_to_counter(_CUT_SHORT):
            raise PeerLostError(
                "an earlier sharded op was killed or interrupted when it had served only some of the devices, so their "
                "batches would mix. Read what is left with plain ops if you need it, and start a new emulator."
            )
        yield


@contextlib.contextmanager
def _all_devices(feeds: list[host.Feed]) -> Iterator[None]:
    """Surrounds the step that changes one feed after another. If it does not finish, the next op learns so."""
    feeds[0].internals.set_counter(_CUT_SHORT, len(feeds) > 1)
    yield
    feeds[0].internals.set_counter(_CUT_SHORT, 0)


def infeed_enqueue_sharded(values: Any, axis: Any = 0, *, container: str = "", timeout: float | None = None) -> None:
    """Split an array, or each of a list of them, into equal slices, and feed slice i to device i."""
    deadline, arrays = Deadline(timeout), []
    for index, value in enumerate(values if isinstance(values, list | tuple) else [values]):
        try:
            arrays.append(to_array(value, None))
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"component {index} {error}") from None
    axes = _axes(axis, [array.shape for array in arrays])
    feeds = _feeds(container, "infeed", deadline)
    for index, array in enumerate(arrays):
        _shard_shape(index, array.shape, axes[index], len(feeds))
    slices = [np.split(array, len(feeds), along) for array, along in zip(arrays, axes, strict=True)]
    shards = [elements.convert(Schema(), [each[n] for each in slices], None, False) for n in range(len(feeds))]
    with _turn(feeds, deadline), contextlib.ExitStack() as unpublished:
        reservations = []
        for feed, shard in zip(feeds, shards, strict=True):
            reservations.append(feed.reserve_filled(shard, deadline.left()))
            unpublished.callback(reservations[-1].abort)
        with _all_devices(feeds):
            for feed, reservation in zip(feeds, reservations, strict=True):
                feed.publish(reservation)


def outfeed_dequeue_sharded(
    dtypes: Any, shapes: Any, axis: Any = 0, *, container: str = "", timeout: float | None = None
) -> list[NDArray[Any]]:
    """Take one element from every device, and join them along `axis`. `shapes` are those of the whole.

    Raises:
        PeerLostError: A device has failed. Or one's step was interrupted; the whole batch is then dropped.
    """
    deadline = Deadline(timeout)
    whole = [shape for shape in elements.listed_schema(dtypes, shapes).shapes if shape is not None]
    if len(whole) != len(dtypes):
        raise refuse("shapes", shapes, "one shape per dtype")
    axes = _axes(axis, whole)
    feeds = _feeds(container, "outfeed", deadline)
    expected = elements.expectation(dtypes, [_shard_shape(i, whole[i], axes[i], len(feeds)) for i in range(len(axes))])
    with _turn(feeds, deadline):
        return _gather(feeds, expected, axes, deadline)


def _gather(feeds: list[host.Feed], expected: elements.Expected, axes: list[int], deadline: Deadline) -> list[Any]:
    shards = [feed.read(expected, deadline.left(), peek=True) for feed in feeds]
    lost = [shard for shard in shards if type(shard) is PeerLostError]
    try:
        joined = [] if lost else [np.concatenate([shard[i] for shard in shards], axes[i]) for i in range(len(axes))]
    except ValueError as error:
        raise InvalidArgumentError(f"the devices' results differ in shape, and stay in place: {error}") from None
    with _all_devices(feeds):
        for feed in feeds:
            feed.read(expected, deadline.left())  # it need not wait, unless a plain read has come in between
    if lost:
        raise lost[0]
    return joined
