"""One pass over the data: the iterator that a loader returns."""

from __future__ import annotations

import contextlib
import itertools
import time
import warnings
from typing import Any

from shmstage._errors import CancelledError
from shmstage._loader import frameworks, randomness
from shmstage._loader.failures import TimedOut, WorkerLost, summary_of
from shmstage._loader.fetch import Exhausted, Fetcher, Task, Tolerance
from shmstage._loader.overseer import CHECK_SECONDS, Overseer, count_error
from shmstage._loader.pool import Assignment, Pool
from shmstage._loader.receiver import Result
from shmstage._loader.schedule import Schedule
from shmstage._loader.settings import Settings
from shmstage._loader.state import Position
from shmstage._loader.stats import LoaderStats, Times, add_batch
from shmstage._loader.stream import Stream

SHARED_GENERATOR = (
    "the iterable dataset draws from a global random generator that the program also draws from, so those draws "
    "cannot be repeated. If they choose its samples, the resumed epoch repeats or misses some. Use workers, or give "
    "the dataset a generator of its own."
)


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
    _fetcher: Fetcher
    _task: Task | None = None  # the latest, of a map-style dataset

    def _next_batch(self) -> Any:
        collate = self._fetcher.collate
        collate.seconds, start = 0.0, time.monotonic()
        try:
            batch = self._load()
        except StopIteration as error:  # it would end the caller's loop without a word
            raise RuntimeError("the dataset or collate_fn raised StopIteration for a sample") from error
        add_batch(self.stats, self._task, Times(time.monotonic() - start - collate.seconds, collate.seconds))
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
        self._task, seed, options = task, task.seed, self._settings.options
        tolerance = Tolerance(options.max_errors - self.stats.errors) if options.max_errors else None
        try:
            with contextlib.nullcontext() if seed is None else randomness.borrowed(randomness.seed_for_dataset, seed):
                # A copy, lest a dataset that sorts its list change the checksum.
                batch = self._fetcher.fetch(task.indices.copy() if task.checksum is None else task.indices, tolerance)
        except Exception:
            self._account_for(task, tolerance)
            raise
        self._account_for(task, tolerance)
        return batch

    def _account_for(self, task: Task, tolerance: Tolerance | None) -> None:
        self._position.deliver(task)
        for index, error in tolerance.errors if tolerance else ():
            count_error(self.stats, self._settings.options, index, error, summary_of(error))


class StreamedEpoch(_InProcessEpoch):
    """Of an iterable dataset, with no workers. It shares the global generators with the program."""

    def __init__(self, settings: Settings, position: Position, *, resumed: bool, resumable: bool) -> None:
        super().__init__(settings, position, None)
        self._fetcher = settings.fetcher()
        self._stream = Stream(self._fetcher, resumable=resumable, in_worker=False)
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
        self._dry_workers: set[int] = set()
        self._overseer = Overseer(pool, settings.options, self.stats, self._dry_workers)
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
                (task, inbox), (_, batch, note, _, times) = self._await_result()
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
        add_batch(self.stats, task if self.schedule else None, times)
        for index, failure, summary in note.left_out:
            count_error(self.stats, self._settings.options, index, failure.error(), summary)
        if note.failure:
            raise note.failure.error()
        return batch

    def _await_result(self) -> tuple[Assignment, Result]:
        settings, now = self._settings, time.monotonic()
        end = now + (settings.timeout or float("inf"))
        while True:
            self._overseer.check(now)
            if found := self.pool.take(settings.in_order, float(min(CHECK_SECONDS, end - now))):
                return found
            if (now := time.monotonic()) >= end:
                doing = ", ".join(map(self._overseer.describe, range(self.pool.job.num_workers)))
                raise TimedOut(f"DataLoader timed out after {settings.timeout:g} seconds. It has {doing}.")
