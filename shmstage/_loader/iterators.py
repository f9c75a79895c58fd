"""The iterators that a loader returns, each of which makes one pass over the data."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import Any

from shmstage._adapters import work
from shmstage._base.errors import CancelledError, ResourceExhaustedError, warn_caller
from shmstage._loader import integrations
from shmstage._loader.batch.fetch import EmptyBatch, Exhausted
from shmstage._loader.order.cursors import NEXT_BATCH
from shmstage._loader.order.position import Pass
from shmstage._loader.order.sampling import rank_of_process
from shmstage._loader.order.schedule import Schedule
from shmstage._loader.plan import Plan
from shmstage._loader.stats import CacheWatch, Meter, add_batch
from shmstage._loader.workers.pool import Assignment, Pool
from shmstage._loader.workers.receiver import Result
from shmstage._loader.workers.recovery import Recovery, count_error
from shmstage._workers import activity
from shmstage._workers.failures import TimedOut, WorkerLost
from shmstage._workers.supervisor import CHECK_SECONDS


class PassIterator:
    """The iterator of one pass. `pool` is None where there are no workers."""

    pool: Pool | None = None
    cache_watch: CacheWatch | None = None

    def __init__(self, plan: Plan, current: Pass, schedule: Schedule) -> None:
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
            current.note_first_request(is_read_ahead=integrations.reads_ahead())
        try:
            while current.cursor.to_discard:
                current.note_discard()
                self._next_batch()
            batch = self._next_with_samples()
        except Exhausted:
            current.note_end()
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


class InProcessIterator(PassIterator):
    """Loads each batch in this process."""

    _task = NEXT_BATCH  # the latest

    def __init__(self, plan: Plan, current: Pass, schedule: Schedule) -> None:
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


class ParallelIterator(PassIterator):
    """Takes batches from workers. As in torch, each makes room for one more task, which its sampler draws just then."""

    pool: Pool

    def __init__(self, plan: Plan, current: Pass, schedule: Schedule, pool: Pool) -> None:
        super().__init__(plan, current, schedule)
        self.pool, self._recovery = pool, Recovery(pool, plan.options, self.stats)
        try:
            for slot in range(plan.prefetch_factor * plan.num_workers):
                self._submit((current.cursor.next_worker + slot) % plan.num_workers)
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

    def _submit(self, after_worker: int) -> None:
        if following := self.schedule.next_for(after_worker):
            self.pool.submit(*following)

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
            current.run_out(inbox, note.stream_state)
        self._submit(inbox)
        current.deliver(task, inbox, note.stream_state)
        add_batch(self.stats, task, costs, note.work)
        for index, failure, summary in note.left_out:
            count_error(self.stats, self._plan.options, index, failure.error(), summary)
        if note.failure or note.is_empty:
            raise note.failure.error() if note.failure else EmptyBatch
        return batch

    def _await_result(self) -> tuple[Assignment, Result]:
        plan, now = self._plan, time.monotonic()
        began, end = now, now + (plan.timeout or float("inf"))
        while True:
            self._recovery.check(now, now - began, self._pass.cursor.ends)
            if found := self.pool.take(plan.in_order, float(min(CHECK_SECONDS, end - now))):
                return found
            if (now := time.monotonic()) >= end:
                doing = ", ".join(map(self._recovery.describe, range(plan.num_workers)))
                raise TimedOut(f"DataLoader timed out after {plan.timeout:g} seconds. It has {doing}.")
