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
Map = tuple[AsyncResult[Any] | Results[Any], Callable[..., Any], Iterator[Any]]


class Feeder:
    """Sends one map after another. It pauses in the last one while that one's reader has fallen behind."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._maps: queue.SimpleQueue[Map | None] = queue.SimpleQueue()
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()  # unlike an Event, it is safe in a signal handler
        self.thread = threading.Thread(target=self._run, name="shmstage-feeder", daemon=True)
        self.thread.start()

    def add(self, job: Map | None) -> None:
        self._maps.put(job)
        self._wake()

    def close(self) -> None:
        """Has the thread send all that is left, and then close the pool."""
        self.add(None)

    def _wake(self) -> None:
        if self._wakes.empty():
            self._wakes.put(None)

    def _run(self) -> None:
        try:
            while job := self._maps.get():
                self._send(*job)
                del job
        finally:
            self._pool.close()

    def _wait_for_reader(self, results: Results[Any]) -> None:
        """Waits until few results are unread, or until there is another map, which may be their reader."""
        results.on_reading = self._wake
        while len(results.ready) >= UNREAD_RESULTS // 2 and self._maps.empty():
            self._wakes.get()
        results.on_reading = None

    def _send(
        self, result: AsyncResult[Any] | Results[Any], function: Callable[..., Any], calls: Iterator[Any]
    ) -> None:
        pool, count = self._pool, 0
        while True:
            pool.wait_for_room(AHEAD_TASKS, AHEAD_BYTES)
            if type(result) is Results and result.is_being_read and len(result.ready) > UNREAD_RESULTS:
                self._wait_for_reader(result)
            part = Part(result, count)
            try:
                if (arguments := next(calls, None)) is None:
                    break
                pool.submit(part, (function, arguments, {}))
            except BaseException as error:  # the iterable has raised, or the pool is broken
                calls = iter(())
                part.settle(None, error)
            count += 1
        result.set_length(count)
