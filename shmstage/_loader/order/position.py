"""Where a run stands: which pass over the data it is in, and which comes next.

A *pass* is what one `iter()` of the loader yields. An *epoch* is what `set_epoch` counts. Each pass begins a new epoch,
unless a framework cycles the loader beside a longer one. Then its passes are numbered within the epoch, by `repeat`.
"""

from __future__ import annotations

import copy
import dataclasses
import enum
from collections.abc import Callable
from typing import Any, NamedTuple

from shmstage._loader.integrations import Caller
from shmstage._loader.integrations.carried_options import EpochCounter
from shmstage._loader.order import randomness
from shmstage._loader.order.cursors import IndexCursor, StreamCursor, StreamState, Task

SPENT_SEEDS_KEPT = 256  # a restarted program draws its first base seeds again, so the first ones matter


class Phase(enum.Enum):
    NEW = "there has been no pass, and no state has been loaded"
    LOADED = "it comes from a state, and the next iter() resumes it"
    RESUMED = "its iterator has been made from a state, but not yet asked for a batch"
    RUNNING = "its iterator is yielding batches, or was dropped"
    ENDED = "its iterator has reported the end"
    LEFT = "set_epoch has named the next epoch"


class Order(NamedTuple):
    """What it takes to draw a pass's samples again."""

    global_random: dict[str, Any] | None = None  # the global generators, before the sampler or stream began
    generators: list[Any] | None = None  # the samplers' own, likewise
    first_draw: dict[str, Any] | None = None  # both kinds of generator at the first index, if iter() had drawn too
    sampler_epoch: int | None = None
    rank: int = 0
    first_batch: int | None = None  # a checksum of that rank's first indices; None until the order is fixed
    aligns_ranks: bool = True  # these two are as in Seeded
    rounds_lengths: bool = True


class Seeds(NamedTuple):
    base: int | None = None  # of the workers
    pipe: int | None = None  # of a DataPipe's shufflers


@dataclasses.dataclass
class Pass:
    """One pass over the data. Its schedule writes `order`, its draws write `seeds`, and this file writes the rest."""

    phase: Phase
    cursor: Any  # an IndexCursor or a StreamCursor
    epoch: int = 0
    repeat: int = 0  # how many passes of this epoch came before it
    order: Order = dataclasses.field(default_factory=Order)
    seeds: Seeds = dataclasses.field(default_factory=Seeds)
    spent_seeds: tuple[int, ...] = ()  # the base seeds of earlier passes
    dataset_epoch: int | None = None  # what the dataset was last told by set_epoch
    random_at_save: dict[str, Any] | None = None  # the global generators, where later samples depend on them
    previous_cursor: Any = None  # before the latest batch
    is_read_ahead: bool = False  # a framework holds the latest batch, and has not yet trained on it

    @property
    def number(self) -> int:
        """The number from which this pass's seeded order and draws follow."""
        return randomness.mixed(self.epoch, self.repeat) if self.repeat else self.epoch

    @property
    def is_drawn(self) -> bool:
        return self.order.first_batch is not None

    def copy(self, **changes: Any) -> Pass:
        return dataclasses.replace(self, **changes)

    def note_first_request(self, *, is_read_ahead: bool) -> None:
        self.phase, self.is_read_ahead = Phase.RUNNING if self.phase is Phase.RESUMED else self.phase, is_read_ahead

    def note_end(self) -> None:
        self.phase = Phase.ENDED if self.phase is Phase.RUNNING else self.phase

    def deliver(self, task: Task, worker: int, state: StreamState | None) -> None:
        self.previous_cursor, self.cursor = self.cursor, self.cursor.after(task, worker, state)

    def run_out(self, worker: int, state: StreamState | None) -> None:
        self.cursor = self.cursor.after_end(worker, state)

    def note_discard(self) -> None:
        self.cursor = self.cursor._replace(to_discard=self.cursor.to_discard - 1)

    def restart_streams(self, count: int, *, discards: bool) -> None:
        """Has so many streams begin at their start. With `discards`, as many batches as were consumed are dropped."""
        if discards:
            self.cursor = self.cursor._replace(delivered=0, to_discard=self.cursor.delivered + self.cursor.to_discard)
        self.cursor = self.cursor._replace(states=(None,) * count, next_worker=0)

    def take_checksums(self, rank: int) -> dict[int, int | None]:
        """The checksums that a state knows of this rank's batches, by their numbers. It forgets any others."""
        if self.order.rank != rank or self.cursor.finished:
            self.cursor = self.cursor._replace(latest=None)
            return {}
        known = {0: self.order.first_batch} if self.is_drawn else {}
        return known | ({latest.number: latest.checksum} if (latest := self.cursor.latest) else {})


class Rules(NamedTuple):
    """What the loader's settings say about going from one pass to the next."""

    first_cursor: IndexCursor | StreamCursor
    keeps_seed: bool  # like torch's, persistent workers keep the base seed that they started with
    loaded_ahead: int | None = None  # see StreamCursor.of_next_pass
    draw_to_end: Callable[[Pass], None] = lambda finished: None  # brings the samplers' generators to a pass's end


class Position:
    """The latest pass of one loader, and the rules for the next."""

    def __init__(self, counter: EpochCounter) -> None:
        self.counter = counter
        self.latest = Pass(Phase.NEW, None)
        self._next_epoch = 0  # as the loader's own calls have set it, whatever a framework tells the sampler
        self.loaded_seeds: frozenset[int] | None = None  # the base seeds that a loaded state had used

    def copy(self, counter: EpochCounter) -> Position:
        clone = copy.copy(self)
        clone.counter, clone.latest = counter, self.latest.copy()
        return clone

    def overrules(self, caller: Caller) -> bool:
        """Whether the epoch that this caller tells the samplers is wrong, since it counts from 0 after a resume."""
        return caller.counts_passes and self.loaded_seeds is not None

    def begin(self, rules: Rules, caller: Caller, sampler_epoch: int | None) -> Pass:
        """The pass that `iter()` makes now: a loaded one, one more of this epoch, or the next epoch's.

        `sampler_epoch` is what a sampler that is not ours has been told.
        """
        latest = self.latest
        if self.overrules(caller):
            self.counter.upcoming, sampler_epoch = self._next_epoch, None
        if latest.phase is Phase.LOADED:
            is_told_later = (sampler_epoch or 0) > (latest.order.sampler_epoch or 0)
            if latest.cursor.finished and (is_told_later or self.counter.upcoming > latest.epoch):
                self._skip_loaded(rules, max(self.counter.upcoming, latest.epoch + 1))
            self.latest.phase = Phase.RESUMED
        elif latest.phase is Phase.RESUMED and caller.epoch is not None:
            self.latest = latest.copy()  # after some checkpoints, Lightning drops its first iterator unused
        elif caller.is_cycling:
            self.latest = self._successor(rules, latest.epoch, Phase.RUNNING)
            self.latest.repeat = latest.repeat + 1
        else:
            # Lightning makes a run's first iterator before it tells the sampler.
            epoch = caller.epoch if latest.phase is Phase.NEW and caller.epoch is not None else self.counter.upcoming
            self.latest = self._successor(rules, epoch, Phase.RUNNING)
        self._set_next_epoch(self.latest.epoch + 1)
        return self.latest

    def set_epoch(self, rules: Rules, epoch: int) -> None:
        if self.latest.phase is Phase.LOADED and epoch != self.latest.epoch:
            self._skip_loaded(rules, epoch)
        if self.latest.phase is not Phase.LOADED:
            self.latest.phase = Phase.LEFT
        self._set_next_epoch(epoch)

    def note_dataset_epoch(self, epoch: int) -> None:
        """Notes that the program has had the dataset told this epoch."""
        self.latest.dataset_epoch = epoch
        if self.latest.phase is Phase.LOADED and not self.latest.is_drawn:
            self.latest.cursor = self.latest.cursor.told(epoch)

    def forget_base_seed(self) -> None:
        """New workers get a new one, even in place of persistent ones."""
        self.latest.seeds = self.latest.seeds._replace(base=None)

    def load(self, saved: Pass) -> None:
        self.latest, self.loaded_seeds = saved, frozenset((*saved.spent_seeds, saved.seeds.base or 0))
        self._set_next_epoch(saved.epoch)

    def to_save(self, rules: Rules, caller: Caller) -> Pass:
        """A copy of the pass that a resumed loader is to make first, without any batch that was only read ahead."""
        latest = self.latest
        cursor = (latest.is_read_ahead and latest.previous_cursor) or latest.cursor
        if caller.epoch_is_over and cursor and (cursor.delivered or latest.repeat):
            following = self._successor(rules, latest.epoch + 1, Phase.LOADED)
            told = latest.order.sampler_epoch
            return following if told is None else following.copy(order=Order(sampler_epoch=told + 1))
        if latest.phase in (Phase.NEW, Phase.ENDED, Phase.LEFT):
            return self._successor(rules, self.counter.upcoming, Phase.LOADED)
        return latest.copy(phase=Phase.LOADED, cursor=cursor, previous_cursor=None)

    def _set_next_epoch(self, epoch: int) -> None:
        self.counter.upcoming = self._next_epoch = epoch

    def _skip_loaded(self, rules: Rules, epoch: int) -> None:
        if self.latest.cursor.finished:
            rules.draw_to_end(self.latest)
        self.latest = self._successor(rules, epoch, Phase.LOADED)

    def _successor(self, rules: Rules, epoch: int, phase: Phase) -> Pass:
        last, seed, cursor = self.latest, self.latest.seeds.base, rules.first_cursor
        if last.cursor and last.is_drawn:
            cursor = last.cursor.of_next_pass(rules.loaded_ahead, has_run=last.phase is not Phase.LOADED)
        elif last.cursor:
            cursor = last.cursor.unstarted()
        cursor = cursor.told(last.dataset_epoch if last.phase is Phase.LEFT else None)
        spent = last.spent_seeds
        if last.is_drawn and seed is not None and seed not in spent:
            spent = (*spent, seed)[:SPENT_SEEDS_KEPT]
        seeds = Seeds(seed if rules.keeps_seed else None)
        return Pass(phase, cursor, epoch, seeds=seeds, spent_seeds=spent, dataset_epoch=last.dataset_epoch)
