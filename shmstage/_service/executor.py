"""ProcessPoolExecutor: the standard class's interface."""

import collections
import concurrent.futures
import functools
import itertools
import multiprocessing.util
import os
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ParamSpec, TypeVar

from shmstage._base.arguments import integer, refuse
from shmstage._service.pool import Job, Pool
from shmstage._workers.supervisor import can_start_workers

P = ParamSpec("P")
T = TypeVar("T")
MOST_WORKERS = 2000  # each takes one of a container's 2,048 slots

_pools: weakref.WeakSet[Pool] = weakref.WeakSet()
_is_exiting, _hooked_in = False, 0


def _finish_all() -> None:
    global _is_exiting
    _is_exiting, pools = True, list(_pools)
    for pool in pools:
        pool.close()
    for pool in pools:
        pool.join()


def _finish_at_exit(pool: Pool) -> None:
    """Has a pool finish its tasks at exit, before atexit handlers run and multiprocessing joins its children."""
    global _hooked_in
    _pools.add(pool)
    if _hooked_in != os.getpid():
        _hooked_in = os.getpid()
        multiprocessing.util.Finalize(None, _finish_all, exitpriority=100)


threading._register_atexit(_finish_all)  # type: ignore[attr-defined]


def _run_chunk(function: Callable[..., T], chunk: list[tuple[Any, ...]]) -> list[T]:
    return [function(*arguments) for arguments in chunk]


def _count(name: str, value: Any) -> int:
    """Checks a count. Like the standard class, it raises TypeError for what is no integer."""
    if not hasattr(value, "__index__"):
        raise TypeError(*refuse(name, value, "an integer").args)
    return integer(name, int(value), least=1)


class ProcessPoolExecutor(concurrent.futures.Executor):
    """`concurrent.futures.ProcessPoolExecutor` through shared memory. A dead worker is replaced.

    Only that worker's task fails, with an error that is both a BrokenProcessPool and a PeerLostError.

    Args:
        max_workers: How many processes. The default is one for each core that this process may use.
        mp_context: Of multiprocessing. The default is its default, or "spawn" with `max_tasks_per_child`.
        initializer: Is called in each worker as it starts. If it raises, the pool is broken.
        initargs: Its arguments.
        max_tasks_per_child: A worker is replaced after so many tasks. It excludes "fork".
        max_attempts: A task whose worker has died is run again, up to so many times in all.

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
    ) -> None:
        count = len(os.sched_getaffinity(0)) if max_workers is None else _count("max_workers", max_workers)
        self._max_workers = integer("max_workers", count, least=1, most=MOST_WORKERS)  # which dask and others read
        if mp_context is None:
            mp_context = multiprocessing.get_context(None if max_tasks_per_child is None else "spawn")
        if not hasattr(mp_context, "Process") or not can_start_workers(mp_context):
            raise refuse("mp_context", mp_context, 'one such as multiprocessing.get_context("spawn")')
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        if max_tasks_per_child is not None:
            max_tasks_per_child = _count("max_tasks_per_child", max_tasks_per_child)
            if mp_context.get_start_method() == "fork":
                raise refuse("mp_context", "fork", "another start method, since max_tasks_per_child is set")
        job = Job(initializer, tuple(initargs), max_tasks_per_child)
        self._new_pool = functools.partial(Pool, mp_context, count, job, max_attempts)
        self._pools: dict[int, Pool] = {}
        self._pool = self._own_pool()

    def _own_pool(self) -> Pool:
        """This process's pool. A forked child, such as a daemon or a web server's worker, gets one of its own."""
        pool = self._pools.setdefault(os.getpid(), self._new_pool())
        _finish_at_exit(pool)
        weakref.finalize(self, pool.close).atexit = False
        return pool

    @property
    def _processes(self) -> dict[int, Any]:
        """The workers, by pid. Programs use the standard class's attribute of this name to kill them."""
        return {child.pid: child.process for child in self._pool.supervisor.children}

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> "concurrent.futures.Future[T]":
        """Schedule `fn(*args, **kwargs)`. It never waits. What cannot be pickled fails only its own future."""
        if _is_exiting:
            raise RuntimeError("cannot schedule new futures after interpreter shutdown")
        if not self._pool.supervisor.is_ours() and not self._pool.is_closing:
            self._pool = self._own_pool()
        return self._pool.submit((fn, args, kwargs))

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
        size = _count("chunksize", chunksize)
        most = None if buffersize is None else _count("buffersize", buffersize)
        end, calls = None if timeout is None else time.monotonic() + timeout, zip(*iterables, strict=False)
        if size > 1:
            chunks = iter(lambda: list(itertools.islice(calls, size)), [])
            later: Iterator[Any] = (self.submit(_run_chunk, fn, chunk) for chunk in chunks)
        else:
            later = (self.submit(fn, *arguments) for arguments in calls)
        futures = collections.deque(itertools.islice(later, most))
        pool = self._pool

        def results(later: Iterator[Any]) -> Iterator[Any]:
            try:
                while futures:
                    futures[0].exception(None if end is None else end - time.monotonic())
                    futures.extend(() if pool.is_closing else itertools.islice(later, 1))
                    yield from futures.popleft().result() if size > 1 else (futures.popleft().result(),)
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
        if cancel_futures:
            self._pool.cancel_all()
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
