"""The few numbers that a supervisor and its workers share without a lock. Each has one writer at a time."""

from __future__ import annotations

import mmap
import os
import weakref
from typing import Any

from shmstage._base.memory_file import create_memory_file

NOT_STARTED, NO_TASK = -2, -1


class Status:
    """What each worker is doing. Workers append their stacks to its file, when they are asked for them.

    Attributes:
        tasks: By worker, the key of the task that it began last, or NOT_STARTED or NO_TASK.
        steps: By worker, how far it has got in that task.
        timed: By worker, a number that changes with each piece of work that has a time limit, and 0 between them.
        doomed: By worker, the key of a task for which its owner is about to kill it.
    """

    def __init__(self, fd: int, count: int) -> None:
        self.fd = fd
        weakref.finalize(self, os.close, fd).atexit = False
        self._words = memoryview(mmap.mmap(fd, 8 * (1 + 4 * count))).cast("q")
        self.tasks, self.steps, self.timed, self.doomed = (self._words[first::4] for first in (1, 2, 3, 4))

    @classmethod
    def create(cls, count: int) -> Status:
        fd = create_memory_file("shmstage-status")
        os.write(fd, bytes(8 * (1 + 4 * count)))
        return cls(fd, count)

    @property
    def least_wanted(self) -> int:
        """The smallest key of a task whose result is still wanted."""
        return self._words[0]

    @least_wanted.setter
    def least_wanted(self, key: int) -> None:
        self._words[0] = key

    def __reduce__(self) -> tuple[Any, ...]:
        from multiprocessing.reduction import DupFd

        return _inherit, (DupFd(self.fd), len(self.tasks))


def _inherit(descriptor: Any, count: int) -> Status:
    return Status(descriptor.detach(), count)
