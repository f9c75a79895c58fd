"""One pass over the data: the iterator that a loader returns."""

from __future__ import annotations

import contextlib
import dataclasses
import reprlib
import time
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from shmstage._errors import CancelledError
from shmstage._loader import randomness, records
from shmstage._loader.failures import Failure, TimedOut, WorkerLost
from shmstage._loader.fetch import Exhausted, Fetcher, Task
from shmstage._loader.pool import Pool
from shmstage._loader.records import Outcome
from shmstage._loader.state import Position
from shmstage._process import fate

if TYPE_CHECKING:
    from shmstage._loader.loader import Loader

WORKER_CHECK_SECONDS = 0.1
NOTICEABLE_SHARE = 0.1


@dataclasses.dataclass
class LoaderStats:
    """The latest epoch so far."""

    batches: int = 0
    first_batch_seconds: float = 0.0
    waited_seconds: float = 0.0  # inside next(), after the first batch
    training_seconds: float = 0.0  # between calls of next()
    restarts: int = 0

    @property
    def waited_for_data(self) -> bool:
        """Whether more than a tenth of the time went on waiting."""
        return self.waited_seconds > NOTICEABLE_SHARE * (self.waited_seconds + self.training_seconds)


class Epoch:
    """Loads in the caller's process."""

    def __init__(self, loader: Loader[Any], position: Position, tasks: Iterator[Task], fetcher: Fetcher) -> None:
        self._loader, self._position, self._tasks, self._fetcher = loader, position, tasks, fetcher
        self.stats = LoaderStats()
        self._returned_at = 0.0
        self._ended: Exception | None = None

    def __iter__(self) -> Epoch:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if self._ended:
            raise type(self._ended)(*self._ended.args)
        stats, called_at = self.stats, time.monotonic()
        try:
            batch = self._loader._finished(self._next_batch())
        except Exhausted:
            self._loader._passed(self._position)
            self.end(StopIteration())
            raise StopIteration from None
        now = time.monotonic()
        if stats.batches:
            stats.training_seconds += called_at - self._returned_at
            stats.waited_seconds += now - called_at
        else:
            stats.first_batch_seconds = now - called_at
        stats.batches += 1
        self._returned_at = now
        return batch

    def _next_batch(self) -> Any:
        if (task := next(self._tasks, None)) is None:
            raise Exhausted
        try:
            with contextlib.nullcontext() if task.seed is None else randomness.borrowed(task.seed):
                batch = self._fetcher.fetch(task.indices)
        except StopIteration as error:
            raise RuntimeError("the dataset raised StopIteration for a sample") from error
        except Exception:
            self._position.deliver(task.number, task.indices)
            raise
        self._position.deliver(task.number, task.indices)
        return batch

    def end(self, reason: Exception) -> None:
        """From now on, next() raises `reason`."""
        self._ended = self._ended or reason


class ParallelEpoch(Epoch):
    def __init__(self, loader: Loader[Any], position: Position, tasks: Iterator[Task], pool: Pool) -> None:
        super().__init__(loader, position, tasks, pool.job.fetcher)
        self._pool = pool
        self._next_check = 0.0
        self._dry_lanes: set[int] = set()
        for slot in range((loader.prefetch_factor or 1) * loader.num_workers):
            self._submit(slot % loader.num_workers)

    def __del__(self) -> None:
        self.end(StopIteration())

    def end(self, reason: Exception) -> None:
        if not self._ended:
            super().end(reason)
            if self._loader.persistent_workers:
                self._pool.forget_epoch()
            else:
                self._pool.stop()

    def _submit(self, lane: int) -> None:
        if lane not in self._dry_lanes and (task := next(self._tasks, None)):
            self._pool.submit(task, lane)

    def _next_batch(self) -> Any:
        outcome = Outcome.EXHAUSTED.value
        while outcome == Outcome.EXHAUSTED:
            if not self._pool.pending:
                raise Exhausted
            try:
                task, lane, record = self._await_record()
            except (KeyboardInterrupt, WorkerLost) as error:
                cause = CancelledError(f"this epoch was ended by {type(error).__name__}. Iterate the loader anew.")
                self._pool.kill()
                self.end(cause)
                raise
            try:
                outcome, value = records.read(record)
            except Exception as error:
                outcome, value = Outcome.FAILURE, Failure.of(error, "unpickling a batch")
            if outcome == Outcome.EXHAUSTED:
                self._dry_lanes.add(lane)
            self._submit(lane)
        if not self._fetcher.iterable:
            self._position.deliver(task.number, task.indices)
        if outcome == Outcome.FAILURE:
            raise value.error()
        return value

    def _await_record(self) -> tuple[Task, int, Any]:
        loader, now = self._loader, time.monotonic()
        end = now + (loader.timeout or float("inf"))
        while True:
            if now >= self._next_check:
                for number in self._pool.dead():
                    self._recover(number)
                self._next_check = now + WORKER_CHECK_SECONDS
            if found := self._pool.take(loader.in_order, min(WORKER_CHECK_SECONDS, end - now)):
                return found
            if (now := time.monotonic()) >= end:
                doing = ", ".join(map(self._describe, range(loader.num_workers)))
                raise TimedOut(f"the loader timed out after {loader.timeout:g} seconds. It has {doing}.")

    def _describe(self, number: int) -> str:
        task = self._pool.task_of(number)
        shown = reprlib.Repr()
        shown.maxlist = shown.maxtuple = 1024
        loading = f" loading samples {shown.repr(task.indices)}" if task and not self._fetcher.iterable else ""
        return f"worker {number} (pid {self._pool.processes[number].pid}){loading}"

    def _recover(self, number: int) -> None:
        process, limit = self._pool.processes[number], self._loader.max_restarts
        death = f"loader {self._describe(number)} {fate(process.exitcode)}"
        if self._fetcher.iterable:
            if number in self._dry_lanes:
                return
            raise WorkerLost(f"{death}. Its place in an iterable dataset is lost with it.", process.pid)
        if self.stats.restarts >= limit:
            raise WorkerLost(f"{death}, and max_restarts={limit} is used up. Try it with num_workers=0.", process.pid)
        self.stats.restarts += 1
        self._pool.replace(number)
        warnings.warn(f"{death}. It has been replaced, and its batch is redone.", RuntimeWarning, stacklevel=5)
