"""An iterable dataset: its plan, and its iterator where there are no workers."""

from __future__ import annotations

from typing import Any

from shmstage._base.errors import warn_caller
from shmstage._loader.batch.fetch import Exhausted
from shmstage._loader.batch.stream import Stream
from shmstage._loader.iterators import InProcessIterator
from shmstage._loader.order import randomness
from shmstage._loader.order.cursors import NEXT_BATCH, StreamCursor
from shmstage._loader.order.draws import Draws
from shmstage._loader.order.position import Pass, Phase, Rules
from shmstage._loader.order.sampling import batch_count, rank_of_process
from shmstage._loader.order.schedule import StreamSchedule
from shmstage._loader.plan import Plan
from shmstage._loader.workers.pool import Pool

SHARED_GENERATOR = (
    "the iterable dataset draws from a global random generator that the program also draws from, so those draws "
    "cannot be repeated. If they choose its samples, the resumed epoch repeats or misses some. Use workers, or give "
    "the dataset a generator of its own."
)


class StreamedPlan(Plan):
    stream = True

    @property
    def rank(self) -> int:
        return rank_of_process()[0]

    @property
    def rules(self) -> Rules:
        loaded_ahead = self.prefetch_factor if self.persistent_workers else None if self.num_workers else 0
        return Rules(StreamCursor(), keeps_seed=self.persistent_workers, loaded_ahead=loaded_ahead)

    def compared(self) -> dict[str, Any]:
        own = {"kind of dataset": "iterable", "number of ranks": rank_of_process()[1], "num_workers": self.num_workers}
        return super().compared() | own

    def length(self) -> int:
        return batch_count(len(self.dataset), self.batch_size or 1, self.drop_last)

    @property
    def takes_turns(self) -> bool:
        return True

    def can_reuse(self, pool: Pool) -> bool:
        return super().can_reuse(pool) and not pool.supervisor.dead()

    def salt(self, resumed: Pass) -> int | None:
        has_drawn = self.persistent_workers and resumed.seeds.base in resumed.spent_seeds
        return randomness.mixed(resumed.number, resumed.cursor.delivered, 0) if has_drawn else None

    def generators_to_save(self, saved: Pass) -> dict[str, Any] | None:
        if self.num_workers or not saved.order.global_random:
            return None
        now = randomness.global_states()
        return {name: now[name] for name in randomness.changed(saved.order.global_random, now)}

    def schedule(self, draws: Draws, *, resumable: bool, afresh: bool) -> StreamSchedule:
        return StreamSchedule(draws.current, self.rank, self.num_workers, afresh=afresh)

    def in_process(self, current: Pass, schedule: Any, *, resumable: bool) -> InProcessIterator:
        return _Iterator(self, current, schedule, resumable=resumable)


class _Iterator(InProcessIterator):
    """Iterates the dataset in this process, where it shares the global generators with the program."""

    def __init__(self, plan: Plan, current: Pass, schedule: StreamSchedule, *, resumable: bool) -> None:
        super().__init__(plan, current, schedule)
        self._stream = Stream(self._fetcher, resumable=resumable, in_worker=False)
        (state,) = current.cursor.states
        if not current.cursor.delivered:
            schedule.note_global_generators(resumable=resumable)
            self._stream.begin(state if current.phase is Phase.RESUMED else None)
            return
        with randomness.borrowed(randomness.restore_globals, current.order.global_random or {}):
            start = randomness.global_states()
            self._stream.begin(state)
            end = randomness.global_states()
        was_replayed, at_save = state and not state.saved, current.random_at_save or {}
        if was_replayed and any(end[name] != at_save.get(name) for name in randomness.changed(start, end)):
            warn_caller(SHARED_GENERATOR)
        elif self._stream.warning:
            warn_caller(self._stream.warning)

    def _load(self) -> Any:
        try:
            batch = self._stream.fetch()
        except Exhausted:
            self._pass.run_out(0, self._stream.state)
            raise
        except Exception:
            self._pass.deliver(NEXT_BATCH, 0, self._stream.state)
            raise
        self._pass.deliver(NEXT_BATCH, 0, self._stream.state)
        return batch
