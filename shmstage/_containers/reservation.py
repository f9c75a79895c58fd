"""Room in a container that its writer fills in place."""

from typing import Any

from numpy.typing import NDArray

from shmstage import _core
from shmstage._broker.handle import Handle
from shmstage._errors import InvalidArgumentError


class Reservation:
    """Entering gives the arrays to fill. Leaving commits them, unless there was an error or `abort`."""

    def __init__(
        self, handle: Handle, hold: _core.Hold, arrays: tuple[NDArray[Any], ...], timeout: float | None
    ) -> None:
        self._handle = handle
        self._hold: _core.Hold | None = hold
        self._arrays = arrays
        self._timeout = timeout

    def __enter__(self) -> Any:
        if self._hold is None:
            raise InvalidArgumentError(f"{self._handle.description.label}: this reservation is over. Reserve anew.")
        return self._handle.rules.schema.join(self._arrays)

    def __exit__(self, failure: object, *details: object) -> None:
        try:
            if failure is None:
                self._commit(timeout=self._timeout)
        finally:
            self.abort()

    def _commit(self, *, timeout: float | None) -> None:
        if self._hold is not None:
            self._hold.commit(timeout)

    def abort(self) -> None:
        """Discard it, and give the room back. It never waits, and does nothing after a commit."""
        if self._hold is not None:
            self._hold.abort()
        for array in self._arrays:
            array.setflags(write=False)
        self._hold, self._arrays = None, ()
