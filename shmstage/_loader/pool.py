"""The workers as the caller's process sees them: handing out tasks, and replacing the dead."""

import contextlib
import itertools
import os
import threading
import time
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmstage._containers.map import MapStagingArea
from shmstage._containers.objects import Queue
from shmstage._errors import DeadlineExceededError
from shmstage._loader import worker
from shmstage._loader.fetch import Task


def _stop(owner: int, processes: list[Any], containers: list[Any], producing: contextlib.ExitStack) -> None:
    if owner != os.getpid():
        return
    producing.close()
    for container in containers:
        container.unlink()
    end = time.monotonic() + worker.TIME_TO_EXIT
    for process in processes:
        process.join(max(end - time.monotonic(), 0))
        process.kill()
        process.join()
        process.close()


class Pool:
    """Tasks and results are keyed by a number that only grows, so none is taken for a later epoch's."""

    def __init__(self, job: worker.Job, context: Any, memory_limit: int | None) -> None:
        self.job, self._context = job, context
        # Each copy of an iterable dataset has its own stream; otherwise any free worker takes the next task.
        self._tasks = [Queue() for _ in range(job.num_workers if job.fetcher.iterable else 1)]
        self._results = MapStagingArea("uint8", (-1,), ordered=True, memory_limit=memory_limit)
        self._board = context.RawArray("q", [0] + [worker.NO_TASK] * job.num_workers)
        self._owner = os.getpid()
        self._keys = itertools.count()
        self._epoch = 0
        self.pending: dict[int, tuple[Task, int]] = {}
        """By key, in order: the task, and its queue."""
        self.processes: list[Any] = []
        producing = contextlib.ExitStack()
        for tasks in self._tasks:
            producing.enter_context(tasks.producing())
        self.stop = weakref.finalize(self, _stop, self._owner, self.processes, [*self._tasks, self._results], producing)
        for number in range(job.num_workers):
            self.processes.append(self._start(number))

    def _start(self, number: int) -> Any:
        channels = worker.Channels(self._tasks[number % len(self._tasks)], self._results)
        # The kernel can end a worker with us only if our main thread is its parent.
        direct = (
            threading.current_thread() is threading.main_thread() and self._context.get_start_method() != "forkserver"
        )
        arguments = self.job, number, channels, self._board, self._owner if direct else None
        process = self._context.Process(target=worker.run, args=arguments, daemon=True)
        process.start()
        return process

    def submit(self, task: Task, lane: int) -> None:
        key = next(self._keys)
        self.pending[key] = task, lane % len(self._tasks)
        self._send(key)

    def _send(self, key: int) -> None:
        task, lane = self.pending[key]
        self._tasks[lane].put((key, self._epoch, task.indices, task.seed))

    def take(self, in_order: bool, timeout: float) -> tuple[Task, int, NDArray[np.uint8]] | None:
        """A finished task, its queue and its record."""
        try:
            key, record = self._results.get(next(iter(self.pending)) if in_order else None, timeout=timeout)
        except DeadlineExceededError:
            return None
        if (entry := self.pending.pop(key, None)) is None:  # done twice, or for an earlier epoch
            return None
        self._board[0] = next(iter(self.pending), key + 1)
        return *entry, record

    def is_running(self) -> bool:
        """A forked child has a copy of the pool, but none of its workers."""
        return self.stop.alive and self._owner == os.getpid()

    def kill(self) -> None:
        if self.is_running():
            for process in self.processes:
                process.kill()
        self.stop()

    def forget_epoch(self) -> None:
        if not self.is_running():
            return
        self.pending.clear()
        self._epoch += 1
        self._board[0] = next(self._keys)
        for container in (*self._tasks, self._results):
            container.clear()

    def dead(self) -> list[int]:
        return [number for number, process in enumerate(self.processes) if not process.is_alive()]

    def task_of(self, number: int) -> Task | None:
        """What a worker had begun, and has not finished."""
        key = self._board[1 + number]
        return self.pending[key][0] if key in self.pending and not self._is_done(key) else None

    def _is_done(self, key: int) -> bool:
        try:
            self._results.peek(key, timeout=0)
        except DeadlineExceededError:
            return False
        return True

    def replace(self, number: int) -> None:
        """It may have died between taking a task and saying so. So all that nobody has is queued anew, in order."""
        self._board[1 + number] = worker.NO_TASK
        self._tasks[0].clear()
        begun = set(self._board[1:])
        for key in self.pending:
            if key not in begun and not self._is_done(key):
                self._send(key)
        # Only now, or it might take a later task, and wait for room that only the lost one can make.
        dead, self.processes[number] = self.processes[number], self._start(number)
        dead.close()
