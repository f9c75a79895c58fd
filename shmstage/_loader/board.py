"""The few numbers that a loader and its workers share without a lock. Each has one writer at a time."""

from __future__ import annotations

import mmap
import os
import weakref
from typing import Any

from shmstage._memory_file import create_memory_file

NOT_STARTED, NO_TASK = -2, -1


class Board:
    """
    Attributes:
        latest: By worker, the key of the task that it began last.
        places: Likewise, where in that task's batch it is, if the loader has max_errors.
        loads: Likewise, a number that changes with each load that worker_timeout is to time, and 0 between them.
    """

    def __init__(self, fd: int) -> None:
        self._fd = fd
        weakref.finalize(self, os.close, fd).atexit = False
        self._words = memoryview(mmap.mmap(fd, 0)).cast("q")
        self.latest, self.places, self.loads = (self._words[first::3] for first in (1, 2, 3))

    @classmethod
    def create(cls, num_workers: int) -> Board:
        fd = create_memory_file("shmstage-board")
        os.ftruncate(fd, 8 * (1 + 3 * num_workers))
        return cls(fd)

    @property
    def least_wanted(self) -> int:
        """Nobody will come for the result of a smaller key."""
        return self._words[0]

    @least_wanted.setter
    def least_wanted(self, key: int) -> None:
        self._words[0] = key

    def __reduce__(self) -> tuple[Any, ...]:
        from multiprocessing.reduction import DupFd

        return _inherit, (DupFd(self._fd),)


def _inherit(descriptor: Any) -> Board:
    return Board(descriptor.detach())
