"""The thread that sends the tasks of Pool's maps, as the workers get through them.

It reads the program's iterables, which may block, so it is apart from the pool's own thread.
"""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any

from shmstage._pool.pool import Pool
from shmstage._pool.results import UNREAD_RESULTS, AsyncResult, Part, Results

AHEAD_TASKS, AHEAD_BYTES = 1024, 16 << 20  # that are sent and unfinished, beyond two tasks for each worker


class _Map:
    def __init__(self, result: AsyncResult[Any] | Results[Any], function: Callable[..., Any], arguments: Iterator[Any]):
        self.result, self.function, self.arguments, self.count = result, function, arguments, 0


class Feeder:
    """Sends one map after another. One whose reader has fallen behind is set aside meanwhile."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._queue: queue.SimpleQueue[_Map | None] = queue.SimpleQueue()
        self._set_aside: set[_Map] = set()
        self.thread = threading.Thread(target=self._run, name="shmstage-feeder", daemon=True)
        self.thread.start()

    def add(
        self, result: AsyncResult[Any] | Results[Any], function: Callable[..., Any], arguments: Iterator[Any]
    ) -> None:
        self._queue.put(_Map(result, function, arguments))

    def close(self) -> None:
        """Has the thread send all that is left, and then close the pool."""
        self._queue.put(None)

    def _run(self) -> None:
        try:
            while job := self._queue.get():
                self._send(job, may_pause=True)
                del job
            while self._set_aside:
                self._send(self._set_aside.pop(), may_pause=False)
        finally:
            self._pool.close()

    def _pauses(self, job: _Map, result: Results[Any]) -> bool:
        """Sets a map aside until its reader has caught up, unless that has just happened."""
        self._set_aside.add(job)
        result.on_reading = lambda: self._queue.put(job)
        return len(result.ready) >= UNREAD_RESULTS // 2

    def _send(self, job: _Map, *, may_pause: bool) -> None:
        self._set_aside.discard(job)
        pool, result = self._pool, job.result
        iterator = result if isinstance(result, Results) else None
        while True:
            pool.wait_for_room(AHEAD_TASKS, AHEAD_BYTES)
            is_behind = may_pause and iterator and iterator.is_being_read and len(iterator.ready) > UNREAD_RESULTS
            if is_behind and iterator and not pool.broken and self._pauses(job, iterator):
                return
            part = Part(result, index := job.count)
            try:
                if (arguments := next(job.arguments, None)) is None:
                    break
                job.count += 1
                pool.submit(part, (job.function, arguments, {}))
            except Exception as error:  # the iterable has raised, or the pool is broken
                job.count = index + 1
                job.arguments = iter(())
                part.settle(None, error)
        result.set_length(job.count)
