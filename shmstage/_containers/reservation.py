"""Room in a container that its writer fills in place."""

from typing import Any

from numpy.typing import NDArray

from shmstage import _core
from shmstage._broker.handle import Handle
from shmstage._errors import InvalidArgumentError


class Reservation:
    """Room for one element, which a container's `reserve` gives. It counts against the limits until it ends.

    Entering gives the arrays to fill. Leaving publishes them, unless there was an error or `abort`, and they are then
    read-only. If it is dropped or its process dies, the room goes back and no reader sees anything.

    Raises:
        InvalidArgumentError: It is entered after it has ended.
        CancelledError: On leaving, the container has been unlinked, or closed with `cancel_pending_enqueues`.
    """

    def __init__(
        self, handle: Handle, reserved: _core.Reservation, arrays: tuple[NDArray[Any], ...], timeout: float | None
    ) -> None:
        self._handle = handle
        self._reserved: _core.Reservation | None = reserved
        self._arrays = arrays
        self._timeout = timeout

    def __enter__(self) -> Any:
        if self._reserved is None:
            raise InvalidArgumentError(f"{self._handle.description.label}: this reservation is over. Reserve anew.")
        return self._handle.callbacks.schema.join(self._arrays)

    def __exit__(self, failure: object, *details: object) -> None:
        try:
            if failure is None:
                self._publish(timeout=self._timeout)
        finally:
            self.abort()

    def _publish(self, *, timeout: float | None) -> None:
        if self._reserved is not None:
            self._reserved.publish(timeout)

    def abort(self) -> None:
        """Discard it, and give the room back. It never waits, and does nothing once it is published."""
        if self._reserved is not None:
            self._reserved.abort()
        for array in self._arrays:
            array.setflags(write=False)
        self._reserved, self._arrays = None, ()
