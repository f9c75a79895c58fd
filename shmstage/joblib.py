"""A backend for joblib, and so for scikit-learn's `n_jobs=`. It needs the `joblib` extra.

Call `register()`, and then work inside `with joblib.parallel_config(backend="shmstage"):`.
"""

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

import joblib
from joblib._parallel_backends import AutoBatchingMixin, FallbackToBackend, LokyBackend, SequentialBackend
from joblib.externals.loky.backend import get_context

from shmstage._pool import arguments, joblib_arrays, messages, pool, worker
from shmstage._pool.future import Future

__all__ = ["register"]


class _Workers:
    """A pool, which ends once no call uses it and another has taken its place as the one to reuse."""

    def __init__(self, settings: tuple[Any, ...]) -> None:
        _, count, variables, job, limit, pickler = self.settings = settings
        self.pool = pool.Pool(_Context(variables), count, job, limit, pickler=pickler)
        weakref.finalize(self, self.pool.close).atexit = False

    def fits(self, settings: tuple[Any, ...]) -> bool:
        try:
            return bool(settings == self.settings) and not self.pool.broken and not self.pool.is_closing
        except ValueError:  # an initializer's arguments are arrays, which cannot say whether they are equal
            return False


_reused: _Workers | None = None


class _Context:
    """Starts workers as loky does: new interpreters with these variables, which do not import the main module."""

    def __init__(self, variables: dict[str, str]) -> None:
        self._variables = variables

    def get_start_method(self) -> str:
        return "loky"

    def Process(self, **options: Any) -> Any:
        return get_context("loky").Process(**options, env=self._variables)


class _Backend(AutoBatchingMixin, joblib.ParallelBackendBase):  # type: ignore[misc]
    """It takes from loky's backend the counting of jobs, the batching, the nesting and the limits on threads.

    All calls under one `parallel_config` share an instance, so its state is kept for each `Parallel`.
    """

    supports_retrieve_callback = supports_inner_max_num_threads = True
    effective_n_jobs = LokyBackend.effective_n_jobs

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._settings: weakref.WeakKeyDictionary[Any, tuple[Any, ...]] = weakref.WeakKeyDictionary()
        self._workers: dict[Any, _Workers] = {}
        self._futures: dict[Any, Any] = {}
        self._hashed: dict[Any, tuple[pool.Pool, messages.Hashed]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        options = {"nesting_level": self.nesting_level, "inner_max_num_threads": self.inner_max_num_threads}
        return functools.partial(_Backend, **options, **self.backend_kwargs), ()

    def configure(
        self, n_jobs: Any = 1, parallel: Any = None, prefer: Any = None, require: Any = None, **given: Any
    ) -> int:
        if (count := int(self.effective_n_jobs(n_jobs))) == 1:
            raise FallbackToBackend(SequentialBackend(nesting_level=self.nesting_level))
        options = given | self.backend_kwargs
        job = worker.Job(
            options.get("initializer"),
            tuple(options.get("initargs", ())),
            max_attempts=arguments.attempts(options.get("max_attempts", 1)),
            by_value=True,
        )
        variables, limit = self._prepare_worker_env(n_jobs=count), arguments.time_limit(options.get("task_timeout"))
        pickler = joblib_arrays.pickler(options.get("max_nbytes") if options.get("mmap_mode") == "r" else None)
        self._settings[parallel] = os.getpid(), arguments.worker_count("n_jobs", count), variables, job, limit, pickler
        self.parallel = parallel
        return count

    def _pool_of(self, parallel: Any) -> pool.Pool:
        """This call's pool. It is that of the last call, if that fits."""
        global _reused
        settings, workers = self._settings[parallel], self._workers.get(parallel, _reused)
        if not workers or not workers.fits(settings):
            workers = _reused = _Workers(settings)
        self._workers[parallel] = workers
        return workers.pool

    def submit(self, func: Callable[[], Any], callback: Callable[[Any], object] | None = None) -> Future[Any]:
        parallel = getattr(callback, "parallel", self.parallel)
        future: Future[Any] = Future(workers := self._pool_of(parallel))
        workers.start(all_workers=True)
        # joblib draws several batches from the program's iterable at once. One reading of an array serves them all.
        owner, hashed = self._hashed.pop(parallel, (None, {}))
        if owner is not workers:
            hashed = {}
        workers.submit(future, (func, (), {}), hashed)
        if not parallel._ready_batches.empty():
            self._hashed[parallel] = workers, hashed
        self._futures[future] = parallel
        future.add_done_callback(self._futures.pop)
        if callback:
            future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, future: Future[Any]) -> Any:
        return future.result()

    def stop_call(self) -> None:
        self._hashed.clear()
        for parallel in self._workers.copy():
            if not parallel._running and (workers := self._workers.pop(parallel, None)) and workers.pool.shared:
                workers.pool.shared.latest = []

    def terminate(self) -> None:
        self.reset_batch_stats()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        """Ends the tasks of the call that has failed. Those of other calls, and the idle workers, go on."""
        for end in (Future.cancel, Future.kill):
            for future, parallel in self._futures.copy().items():
                if parallel._aborting:
                    end(future)


def register() -> None:
    """Make "shmstage" the name of a backend, for `joblib.parallel_config` and `joblib.Parallel`.

    Like loky, it takes lambdas and closures, reuses its workers, and limits their threads. A large array that many
    tasks take is sent once. `parallel_config` also takes `max_attempts` and `task_timeout` for it.
    """
    joblib.register_parallel_backend("shmstage", _Backend)
