"""A map-style dataset: its plan, and its iterator where there are no workers."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from shmstage._loader.batch.fetch import Exhausted, Tolerance
from shmstage._loader.batch.threads import loads_whole_batches
from shmstage._loader.iterators import InProcessIterator
from shmstage._loader.order import randomness, schedule
from shmstage._loader.order.cursors import IndexCursor, Task
from shmstage._loader.order.draws import Draws
from shmstage._loader.order.position import Pass, Rules
from shmstage._loader.order.schedule import IndexSchedule
from shmstage._loader.plan import Plan
from shmstage._loader.workers.recovery import count_error
from shmstage._workers.failures import summary_of


class IndexedPlan(Plan):
    stream = False

    @property
    def rank(self) -> int:
        return self.samplers.rank

    @property
    def rules(self) -> Rules:
        return Rules(
            first_cursor=IndexCursor(),
            keeps_seed=self.persistent_workers and self.options.seed is None,
            draw_to_end=functools.partial(schedule.draw_to_end, self.samplers, self.options.seed),
        )

    def compared(self) -> dict[str, Any]:
        length = len(self.dataset) if hasattr(self.dataset, "__len__") else None
        return super().compared() | {"dataset length": length, "number of ranks": self.samplers.ranks}

    def length(self) -> int:
        return len(self.source)

    def is_finished(self, saved: Pass) -> bool:
        with contextlib.suppress(TypeError, NotImplementedError):  # the sampler has no length
            return bool(saved.cursor.finished or saved.cursor.delivered >= self.length())
        return False

    @property
    def can_use_threads(self) -> bool:
        return self.batches and not loads_whole_batches(self.dataset)

    def salt(self, resumed: Pass) -> int | None:
        delivered, out_of_order = resumed.cursor.delivered, len(resumed.cursor.also_delivered)
        has_drawn = delivered or out_of_order or (self.persistent_workers and resumed.seeds.base in resumed.spent_seeds)
        if has_drawn and self.options.seed is None:
            return randomness.mixed(resumed.number, delivered, out_of_order)
        return None

    def schedule(self, draws: Draws, *, resumable: bool, afresh: bool) -> IndexSchedule:
        return IndexSchedule(draws, self.num_workers, resumable=resumable)

    def in_process(self, current: Pass, schedule: Any, *, resumable: bool) -> InProcessIterator:
        return _Iterator(self, current, schedule)


class _Iterator(InProcessIterator):
    schedule: IndexSchedule

    def _load(self) -> Any:
        if (task := self.schedule.next_task()) is None:
            raise Exhausted
        self._task, seed, options = task, task.seed, self._plan.options
        tolerance = Tolerance(options.max_errors - self.stats.errors) if options.max_errors else None
        try:
            with contextlib.nullcontext() if seed is None else randomness.seeded(self._fetcher.seed, seed):
                # The dataset gets a copy, since one that sorts its list would change the checksum.
                batch = self._fetcher.fetch(task.indices.copy() if task.checksum is None else task.indices, tolerance)
        except Exception:
            self._account_for(task, tolerance)
            raise
        self._account_for(task, tolerance)
        return batch

    def _account_for(self, task: Task, tolerance: Tolerance | None) -> None:
        self._pass.deliver(task, 0, None)
        for index, error in tolerance.errors if tolerance else ():
            count_error(self.stats, self._plan.options, index, error, summary_of(error))
