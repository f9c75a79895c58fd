"""The iterators that a loader returns, each of which makes one pass over the data."""

from __future__ import annotations

import contextlib
import itertools
import sys
import time
from collections.abc import Callable
from typing import Any

from shmstage._adapters import work
from shmstage._base.errors import CancelledError, ResourceExhaustedError, warn_caller
from shmstage._loader import integrations
from shmstage._loader.batch.fetch import EmptyBatch, Exhausted, Tolerance
from shmstage._loader.batch.stream import Stream
from shmstage._loader.order import randomness
from shmstage._loader.order.cursors import Task
from shmstage._loader.order.position import Event, Pass, Phase
from shmstage._loader.order.sampling import rank_of_process
from shmstage._loader.order.schedule import Schedule
from shmstage._loader.plan import Plan
from shmstage._loader.stats import CacheWatch, Meter, add_batch
from shmstage._loader.workers.pool import Assignment, Pool
from shmstage._loader.workers.receiver import Result
from shmstage._loader.workers.recovery import Recovery, count_error
from shmstage._workers import activity
from shmstage._workers.failures import TimedOut, WorkerLost, summary_of
from shmstage._workers.supervisor import CHECK_SECONDS

SHARED_GENERATOR = (
    "the iterable dataset draws from a global random generator that the program also draws from, so those draws "
    "cannot be repeated. If they choose its samples, the resumed epoch repeats or misses some. Use workers, or give "
    "the dataset a generator of its own."
)


class PassIterator:
    """The iterator of one pass. `schedule` is None for an iterable dataset, and `pool` where there are no workers."""

    pool: Pool | None = None
    cache_watch: CacheWatch | None = None

    def __init__(self, plan: Plan, current: Pass, schedule: Schedule | None) -> None:
        self._plan, self._pass, self.schedule = plan, current, schedule
        self.stats = plan.new_stats()
        self._returned_at = 0.0
        self._ended: Exception | None = None
        self._activity = activity.Activity(f"loader of {type(plan.dataset).__name__}", plan.num_workers)

    def __iter__(self) -> PassIterator:
        return self

    def __len__(self) -> int:
        return self._plan.length()

    def __next__(self) -> Any:
        if self._ended:
            raise type(self._ended)(*self._ended.args)
        current, stats, called_at = self._pass, self.stats, time.monotonic()
        self._activity.numbers[activity.WAITING_SINCE] = called_at
        if not stats.batches:
            current.on(Event.ASK)
            current.is_read_ahead = integrations.reads_ahead()
        try:
            while not self.schedule and current.cursor.to_discard:
                current.cursor = current.cursor._replace(to_discard=current.cursor.to_discard - 1)
                self._next_batch()
            batch = self._next_with_samples()
        except Exhausted:
            current.on(Event.END)
            self.end(StopIteration())
            raise StopIteration from None
        finally:
            shown = self._activity.numbers
            shown[activity.WAITING_SINCE] = 0
        now = time.monotonic()
        shown[activity.WAITED] += now - called_at
        shown[activity.DONE] += 1
        if stats.batches:
            stats.training_seconds += called_at - self._returned_at
            stats.waited_seconds += now - called_at
        else:
            stats.first_batch_seconds += now - called_at
        stats.batches += 1
        if stats.cache_hits or stats.cache_misses:
            stats.cache_bytes = self._plan.cache_bytes()
        if self.cache_watch:
            self.cache_watch.note(stats, self._plan.dataset, self._plan.batch_size or 1)
        self._returned_at = now
        return batch

    def _next_with_samples(self) -> Any:
        while True:
            try:
                return self._next_batch()
            except EmptyBatch:
                if max(rank_of_process()[1], self._plan.samplers.ranks) > 1:
                    raise ResourceExhaustedError(
                        "no sample of this batch is left. Skipping it would put this rank a step behind the others, "
                        "and hang them. Mend those samples, or use larger batches."
                    ) from None

    def _next_batch(self) -> Any:
        raise NotImplementedError

    def end(self, reason: Exception) -> None:
        """Ends the pass. From now on, next() raises `reason`."""
        self._ended = self._ended or reason
        self._activity.close()


class _InProcessIterator(PassIterator):
    _task: Task | None = None  # the latest, of a map-style dataset

    def __init__(self, plan: Plan, current: Pass, schedule: Schedule | None) -> None:
        super().__init__(plan, current, schedule)
        self._fetcher = plan.fetcher()

    def _next_batch(self) -> Any:
        collate = self._fetcher.collate
        collate.seconds, meter = 0.0, Meter()
        try:
            batch = self._load()
        except StopIteration as error:  # it would end the caller's loop without a word
            raise RuntimeError("the dataset or collate_fn raised StopIteration for a sample") from error
        add_batch(self.stats, self._task, meter.costs(collate.seconds), work.take())
        return self._plan.pinning.pin(batch) if self._plan.pinning else batch

    def _load(self) -> Any:
        raise NotImplementedError


class IndexedIterator(_InProcessIterator):
    """Loads a map-style dataset in this process."""

    schedule: Schedule

    def _load(self) -> Any:
        if (task := self.schedule.next_task()) is None:
            raise Exhausted
        self._task, seed, options = task, task.seed, self._plan.options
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
        self._pass.deliver(self._pass.cursor.after(task))
        for index, error in tolerance.errors if tolerance else ():
            count_error(self.stats, self._plan.options, index, error, summary_of(error))


class StreamIterator(_InProcessIterator):
    """Iterates a dataset in this process, where it shares the global generators with the program."""

    def __init__(self, plan: Plan, current: Pass, *, resumable: bool) -> None:
        super().__init__(plan, current, None)
        self._stream = Stream(self._fetcher, resumable=resumable, in_worker=False)
        (state,), draws = current.cursor.states, current.draws
        if not current.cursor.delivered:
            draws.global_random = randomness.global_states() if resumable else None
            self._stream.begin(state if current.phase is Phase.RESUMED else None)
            return
        with randomness.borrowed(randomness.restore_globals, draws.global_random or {}):
            start = randomness.global_states()
            self._stream.begin(state)
            end = randomness.global_states()
        was_replayed, at_save = state and not state.saved, draws.random_now or {}
        if was_replayed and any(end[name] != at_save.get(name) for name in randomness.changed(start, end)):
            warn_caller(SHARED_GENERATOR)
        elif self._stream.warning:
            warn_caller(self._stream.warning)

    def _load(self) -> Any:
        current = self._pass
        try:
            batch = self._stream.fetch()
        except Exhausted:
            current.cursor = current.cursor.after_end(0, self._stream.state)
            raise
        except Exception:
            current.deliver(current.cursor.after(0, self._stream.state))
            raise
        current.deliver(current.cursor.after(0, self._stream.state))
        return batch


class ParallelIterator(PassIterator):
    """Takes batches from workers. As in torch, each makes room for one more task, which its sampler draws just then."""

    pool: Pool

    def __init__(self, plan: Plan, current: Pass, schedule: Schedule | None, pool: Pool) -> None:
        super().__init__(plan, current, schedule)
        self.pool, self._recovery = pool, Recovery(pool, plan.options, self.stats)
        self._turns = itertools.cycle(range(plan.num_workers))
        try:
            for slot in range(plan.prefetch_factor * plan.num_workers):
                self._submit(0 if schedule else (current.cursor.next_worker + slot) % plan.num_workers)
        except BaseException:
            self.end(StopIteration())
            raise

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # by then the workers have been stopped, and modules may be gone
            self.end(StopIteration())

    def end(self, reason: Exception) -> None:
        if not self._ended:
            super().end(reason)
            if self._plan.persistent_workers:
                self.pool.forget_pass()
            else:
                self.pool.stop()

    def _submit(self, stream_worker: int) -> None:
        if self.schedule:
            if task := self.schedule.next_task():
                self.pool.submit(task, next(self._turns))
        elif stream_worker not in self._pass.cursor.ends:
            self.pool.submit(Task(0), stream_worker)

    def _next_batch(self) -> Any:
        current = self._pass
        while True:
            if not self.pool.pending:
                raise Exhausted
            try:
                (task, inbox), (_, batch, note, _, costs) = self._await_result()
            except (KeyboardInterrupt, WorkerLost) as error:
                self.pool.kill()
                self.end(CancelledError(f"this epoch was ended by {type(error).__name__}. Iterate the loader anew."))
                raise
            if note.warning:
                warn_caller(note.warning)
            if not note.exhausted:
                break
            if not self.schedule:
                current.cursor = current.cursor.after_end(inbox, note.stream_state)
        self._submit(inbox)
        current.deliver(current.cursor.after(task) if self.schedule else current.cursor.after(inbox, note.stream_state))
        add_batch(self.stats, task if self.schedule else None, costs, note.work)
        for index, failure, summary in note.left_out:
            count_error(self.stats, self._plan.options, index, failure.error(), summary)
        if note.failure or note.is_empty:
            raise note.failure.error() if note.failure else EmptyBatch
        return batch

    def _await_result(self) -> tuple[Assignment, Result]:
        plan, now = self._plan, time.monotonic()
        began, end = now, now + (plan.timeout or float("inf"))
        while True:
            self._recovery.check(now, now - began, () if self.schedule else self._pass.cursor.ends)
            if found := self.pool.take(plan.in_order, float(min(CHECK_SECONDS, end - now))):
                return found
            if (now := time.monotonic()) >= end:
                doing = ", ".join(map(self._recovery.describe, range(plan.num_workers)))
                raise TimedOut(f"DataLoader timed out after {plan.timeout:g} seconds. It has {doing}.")
