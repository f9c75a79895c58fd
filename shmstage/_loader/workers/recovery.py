"""What one pass puts up with: samples that raise, and workers that die or hang."""

import collections
from collections.abc import Container
from typing import Any

from shmstage._base.errors import add_note, warn_caller
from shmstage._loader.batch.fetch import NO_SAMPLE, show_indices
from shmstage._loader.options import Options
from shmstage._loader.order.cursors import NEXT_BATCH
from shmstage._loader.stats import LoaderStats
from shmstage._loader.workers.pool import Pool
from shmstage._workers.failures import WorkerLost
from shmstage._workers.supervisor import Death

STRIKES = 2  # deaths in one sample, after which it is left out
SILENT_SECONDS = 60.0  # of waiting for one batch, after which its worker's stack is shown


def count_error(stats: LoaderStats, options: Options, index: Any, error: BaseException, summary: str) -> None:
    """Warns that a sample has been left out, or raises its error if that is one too many."""
    if stats.errors >= options.max_errors:
        add_note(error, f"The loader's max_errors={options.max_errors} is used up.")
        raise error
    stats.errors += 1
    count = f"{stats.errors} of max_errors={options.max_errors}"
    warn_caller(f"sample {show_indices(index)} is left out of its batch ({count}): {summary}")


class Recovery:
    """Decides whether a dead worker is replaced, and whether one of its samples is to blame."""

    def __init__(self, pool: Pool, options: Options, stats: LoaderStats) -> None:
        self._pool, self._options, self._stats = pool, options, stats
        self._strikes: dict[int, collections.Counter[int]] = {}  # by the key of a task, and the position in its batch
        self._excused_deaths = 0  # by samples that have been left out for them
        self._has_shown_stack = False

    def check(self, now: float, waited: float, run_out: Container[int]) -> None:
        """Deals with workers that have died or hang. `run_out` has the workers whose iterable dataset has ended."""
        for death in self._pool.supervisor.deaths(now, self._options.worker_timeout):
            if death.number not in run_out:
                self._recover(death)
        if waited > SILENT_SECONDS and not self._has_shown_stack:
            self._show_stack(self._pool.awaited_worker())

    def describe(self, number: int) -> str:
        task = self._pool.task_of(number)
        loading = f" loading samples {show_indices(task.indices)}" if task and task is not NEXT_BATCH else ""
        return f"worker {number} (pid {self._pool.supervisor.children[number].pid}){loading}"

    def _show_stack(self, number: int) -> None:
        self._has_shown_stack, supervisor = True, self._pool.supervisor
        hint = (
            "It was forked from a process with threads, after which JAX, or a video that has been decoded from, hangs. "
            'If so, open such things in the worker, or pass multiprocessing_context="spawn".'
        )
        warn_caller(
            f"the loader has waited {SILENT_SECONDS:g} s for {self.describe(number)}, and goes on waiting.\n"
            + supervisor.stack_of(number)
            + hint * supervisor.has_forked_beside_threads
        )

    def _recover(self, death: Death) -> None:
        pool, options = self._pool, self._options
        cause = death.cause or f"took longer than worker_timeout={options.worker_timeout:g} s"
        text = f"loader {self.describe(death.number)} {cause}"
        if death.failed_to_start:
            raise WorkerLost(
                f"{text} as it started, and printed why. Under spawn and forkserver it imports the main module, "
                'whose work must stand under `if __name__ == "__main__":`.',
                death.pid,
            )
        if pool.job.stream:
            raise WorkerLost(f"{text}. Its place in an iterable dataset is lost with it.", death.pid)
        if options.max_errors and pool.task_of(death.number):
            self._blame_its_sample(death, text)
        if self._stats.restarts - self._excused_deaths - self._suspects() >= options.max_restarts:
            raise WorkerLost(
                f"{text}, and max_restarts={options.max_restarts} is used up. Try it with num_workers=0.", death.pid
            )
        self._stats.restarts += 1
        pool.replace(death.number)
        warn_caller(f"{text}. It has been replaced, and its batch is redone.")

    def _suspects(self) -> int:
        """How many deaths may yet turn out to be a sample's doing, and so do not count towards max_restarts for now."""
        open_strikes = sum(strikes.total() for key, strikes in self._strikes.items() if key in self._pool.pending)
        return min(open_strikes, STRIKES * (self._options.max_errors - self._stats.errors))

    def _blame_its_sample(self, death: Death, text: str) -> None:
        """Blames a death on the sample that was being loaded.

        A death inside __getitems__ has no one sample. It is excused once some sample of that batch is left out.
        """
        status, pending = self._pool.supervisor.status, self._pool.pending
        key, position = status.tasks[death.number], status.steps[death.number]
        task, strikes = pending[key].task, self._strikes.setdefault(key, collections.Counter())
        strikes[position] += 1
        left_out = task.left_out
        if position != NO_SAMPLE and strikes[position] >= STRIKES:
            index, cause = list(task.indices)[position], f"it has ended its worker twice. Lastly, {text}."
            error = WorkerLost(f"sample {show_indices(index)}: {cause}", death.pid)
            count_error(self._stats, self._options, index, error, cause)
            self._excused_deaths += strikes.pop(position) + strikes.pop(NO_SAMPLE, 0)
            left_out += (position,)
        self._pool.redo_one_by_one(key, left_out)
