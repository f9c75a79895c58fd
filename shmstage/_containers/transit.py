"""Whether the handles of a SharedArray that this process has sent may still be opened, so that it must keep the array.

Each handle has a number, which its receiver writes to one of the receipts in the array's file. That is not enough in a
container, whose element may be read again or never, so the sender also watches for the element to leave.
"""

import time
import weakref
from typing import Any

from shmstage import _core
from shmstage._base.errors import Error
from shmstage._broker import array_file
from shmstage._broker.handle import Handle
from shmstage._broker.info import Snapshot

UNPICKLING_SECONDS = 5.0  # that a reader is given, from taking an element until it has opened the array


class Transit:
    """The handles that have been sent to one container, or with None to anywhere else."""

    def __init__(self, container: Handle | None) -> None:
        self._container = container and weakref.ref(container)
        self._is_broadcast = bool(container and container.description.kind.is_broadcast)
        self._numbers: dict[int, int] = {}  # the latest for each receipt
        self._restart()

    def _restart(self) -> None:
        self._counts: tuple[int, int] | None = None  # the container's total_in and returned, after our elements
        self._taken_at = self._gone_at = 0.0

    def add(self, number: int, container: Handle | None) -> None:
        self._container = container and weakref.ref(container)
        self._numbers[number % array_file.RECEIPTS] = number
        self._restart()

    def _is_in_container(self, container: Handle) -> bool:
        container.core.shown(True)
        seen, now = Snapshot.of(container.core), time.monotonic()
        if not self._counts or self._counts[1] != seen.returned:  # a lease may have given ours back
            self._counts, self._taken_at = (seen.total_in, seen.returned), 0.0
        if seen.total_in - max(seen.size, seen.history, self._is_broadcast) < self._counts[0]:
            return True
        self._taken_at = self._taken_at or now
        return any(now - lease.waited_ns / 1e9 <= self._taken_at for lease in seen.of_kind(_core.TICKET_LEASE))

    def is_over(self, receipts: Any) -> bool:
        is_received = all(receipts[slot] >= number for slot, number in self._numbers.copy().items())
        if not self._container:
            return is_received
        try:
            if not self._gone_at and (container := self._container()) and self._is_in_container(container):
                return False
        except Error:  # it has been unlinked, or this process has left it
            pass
        self._gone_at = self._gone_at or time.monotonic()
        return (is_received and not self._is_broadcast) or time.monotonic() - self._gone_at > UNPICKLING_SECONDS
