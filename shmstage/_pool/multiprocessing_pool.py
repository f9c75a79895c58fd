"""Pool: the interface of multiprocessing's."""

from __future__ import annotations

import itertools
import multiprocessing
import multiprocessing.pool
import multiprocessing.util
import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from shmstage._pool import arguments, pool, worker
from shmstage._pool.feeder import Feeder
from shmstage._pool.results import AsyncResult, Callback, Part, Results

S = TypeVar("S")
T = TypeVar("T")


def _map(function: Callable[[Any], T], chunk: tuple[Any, ...]) -> list[T]:
    return [function(item) for item in chunk]  # `map` would take a StopIteration of the function for the end


def _starmap(function: Callable[..., T], chunk: tuple[Any, ...]) -> list[T]:
    return [function(*items) for items in chunk]


def _chunks(function: Any, iterable: Iterable[Any], size: int) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    items = iter(iterable)
    while chunk := tuple(itertools.islice(items, size)):
        yield function, chunk


def _terminate(inner: pool.Pool, feeder: Feeder) -> None:
    inner.is_terminated = True
    inner.abort("it has been terminated", signal.SIGTERM)
    feeder.close()
    if threading.current_thread() is not feeder.thread:
        inner.join()


class Pool(multiprocessing.pool.Pool):
    """`multiprocessing.Pool` through shared memory. A dead worker is replaced, and its task fails with PeerLostError.

    Args:
        processes: How many. The default is one for each core that this process may use.
        initializer: Is called in each worker as it starts. If it raises, every task fails.
        initargs: Its arguments.
        maxtasksperchild: A worker is replaced after so many tasks.
        context: Of multiprocessing. The default is its default.
        max_attempts: A task whose worker has died is run again, up to so many times in all.
        task_timeout: A task that runs for more seconds than this fails with DeadlineExceededError, and its worker is
            replaced. A chunk is one task.

    Raises:
        ValueError: A count is below 1.
        TypeError: A count is no integer, or the initializer is no function.
    """

    __module__ = "shmstage"
    _state = "INIT"

    def __init__(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
        context: Any = None,
        *,
        max_attempts: int = 1,
        task_timeout: float | None = None,
    ) -> None:
        self._processes = arguments.worker_count("processes", processes)
        if maxtasksperchild is not None and (not isinstance(maxtasksperchild, int) or maxtasksperchild < 1):
            raise ValueError("maxtasksperchild must be a positive int or None")
        self._ctx = context or multiprocessing.get_context()
        arguments.require_context("context", self._ctx, initializer)
        job = worker.Job(initializer, tuple(initargs), maxtasksperchild, arguments.attempts(max_attempts), Exception)
        self._inner = pool.Pool(self._ctx, self._processes, job, arguments.time_limit(task_timeout), daemon=True)
        try:
            self._inner.start(all_workers=True)
            self._feeder = Feeder(self._inner)
            self._terminate = multiprocessing.util.Finalize(
                self, _terminate, (self._inner, self._feeder), exitpriority=15
            )
        except BaseException:
            self._inner.abort("it could not be started")
            raise
        self._state = "RUN"

    def __del__(self, warn: Callable[..., None] = warnings.warn) -> None:
        if self._state == "RUN":
            warn(f"unclosed running multiprocessing pool {self!r}", ResourceWarning, source=self)

    def __repr__(self) -> str:
        return f"<shmstage.Pool state={self._state} pool_size={len(self._pool)}>"

    @property
    def _pool(self) -> list[Any]:
        """The workers. Programs use the standard class's attribute of this name to count or kill them."""
        return [child.process for child in supervisor.children] if (supervisor := self._inner.supervisor) else []

    def _check_running(self) -> None:
        if self._state != "RUN":
            raise ValueError("Pool not running")
        if self._inner.owner != os.getpid():
            raise ValueError("this Pool belongs to another process, from which this one was forked. Make a new one.")

    def apply_async(
        self,
        func: Callable[..., T],
        args: Iterable[Any] = (),
        kwds: Mapping[str, Any] = {},
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> AsyncResult[T]:
        """Schedule `func(*args, **kwds)`, whose arguments are pickled now."""
        self._check_running()
        result: AsyncResult[T] = AsyncResult(self, callback, error_callback)
        self._inner.submit(Part(result, 0), (func, args, kwds))
        return result

    def _map_async(
        self,
        func: Callable[..., Any],
        iterable: Any,
        mapper: Any,
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> AsyncResult[Any]:
        """What the standard class's `map`, `starmap` and their asynchronous forms call."""
        self._check_running()
        items = iterable if hasattr(iterable, "__len__") and type(iterable) is not list else list(iterable)
        result: AsyncResult[Any] = AsyncResult(self, callback, error_callback, is_map=True)
        if not len(items):
            result.set_length(0)
            return result
        size = -(-len(items) // (4 * self._processes)) if chunksize is None else arguments.count("chunksize", chunksize)
        self._feeder.add((result, _starmap if mapper.__name__ == "starmapstar" else _map, _chunks(func, items, size)))
        return result

    def _imap(self, function: Callable[[S], T], iterable: Iterable[S], chunksize: int, *, is_ordered: bool) -> Any:
        self._check_running()
        size, results = arguments.count("chunksize", chunksize), Results[Any](self, is_ordered)
        if size > 1:
            self._feeder.add((results, _map, _chunks(function, iterable, size)))
            return (item for chunk in results for item in chunk)
        self._feeder.add((results, function, (item for items in [iterable] for item in zip(items, strict=True))))
        return results

    def imap(self, func: Callable[[S], T], iterable: Iterable[S], chunksize: int | None = 1) -> Results[T]:
        """Yield `func`'s results in order. The iterable is read in a thread, as the tasks get done."""
        return self._imap(func, iterable, chunksize, is_ordered=True)  # type: ignore[arg-type, no-any-return]

    def imap_unordered(self, func: Callable[[S], T], iterable: Iterable[S], chunksize: int | None = 1) -> Results[T]:
        """Like `imap`, but yield the results as they come."""
        return self._imap(func, iterable, chunksize, is_ordered=False)  # type: ignore[arg-type, no-any-return]

    def close(self) -> None:
        """Take no more tasks, and end the workers once they have done the rest."""
        if self._state == "RUN":
            self._state = "CLOSE"
        self._feeder.close()

    def terminate(self) -> None:
        """Send each worker SIGTERM, and wait for it. Unfinished tasks fail, with no callback."""
        self._state = "TERMINATE"
        _terminate(self._inner, self._feeder)
        self._terminate.cancel()

    def join(self) -> None:
        """Wait for the workers to end, after `close` or `terminate`."""
        if self._state == "RUN":
            raise ValueError("Pool is still running")
        self._feeder.close()  # in case Ctrl-C has cut `close` short
        self._inner.join()
        if not self._inner.is_terminated and threading.current_thread() is not self._inner.thread:
            self._feeder.thread.join()
