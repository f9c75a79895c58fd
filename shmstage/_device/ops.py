"""The eight infeed and outfeed ops."""

from typing import Any

from numpy.typing import NDArray

from shmstage._base.arguments import integer, refuse
from shmstage._base.errors import InvalidArgumentError, PeerLostError
from shmstage._broker.names import resolve_container
from shmstage._device import host
from shmstage._device.device import Device, current
from shmstage._schema.elements import expectation, require_list


def _own_device(op: str, container: str) -> Device:
    if (device := current.get()) is None:
        raise InvalidArgumentError(
            f"{op} works only inside a device program, in the thread that runs it. The host feeds infeed and drains "
            "outfeed."
        )
    if container not in ("", device.settings.container):
        raise refuse("container", container, f"this device's own, {device.settings.container!r}")
    return device


def _connect(side: str, ordinal: Any, container: str, timeout: float | None) -> tuple[host.Feed, float | None]:
    if type(ordinal) is not int:
        ordinal = integer("device_ordinal", ordinal, -(2**63))
    on_host = current.get() is None
    if ordinal < 0 if on_host else ordinal != -1:
        raise refuse("device_ordinal", ordinal, "0 or more on the host, and -1 only inside a device program's thread")
    if on_host:
        return host.connect(resolve_container(container), side, ordinal, timeout)
    device = _own_device(side, container)
    return host.connect(device.settings.container, side, device.ordinal, timeout)


def infeed_enqueue_tuple(
    values: Any, device_ordinal: int = -1, *, container: str = "", timeout: float | None = None
) -> None:
    """Feed a device several arrays as one element, waiting for an emulator and for room.

    Raises:
        PeerLostError: The device has failed or died.
    """
    require_list(values)
    feed, timeout = _connect("infeed", device_ordinal, container, timeout)
    feed.put(values, timeout)


def infeed_enqueue(value: Any, device_ordinal: int = -1, *, container: str = "", timeout: float | None = None) -> None:
    """Feed a device one array."""
    infeed_enqueue_tuple((value,), device_ordinal, container=container, timeout=timeout)


def infeed_dequeue_tuple(
    dtypes: Any, shapes: Any, *, container: str = "", timeout: float | None = None
) -> list[NDArray[Any]]:
    """In a device's program, take the next element that was fed.

    One of other dtypes or shapes is an error, and stays.
    """
    return list(_own_device("infeed_dequeue", container).take(expectation(dtypes, shapes), timeout))


def infeed_dequeue(dtype: Any, shape: Any, *, container: str = "", timeout: float | None = None) -> NDArray[Any]:
    """In a device's program, take the next array that was fed."""
    return infeed_dequeue_tuple((dtype,), (shape,), container=container, timeout=timeout)[0]


def outfeed_enqueue_tuple(values: Any, *, container: str = "", timeout: float | None = None) -> None:
    """In a device's program, send the host several arrays as one element, waiting for room."""
    require_list(values)
    _own_device("outfeed_enqueue", container).send(values, timeout)


def outfeed_enqueue(value: Any, *, container: str = "", timeout: float | None = None) -> None:
    """In a device's program, send the host one array."""
    _own_device("outfeed_enqueue", container).send((value,), timeout)


def outfeed_dequeue_tuple(
    dtypes: Any, shapes: Any, device_ordinal: int = -1, *, container: str = "", timeout: float | None = None
) -> list[NDArray[Any]]:
    """Take a device's next element, waiting for it. One of other dtypes or shapes is an error, and stays.

    Raises:
        PeerLostError: The device has failed or died, and all it sent has been read. Or this is the
            place of a step that a kill interrupted.
        OutOfRangeError: The emulator stopped during the wait.
    """
    expected = expectation(dtypes, shapes)
    feed, timeout = _connect("outfeed", device_ordinal, container, timeout)
    if type(arrays := feed.read(expected, timeout)) is PeerLostError:
        raise arrays
    return list(arrays)


def outfeed_dequeue(
    dtype: Any, shape: Any, device_ordinal: int = -1, *, container: str = "", timeout: float | None = None
) -> NDArray[Any]:
    """Take a device's next array, waiting for it."""
    return outfeed_dequeue_tuple((dtype,), (shape,), device_ordinal, container=container, timeout=timeout)[0]
