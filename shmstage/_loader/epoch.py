"""One pass over the data: the iterator that a loader returns."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import time
import warnings
from typing import Any

from shmstage._errors import CancelledError
from shmstage._loader import frameworks, randomness
from shmstage._loader.failures import TimedOut, WorkerLost
from shmstage._loader.fetch import Exhausted, Task, show_indices
from shmstage._loader.pool import Assignment, Pool
from shmstage._loader.receiver import Result
from shmstage._loader.schedule import Schedule
from shmstage._loader.settings import Settings
from shmstage._loader.state import Position
from shmstage._loader.stream import Stream

WORKER_CHECK_SECONDS = 0.1
NOTICEABLE_SHARE = 0.1
SHARED_GENERATOR = (
    "the iterable dataset draws from a global random generator that the program also draws from, so those draws "
    "cannot be repeated. If they choose its samples, the resumed epoch repeats or misses some. Use workers, or give "
    "the dataset a generator of its own."
)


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
    """`schedule` is None for an iterable dataset, and `pool` where there are no workers."""

    pool: Pool | None = None

    def __init__(self, settings: Settings, position: Position, schedule: Schedule | None) -> None:
        self._settings, self._position, self.schedule = settings, position, schedule
        self.stats = LoaderStats()
        self._returned_at = 0.0
        self._ended: Exception | None = None

    def __iter__(self) -> Epoch:
        return self

    def __len__(self) -> int:
        return self._settings.length()

    def __next__(self) -> Any:
        if self._ended:
            raise type(self._ended)(*self._ended.args)
        position, stats, called_at = self._position, self.stats, time.monotonic()
        if not position.asked:
            position.asked, position.read_ahead = True, frameworks.lightning_reads_ahead()
        try:
            while position.to_discard:
                position.to_discard -= 1
                self._next_batch()
            batch = self._next_batch()
        except Exhausted:
            position.passed = True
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
        raise NotImplementedError

    def end(self, reason: Exception) -> None:
        """From now on, next() raises `reason`."""
        self._ended = self._ended or reason


class _InProcessEpoch(Epoch):
    def _next_batch(self) -> Any:
        try:
            batch = self._load()
        except StopIteration as error:  # it would end the caller's loop without a word
            raise RuntimeError("the dataset or collate_fn raised StopIteration for a sample") from error
        return self._settings.pinning.pin(batch) if self._settings.pinning else batch

    def _load(self) -> Any:
        raise NotImplementedError


class IndexedEpoch(_InProcessEpoch):
    """Of a map-style dataset, with no workers."""

    schedule: Schedule

    def __init__(self, settings: Settings, position: Position, schedule: Schedule) -> None:
        super().__init__(settings, position, schedule)
        self._fetcher = settings.fetcher()

    def _load(self) -> Any:
        if (task := self.schedule.next_task()) is None:
            raise Exhausted
        seed = task.seed
        try:
            with contextlib.nullcontext() if seed is None else randomness.borrowed(randomness.seed_for_dataset, seed):
                # A copy, lest a dataset that sorts its list change the checksum.
                batch = self._fetcher.fetch(task.indices.copy() if task.checksum is None else task.indices)
        except Exception:
            self._position.deliver(task)
            raise
        self._position.deliver(task)
        return batch


class StreamedEpoch(_InProcessEpoch):
    """Of an iterable dataset, with no workers. It shares the global generators with the program."""

    def __init__(self, settings: Settings, position: Position, *, resumed: bool, resumable: bool) -> None:
        super().__init__(settings, position, None)
        self._stream = Stream(settings.fetcher(), resumable=resumable, in_worker=False)
        (place,) = position.places
        if not position.delivered:
            position.global_random = randomness.global_states() if resumable else None
            self._stream.begin(place if resumed else None)
            return
        with randomness.borrowed(randomness.restore_globals, position.global_random or {}):
            start = randomness.global_states()
            self._stream.begin(place)
            end = randomness.global_states()
        counted, at_save = place and not place.saved, position.random_now or {}
        if counted and any(end[name] != at_save.get(name) for name in randomness.changed(start, end)):
            warnings.warn(SHARED_GENERATOR, RuntimeWarning, stacklevel=4)
        elif self._stream.warning:
            warnings.warn(self._stream.warning, RuntimeWarning, stacklevel=4)

    def _load(self) -> Any:
        try:
            batch = self._stream.fetch()
        except Exhausted:
            self._position.next_places[0] = self._stream.place
            raise
        except Exception:
            self._position.deliver_from_stream(0, self._stream.place)
            raise
        self._position.deliver_from_stream(0, self._stream.place)
        return batch


class ParallelEpoch(Epoch):
    """As in torch, each batch that is delivered makes room for one more task, which its sampler draws just then."""

    pool: Pool

    def __init__(self, settings: Settings, position: Position, schedule: Schedule | None, pool: Pool) -> None:
        super().__init__(settings, position, schedule)
        self.pool, num_workers = pool, pool.job.num_workers
        self._next_check = 0.0
        self._dry_workers: set[int] = set()
        self._turns = itertools.cycle(range(num_workers))
        try:
            for slot in range(settings.prefetch_factor * num_workers):
                self._submit((position.next_worker + slot) % num_workers)
        except BaseException:
            self.end(StopIteration())
            raise

    def __del__(self) -> None:
        self.end(StopIteration())

    def end(self, reason: Exception) -> None:
        if not self._ended:
            super().end(reason)
            if self._settings.persistent_workers:
                self.pool.forget_epoch()
            else:
                self.pool.stop()

    def _submit(self, stream_worker: int) -> None:
        if self.schedule:
            if task := self.schedule.next_task():
                self.pool.submit(task, next(self._turns))
        elif stream_worker not in self._dry_workers:
            self.pool.submit(Task(0), stream_worker)

    def _next_batch(self) -> Any:
        while True:
            if not self.pool.pending:
                raise Exhausted
            try:
                (task, inbox), (_, batch, note, _) = self._await_result()
            except (KeyboardInterrupt, WorkerLost) as error:
                cause = CancelledError(f"this epoch was ended by {type(error).__name__}. Iterate the loader anew.")
                self.pool.kill()
                self.end(cause)
                raise
            if note.warning:
                warnings.warn(note.warning, RuntimeWarning, stacklevel=3)
            if not note.exhausted:
                break
            if inbox not in self._dry_workers and note.place:
                self._position.next_places[inbox] = note.place
            self._dry_workers.add(inbox)
        self._submit(inbox)
        if self.schedule:
            self._position.deliver(task)
        else:
            self._position.deliver_from_stream(inbox, note.place)
        if note.failure:
            raise note.failure.error()
        return batch

    def _await_result(self) -> tuple[Assignment, Result]:
        settings, now = self._settings, time.monotonic()
        end = now + (settings.timeout or float("inf"))
        while True:
            if now >= self._next_check:
                for number in self.pool.dead():
                    self._recover(number)
                self._next_check = now + WORKER_CHECK_SECONDS
            if found := self.pool.take(settings.in_order, float(min(WORKER_CHECK_SECONDS, end - now))):
                return found
            if (now := time.monotonic()) >= end:
                doing = ", ".join(map(self._describe, range(self.pool.job.num_workers)))
                raise TimedOut(f"DataLoader timed out after {settings.timeout:g} seconds. It has {doing}.")

    def _describe(self, number: int) -> str:
        task = self.pool.task_of(number)
        loading = f" loading samples {show_indices(task.indices)}" if task and self.schedule else ""
        return f"worker {number} (pid {self.pool.children[number].pid}){loading}"

    def _recover(self, number: int) -> None:
        child, limit = self.pool.children[number], self._settings.options.max_restarts
        death = f"loader {self._describe(number)} {child.fate()}"
        if not self.pool.has_started(number) and child.process.exitcode == 1:
            raise WorkerLost(
                f"{death} as it started, and printed why. Under spawn and forkserver it imports the main module, "
                'whose work must stand under `if __name__ == "__main__":`.',
                child.pid,
            )
        if not self.schedule:
            if number in self._dry_workers:
                return
            raise WorkerLost(f"{death}. Its place in an iterable dataset is lost with it.", child.pid)
        if self.stats.restarts >= limit:
            raise WorkerLost(f"{death}, and max_restarts={limit} is used up. Try it with num_workers=0.", child.pid)
        self.stats.restarts += 1
        self.pool.replace(number)
        warnings.warn(f"{death}. It has been replaced, and its batch is redone.", RuntimeWarning, stacklevel=5)
