"""What one epoch puts up with: samples that raise, and workers that die or hang."""

import collections
import warnings
from typing import Any

from shmstage._errors import add_note
from shmstage._loader.failures import WorkerLost
from shmstage._loader.fetch import NO_SAMPLE, show_indices
from shmstage._loader.options import Options
from shmstage._loader.pool import Pool
from shmstage._loader.stats import LoaderStats

CHECK_SECONDS = 0.1
STRIKES = 2  # deaths in one sample, after which it is left out


def count_error(stats: LoaderStats, options: Options, index: Any, error: BaseException, summary: str) -> None:
    """Warns that a sample has been left out, or raises its error if that is one too many."""
    if stats.errors >= options.max_errors:
        add_note(error, f"The loader's max_errors={options.max_errors} is used up.")
        raise error
    stats.errors += 1
    warnings.warn(
        f"sample {show_indices(index)} is left out of its batch ({stats.errors} of max_errors={options.max_errors}): "
        f"{summary}",
        RuntimeWarning,
        stacklevel=5,
    )


class Overseer:
    """Replaces the workers that have died, and kills those that hang."""

    def __init__(self, pool: Pool, options: Options, stats: LoaderStats, dry_workers: set[int]) -> None:
        self._pool, self._options, self._stats, self._dry_workers = pool, options, stats, dry_workers
        self._checked_at = 0.0
        self._loads: dict[int, tuple[int, float]] = {}  # by worker: which of its loads it is in, and for how long
        self._hung: set[int] = set()
        self._strikes: dict[int, collections.Counter[int]] = {}  # by the key of a task, and the place in its batch
        self._excused_deaths = 0  # by samples that have been left out for them

    def check(self, now: float) -> None:
        if (elapsed := now - self._checked_at) < CHECK_SECONDS:
            return
        self._checked_at = now
        for number in self._pool.dead():
            self._recover(number)
        if self._options.worker_timeout:
            # It counts only the time that it has watched, or stopping the whole job would make every worker seem hung.
            self._kill_the_hung(min(elapsed, 2 * CHECK_SECONDS), self._options.worker_timeout)

    def _kill_the_hung(self, elapsed: float, timeout: float) -> None:
        for number, child in enumerate(self._pool.children):
            load, (last_load, seconds) = self._pool.load_of(number), self._loads.get(number, (0, 0.0))
            seconds = seconds + elapsed if load and load == last_load else 0.0
            self._loads[number] = load, seconds
            if seconds > timeout:
                self._hung.add(number)
                child.kill()

    def describe(self, number: int) -> str:
        task = self._pool.task_of(number)
        loading = f" loading samples {show_indices(task.indices)}" if task and not self._pool.job.stream else ""
        return f"worker {number} (pid {self._pool.children[number].pid}){loading}"

    def _recover(self, number: int) -> None:
        pool, options = self._pool, self._options
        child, hung = pool.children[number], f"took longer than worker_timeout={options.worker_timeout or 0:g} s"
        death = f"loader {self.describe(number)} {hung if number in self._hung else child.fate()}"
        self._hung.discard(number)
        if not pool.has_started(number) and child.process.exitcode == 1:
            raise WorkerLost(
                f"{death} as it started, and printed why. Under spawn and forkserver it imports the main module, "
                'whose work must stand under `if __name__ == "__main__":`.',
                child.pid,
            )
        if pool.job.stream:
            if number in self._dry_workers:
                return
            raise WorkerLost(f"{death}. Its place in an iterable dataset is lost with it.", child.pid)
        if options.max_errors and pool.task_of(number):
            self._blame_its_sample(number, death)
        if self._stats.restarts - self._excused_deaths - self._suspects() >= options.max_restarts:
            raise WorkerLost(
                f"{death}, and max_restarts={options.max_restarts} is used up. Try it with num_workers=0.", child.pid
            )
        self._stats.restarts += 1
        self._loads.pop(number, None)
        pool.replace(number)
        warnings.warn(f"{death}. It has been replaced, and its batch is redone.", RuntimeWarning, stacklevel=6)

    def _suspects(self) -> int:
        """Deaths that may yet turn out to be a sample's doing, and so do not count towards max_restarts for now."""
        open_strikes = sum(strikes.total() for key, strikes in self._strikes.items() if key in self._pool.pending)
        return min(open_strikes, STRIKES * (self._options.max_errors - self._stats.errors))

    def _blame_its_sample(self, number: int, death: str) -> None:
        """A death inside __getitems__ is in no known sample. It is excused with the one that is next left out."""
        key, place = self._pool.whereabouts(number)
        task, strikes = self._pool.pending[key].task, self._strikes.setdefault(key, collections.Counter())
        strikes[place] += 1
        left_out = task.left_out
        if place != NO_SAMPLE and strikes[place] >= STRIKES:
            index = list(task.indices)[place]
            cause = f"it has ended its worker twice. Lastly, {death}."
            error = WorkerLost(f"sample {show_indices(index)}: {cause}", self._pool.children[number].pid)
            count_error(self._stats, self._options, index, error, cause)
            self._excused_deaths += strikes.pop(place) + strikes.pop(NO_SAMPLE, 0)
            left_out += (place,)
        self._pool.amend(key, task._replace(left_out=left_out, one_by_one=True))
