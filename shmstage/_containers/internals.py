"""All that the loader, the devices, the ops and Ray may use of a container beyond its public methods."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from numpy.typing import NDArray

from shmstage import _core
from shmstage._base.arguments import Deadline
from shmstage._base.errors import PeerLostError
from shmstage._broker import files, messages
from shmstage._broker.description import Description
from shmstage._broker.info import Snapshot
from shmstage._containers.base import Container
from shmstage._containers.staging import StagingArea
from shmstage._schema import elements
from shmstage._schema.schema import Schema

Arrays = tuple[NDArray[Any], ...]


class Internals:
    """The inside of one container. Its handle stays attached for as long as this object is kept."""

    def __init__(self, container: Container) -> None:
        self._handle, self._core = container._handle, container._core
        self.description = self._handle.description
        self.schema = self._handle.callbacks.schema

    def is_unlinked(self) -> bool:
        return self._core.unlinked

    def put(self, values: Any, timeout: float | None) -> None:
        self._core.put(values, timeout)

    def get_expected(self, expected: elements.Expected | None, timeout: float | None) -> Arrays:
        """Removes the oldest element. One that is not as expected stays, and the error's reason is an OtherElement."""
        return self._core.get_expected(expected, timeout)

    def peek_expected(self, position: int, expected: elements.Expected, timeout: float | None) -> Arrays:
        return self._core.peek_expected(position, expected, timeout)

    def reserve_filled(self, values: Any, timeout: float | None) -> _core.Reservation:
        """Waits for room in a ring, and copies an element in. Nobody sees it until it is published."""
        return self._core.reserve_filled(values, timeout)

    def begin_producing(self, timeout: float | None) -> _core.Participant:
        """A producing() block that is ended by a call, on behalf of another process."""
        return self._core.begin_producing(timeout)

    def collect_receipts(self) -> list[_core.Receipt]:
        """From now on, each read of this handle that removes something adds a receipt to this list. Keep it empty."""
        receipts: list[_core.Receipt] = []
        self._core.receipts = receipts
        return receipts

    def producer_lost(self) -> PeerLostError:
        """What a read would say of the producer that was lost first."""
        return messages.producer_lost(self.description.label, self.snapshot())

    def take_role(self) -> bool:
        """Tries to take the role lock, which one live handle at most has, until it detaches or dies.

        A forked child does not inherit it.
        """
        return files.try_lock(self._core.fd, _core.BYTE_ROLE)

    def is_role_taken(self) -> bool:
        """Whether another handle holds the role lock."""
        return files.is_locked(self._core.fd, _core.BYTE_ROLE)

    def watch_role(self, watcher: Callable[[bool, bool, float], None]) -> None:
        """While a call of this handle waits, `watcher` is called a few times a second, and may raise to end the call.

        It is told whether the role is taken, whether the stream is closed, and the seconds waited. It must not refer
        to this container, or that would never be collected.
        """

        def on_wait(core: _core.Handle, seconds: float) -> None:
            watcher(files.is_locked(core.fd, _core.BYTE_ROLE), core.shown(False)[2], seconds)

        self._handle.callbacks.on_wait = on_wait

    def take_turn(self, deadline: Deadline) -> _core.ByteLock | None:
        """Takes a lock that one thread of one process has at a time, or returns None at the deadline.

        It lasts until it is released or dropped, or its process dies.
        """
        for _ in files.pauses(deadline.left()):
            try:
                return _core.ByteLock(self._core.fd, _core.BYTE_TURN)
            except BlockingIOError:
                pass
        return None

    @contextlib.contextmanager
    def turn(self, timeout: float | None) -> Iterator[bool]:
        """Has that lock for a block. It yields False at the timeout."""
        lock = self.take_turn(Deadline(timeout))
        try:
            yield bool(lock)
        finally:
            if lock:
                lock.release()

    def add_to_counter(self, which: int) -> int:
        return self._core.add_to_counter(which, 0)

    def set_counter(self, which: int, value: int) -> None:
        """Sets a shared counter, which can be read without attaching. One process at a time may set it."""
        self._core.add_to_counter(which, value - self.add_to_counter(which))

    def snapshot(self) -> Snapshot:
        return Snapshot.of(self._core)

    def committed_bytes(self) -> int:
        """The memory that the container takes. Unlike stats(), this does none of the handle's maintenance."""
        return os.fstat(self._core.fd).st_blocks * 512

    def check(self) -> str | None:
        """What is damaged, or None."""
        return self._core.check()


def area_like(description: Description) -> StagingArea:
    """A new private StagingArea for the same elements, with no limits."""
    schema = Schema.from_json(description.schema)
    return StagingArea(schema.join(schema.dtypes), schema.declared_shapes())


class RoleWord:
    """An attribute of an Internals: the one number that the holder of the role lock shares with the other handles."""

    def __get__(self, internals: Internals, owner: type) -> int:
        return internals._core.role_word

    def __set__(self, internals: Internals, word: int) -> None:
        internals._core.role_word = word
