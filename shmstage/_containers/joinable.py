"""JoinableQueue: multiprocessing's, except that `join` does not wait for ever for a reader that has died."""

from __future__ import annotations

import fcntl
import os
import threading
import time
from typing import Any, NoReturn

from shmstage import _core
from shmstage._base.arguments import seconds
from shmstage._base.errors import DeadlineExceededError, InvalidArgumentError, PeerLostError
from shmstage._broker import files, handle, kinds
from shmstage._broker.info import Snapshot
from shmstage._containers.aio import async_method
from shmstage._containers.item_type import Item
from shmstage._containers.objects import AioObjects, Queue

DONE = 0  # the counter of task_done calls
WORKING_BYTE = _core.FIRST_KEY_BYTE  # is locked, shared, by each handle that has got more than it has marked as done
LOST_SECONDS = 1.0  # for a reader to get from its element to that lock


class JoinableQueue(Queue[Item], kind=kinds.JOINABLE_QUEUE):
    """A Queue whose `join` waits until `task_done` has been called for every object.

    Args:
        maxsize: How many objects it holds before `put` blocks. 0 or less is no limit.
        **options: Such as `shared_name` and `memory_limit`. `Container` explains them.
    """

    _kind = kinds.JOINABLE_QUEUE

    def _adopt(self, opened: handle.Handle) -> None:
        super()._adopt(opened)
        self._reader = _Reader()

    def __getstate__(self) -> Any:
        return {name: value for name, value in vars(self).items() if name != "_reader"}

    def _count(self, change: int) -> None:
        if self._reader.pid != os.getpid():
            self._reader = _Reader()
        with (reader := self._reader).lock:
            was_working, reader.unfinished = bool(reader.unfinished), max(reader.unfinished + change, 0)
            if was_working != bool(reader.unfinished):
                files.try_lock(self._core.fd, WORKING_BYTE, fcntl.F_UNLCK if was_working else fcntl.F_RDLCK)

    def _take(self, block: bool = True, timeout: float | None = None) -> Any:
        arrays = super()._take(block, timeout)
        self._count(1)
        return arrays

    def _lease_as(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise InvalidArgumentError(
            "a JoinableQueue has no leases, since an object that came back would be counted twice. Use a Queue."
        )

    def task_done(self) -> None:
        """Say that one object has been dealt with.

        Raises:
            ValueError: It is called more often than there have been objects.
        """
        if (done := self._core.add_to_counter(DONE, 1)) > self._reader.objects_taken:
            seen = Snapshot.of(self._core, brief=True)
            self._reader.objects_taken = seen.total_out
            if done > seen.total_out + seen.size:
                self._core.add_to_counter(DONE, -1)
                raise InvalidArgumentError("task_done() called too many times")
        self._count(-1)

    def join(self, timeout: float | None = None) -> None:
        """Wait until every object that has been put, and not dropped by `clear`, is done.

        Raises:
            PeerLostError: An object is not done, and no living reader has one. Its reader has died or left.
        """
        label, working_at, last_done = self._handle.description.label, time.monotonic(), 0
        for _ in files.pauses(None if timeout is None else seconds("timeout", timeout)):
            self.size()  # which raises once it is unlinked
            done, seen = self._core.add_to_counter(DONE, 0), Snapshot.of(self._core, brief=True)
            if done >= seen.total_out + seen.size:
                return
            is_ours = self._reader.pid == os.getpid() and self._reader.unfinished
            is_in_hand = is_ours or files.is_locked(self._core.fd, WORKING_BYTE) or done != last_done
            last_done = done
            if is_in_hand or seen.total_out <= done:
                working_at = time.monotonic()
            elif time.monotonic() - working_at > LOST_SECONDS:
                raise PeerLostError(
                    f"{label}: {seen.total_out - done} objects will never be done, as their reader has "
                    "died or left before its task_done(). To have another reader get them instead, lease from a Queue."
                )
        raise DeadlineExceededError(f"{label}: timed out waiting for task_done().")

    @property
    def aio(self) -> AioObjects[Item]:
        """This object's blocking methods, as coroutines."""
        return _AioJoinable(self)


class _Reader:
    """One process's use of a handle."""

    def __init__(self) -> None:
        self.pid, self.lock = os.getpid(), threading.RLock()
        self.unfinished = self.objects_taken = 0


class _AioJoinable(AioObjects[Item]):
    _take = async_method(JoinableQueue._take)
    _lease_as = async_method(JoinableQueue._lease_as)
