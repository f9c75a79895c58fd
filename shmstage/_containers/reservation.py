"""Room in a container that its writer fills in place."""

from typing import Any

from numpy.typing import NDArray

from shmstage import _core
from shmstage._base.errors import InvalidArgumentError
from shmstage._broker.handle import Handle
from shmstage._containers.filler import Filler


class Reservation:
    """Room for one element, which a container's `reserve` gives. It counts against the limits until it ends.

    Entering gives the arrays to fill, which start as zeros. Assigning to a key of their dict fills that array. Leaving
    publishes them, unless there was an error or `abort`, and nothing that the writer has kept can change the element
    then. If it is dropped or its process dies, the room goes back and no reader sees anything.

    Raises:
        InvalidArgumentError: It is entered after it has ended, or left with nothing written.
        CancelledError: On leaving, the container has been unlinked, or closed with `cancel_pending_enqueues`.
    """

    def __init__(
        self, handle: Handle, reserved: _core.Reservation, arrays: tuple[NDArray[Any], ...], timeout: float | None
    ) -> None:
        self._handle = handle
        self._reserved: _core.Reservation | None = reserved
        self._arrays = arrays
        self._timeout = timeout
        self._filler: Filler | None = None

    def __enter__(self) -> Any:
        if self._reserved is None:
            raise InvalidArgumentError(f"{self._handle.description.label}: this reservation is over. Reserve anew.")
        callbacks = self._handle.callbacks
        if callbacks.schema.structure != "dict" and not callbacks.schema.branches:
            return callbacks.schema.join(self._arrays)
        self._filler = self._filler or Filler(callbacks, self._arrays)
        return self._filler.element()

    def __exit__(self, failure: object, *details: object) -> None:
        try:
            if failure is None:
                self._publish(timeout=self._timeout)
        finally:
            self.abort()

    def _publish(self, *, timeout: float | None) -> None:
        if self._reserved is None:
            return
        if not (self._filler and self._filler.has_assigned) and self._reserved.is_unwritten():
            raise InvalidArgumentError(
                f"{self._handle.description.label}: nothing was written to this reservation, so it is not published. "
                "Fill its arrays in place, as in `x[...] = value`, or call abort() on what reserve() returned. "
                "If you wrote only zeros, write them from its start too."
            )
        self._reserved.publish(timeout)

    def abort(self) -> None:
        """Discard the element, and give the room back.

        It never waits, and does nothing once the element is published.
        """
        if self._reserved is not None:
            self._reserved.abort()
        for array in self._arrays:
            array.setflags(write=False)
        self._reserved, self._arrays, self._filler = None, (), None
