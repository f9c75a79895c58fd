"""A backend for joblib, and so for scikit-learn's `n_jobs=`. It needs the `joblib` extra.

shmstage.joblib.register()
with joblib.parallel_config(backend="shmstage"):
    GridSearchCV(model, grid, n_jobs=8).fit(X, y)
"""

import os
import threading
from collections.abc import Callable
from typing import Any

import joblib
from joblib._parallel_backends import AutoBatchingMixin, FallbackToBackend, LokyBackend, SequentialBackend
from joblib.externals.loky.backend import get_context

from shmstage._pool import arguments, pool, worker
from shmstage._pool.future import Future

__all__ = ["register"]

_lock = threading.Lock()
_reused: tuple[Any, pool.Pool] | None = None  # with the settings that it was made for


class _Context:
    """Starts workers as loky does: new interpreters with these variables, which do not import the main module."""

    def __init__(self, variables: dict[str, str]) -> None:
        self._variables = variables

    def get_start_method(self) -> str:
        return "loky"

    def Process(self, **options: Any) -> Any:
        return get_context("loky").Process(**options, env=self._variables)


class _Backend(AutoBatchingMixin, joblib.ParallelBackendBase):  # type: ignore[misc]
    """It takes from loky's backend the counting of jobs, the batching, the nesting and the limits on threads."""

    supports_retrieve_callback = supports_inner_max_num_threads = True
    effective_n_jobs = LokyBackend.effective_n_jobs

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
        self._settings = os.getpid(), arguments.worker_count("n_jobs", count), variables, job, limit
        self.parallel, self._futures = parallel, set[Future[Any]]()
        return count

    def _pool(self) -> pool.Pool:
        """The pool of the last call, if that fits. One that is replaced ends once it has done its tasks."""
        global _reused
        with _lock:
            if not _reused or not _is_same(_reused[0], self._settings) or _reused[1].broken or _reused[1].is_closing:
                if _reused:
                    _reused[1].close()
                _, count, variables, job, limit = self._settings
                _reused = self._settings, pool.Pool(_Context(variables), count, job, limit)
            return _reused[1]

    def submit(self, func: Callable[[], Any], callback: Callable[[Any], object] | None = None) -> Future[Any]:
        future: Future[Any] = Future(workers := self._pool())
        workers.start(all_workers=True)
        workers.submit(future, (func, (), {}))
        self._futures.add(future)
        future.add_done_callback(self._futures.discard)
        if callback:
            future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, future: Future[Any]) -> Any:
        return future.result()

    def stop_call(self) -> None:
        if _reused and _reused[1].shared:
            _reused[1].shared.latest = []

    def terminate(self) -> None:
        self.reset_batch_stats()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        """Ends this call's tasks. Those of other calls, and the idle workers, go on."""
        for end in (Future.cancel, Future.kill):
            for future in self._futures.copy():
                end(future)


def _is_same(first: Any, second: Any) -> bool:
    """Whether two pools' settings are equal. An initializer's arguments may be arrays, which cannot say."""
    try:
        return bool(first == second)
    except ValueError:
        return False


def register() -> None:
    """Make "shmstage" the name of a backend, for `joblib.parallel_config` and `joblib.Parallel`.

    Like loky, it takes lambdas and closures, reuses its workers, and limits their threads. A large array that many
    tasks take is sent once. `parallel_config` also takes `max_attempts` and `task_timeout` for it.
    """
    joblib.register_parallel_backend("shmstage", _Backend)
