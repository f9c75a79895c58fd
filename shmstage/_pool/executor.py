"""ProcessPoolExecutor: the standard class's interface."""

import collections
import concurrent.futures
import functools
import itertools
import multiprocessing
import os
import signal
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ParamSpec, TypeVar

from shmstage._base.arguments import refuse
from shmstage._pool import arguments, pool, worker
from shmstage._pool.future import Future

P = ParamSpec("P")
T = TypeVar("T")


def _run_chunk(function: Callable[..., T], chunk: list[tuple[Any, ...]]) -> list[T]:
    return [function(*each) for each in chunk]


class ProcessPoolExecutor(concurrent.futures.ProcessPoolExecutor):
    """`concurrent.futures.ProcessPoolExecutor` through shared memory. A dead worker is replaced.

    Only that worker's task fails, with an error that is both a BrokenProcessPool and a PeerLostError.

    Args:
        max_workers: How many processes. The default is one for each core that this process may use.
        mp_context: Of multiprocessing. The default is its default, or "spawn" with `max_tasks_per_child`.
        initializer: Is called in each worker as it starts. If it raises, the pool is broken.
        initargs: Its arguments.
        max_tasks_per_child: A worker is replaced after so many tasks. It excludes "fork".
        max_attempts: A task whose worker has died is run again, up to so many times in all.
        task_timeout: A task that runs for more seconds than this fails with DeadlineExceededError, and its worker is
            replaced. A chunk is one task.

    Raises:
        ValueError: A count is below 1.
        TypeError: A count is no integer, or the initializer is no function.
    """

    __module__ = "shmstage"

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: Any = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        max_tasks_per_child: int | None = None,
        max_attempts: int = 1,
        task_timeout: float | None = None,
    ) -> None:
        self._max_workers = arguments.worker_count("max_workers", max_workers)  # which dask and others read
        if mp_context is None:
            mp_context = multiprocessing.get_context(None if max_tasks_per_child is None else "spawn")
        arguments.require_context("mp_context", mp_context, initializer)
        if max_tasks_per_child is not None:
            max_tasks_per_child = arguments.count("max_tasks_per_child", max_tasks_per_child)
            if mp_context.get_start_method() == "fork":
                raise refuse("mp_context", "fork", "another start method, since max_tasks_per_child is set")
        self._mp_context, limit = mp_context, arguments.time_limit(task_timeout)
        job = worker.Job(initializer, tuple(initargs), max_tasks_per_child, arguments.attempts(max_attempts))
        self._new_pool = functools.partial(pool.Pool, mp_context, self._max_workers, job, limit)
        self._pools: dict[int, pool.Pool] = {}
        self._pool = self._own_pool()

    def _own_pool(self) -> pool.Pool:
        """This process's pool. A forked child, such as a daemon or a web server's worker, gets one of its own."""
        own = self._pools.setdefault(os.getpid(), self._new_pool())
        weakref.finalize(self, own.close).atexit = False
        return own

    @property
    def _processes(self) -> dict[int, Any]:  # type: ignore[override]
        """The workers, by pid. Programs use the standard class's attribute of this name to kill them."""
        return (
            {child.pid: child.process for child in supervisor.children} if (supervisor := self._pool.supervisor) else {}
        )

    @property
    def _broken(self) -> str | bool:  # type: ignore[override]
        return self._pool.broken or False

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Schedule `fn(*args, **kwargs)`, whose arguments are pickled now. If that fails, so does only this future.

        The future also has `kill()`. This waits only while unfinished tasks hold over 1 GiB, or a sixteenth of memory.
        """
        if pool.is_exiting:
            raise RuntimeError("cannot schedule new futures after interpreter shutdown")
        if self._pool.owner != os.getpid() and not self._pool.is_closing:
            self._pool = self._own_pool()
        future: Future[T] = Future(self._pool)
        self._pool.submit(future, (fn, args, kwargs))
        return future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """Yield `fn`'s results in order. Each task has `chunksize` calls.

        All tasks are submitted at once, or with `buffersize` only so many more than have been yielded.
        """
        size = arguments.count("chunksize", chunksize)
        most = None if buffersize is None else arguments.count("buffersize", buffersize)
        end, calls = None if timeout is None else time.monotonic() + timeout, zip(*iterables, strict=False)
        if size > 1:
            chunks = iter(lambda: list(itertools.islice(calls, size)), [])
            later: Iterator[Any] = (self.submit(_run_chunk, fn, chunk) for chunk in chunks)
        else:
            later = (self.submit(fn, *each) for each in calls)
        futures = collections.deque(itertools.islice(later, most))
        own = self._pool

        def results(later: Iterator[Any]) -> Iterator[Any]:
            try:
                while futures:
                    futures[0].exception(None if end is None else end - time.monotonic())
                    futures.extend(() if own.is_closing else itertools.islice(later, 1))
                    chunk = collections.deque(futures.popleft().result() if size > 1 else [futures.popleft().result()])
                    while chunk:  # so that nothing here keeps a result that has been yielded
                        yield chunk.popleft()
                next(later, None)  # after a shutdown this raises if calls are left, rather than lose their results
            finally:
                for future in reversed(futures):
                    future.cancel()

        return results(later if most else iter(()))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks, and end the workers once they have done the rest. With `wait`, return only then.

        `cancel_futures` cancels the tasks that have not begun.
        """
        self._pool.close()
        for task in reversed(list(self._pool.pending.values())) if cancel_futures else ():
            if isinstance(task, Future):
                task.cancel()
        if wait:
            self._pool.join()

    def terminate_workers(self) -> None:
        """Send each worker SIGTERM, and shut down. Tasks that had not begun are cancelled, and the others fail."""
        self._stop(signal.SIGTERM)

    def kill_workers(self) -> None:
        """Send each worker SIGKILL, and shut down. Tasks that had not begun are cancelled, and the others fail."""
        self._stop(signal.SIGKILL)

    def _stop(self, number: signal.Signals) -> None:
        self.shutdown(wait=False, cancel_futures=True)
        self._pool.abort(f"its workers were sent {number.name}", number)
