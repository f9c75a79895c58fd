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
from shmstage._loader.order import randomness
from shmstage._loader.order.cursors import IndexCursor, StreamCursor

SPENT_SEEDS_KEPT = 256  # a restarted program draws its first base seeds again, so the first ones matter


class Phase(enum.Enum):
    NEW = "there has been no pass, and no state has been loaded"
    LOADED = "it comes from a state, and the next iter() resumes it"
    RESUMED = "its iterator has been made from a state, but not yet asked for a batch"
    RUNNING = "its iterator is yielding batches, or was dropped"
    ENDED = "its iterator has reported the end"
    LEFT = "set_epoch has named the next epoch"


class Event(enum.Enum):
    RESUME, ASK, END, SET_EPOCH = range(4)


# Any other event leaves the phase as it is. An iter() that resumes nothing makes a new pass, which is RUNNING.
TRANSITIONS = {
    (Phase.NEW, Event.SET_EPOCH): Phase.LEFT,
    (Phase.LOADED, Event.RESUME): Phase.RESUMED,
    (Phase.RESUMED, Event.ASK): Phase.RUNNING,
    (Phase.RESUMED, Event.SET_EPOCH): Phase.LEFT,
    (Phase.RUNNING, Event.END): Phase.ENDED,
    (Phase.RUNNING, Event.SET_EPOCH): Phase.LEFT,
    (Phase.ENDED, Event.SET_EPOCH): Phase.LEFT,
}


@dataclasses.dataclass
class Draws:
    """What it takes to draw a pass's samples again."""

    global_random: dict[str, Any] | None = None  # the global generators, before the sampler or stream began
    generators: list[Any] | None = None  # the samplers' own, likewise
    first_draw: dict[str, Any] | None = None  # both kinds of generator at the first index, if iter() had drawn too
    random_now: dict[str, Any] | None = None  # the global generators at a save, where later samples depend on them
    sampler_epoch: int | None = None
    rank: int = 0
    first_batch: int | None = None  # a checksum of that rank's first indices; None until the order is fixed
    base_seed: int | None = None  # of the workers
    pipe_seed: int | None = None  # of a DataPipe's shufflers
    aligns_ranks: bool = True  # see Seeded.aligns_ranks


@dataclasses.dataclass
class Pass:
    """One pass over the data. Its iterator moves its cursor."""

    phase: Phase
    cursor: Any  # an IndexCursor or a StreamCursor
    epoch: int = 0
    repeat: int = 0  # how many passes of this epoch came before it
    draws: Draws = dataclasses.field(default_factory=Draws)
    spent_seeds: tuple[int, ...] = ()  # the base seeds of earlier passes
    dataset_epoch: int | None = None  # what the dataset was last told by set_epoch
    previous_cursor: Any = None  # before the latest batch
    is_read_ahead: bool = False  # a framework holds the latest batch, and has not yet trained on it

    @property
    def number(self) -> int:
        """The number from which this pass's seeded order and draws follow."""
        return randomness.mixed(self.epoch, self.repeat) if self.repeat else self.epoch

    @property
    def is_drawn(self) -> bool:
        return self.draws.first_batch is not None

    @property
    def is_finished(self) -> bool:
        return isinstance(self.cursor, IndexCursor) and self.cursor.finished

    def on(self, event: Event) -> None:
        self.phase = TRANSITIONS.get((self.phase, event), self.phase)

    def deliver(self, cursor: IndexCursor | StreamCursor) -> None:
        self.previous_cursor, self.cursor = self.cursor, cursor

    def copy(self, **changes: Any) -> Pass:
        return dataclasses.replace(self, draws=copy.copy(self.draws), **changes)


@dataclasses.dataclass
class EpochCounter:
    """The next epoch as samplers see it. A loader shares it with its seeded sampler, and with its rebuilds."""

    upcoming: int = 0

    def take(self) -> int:
        self.upcoming += 1
        return self.upcoming - 1


class Rules(NamedTuple):
    """What the loader's settings say about going from one pass to the next."""

    is_stream: bool
    keeps_seed: bool  # like torch's, persistent workers keep the base seed that they started with
    keeps_streams: bool  # the processes that iterate the dataset outlast a pass
    draw_to_end: Callable[[Pass], None]  # brings the samplers' generators from a pass's start to its end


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
        """The pass that `iter()` makes now. `sampler_epoch` is what a sampler that is not ours has been told."""
        latest = self.latest
        if self.overrules(caller):
            self.counter.upcoming, sampler_epoch = self._next_epoch, None
        if latest.phase is Phase.LOADED:
            is_told_later = (sampler_epoch or 0) > (latest.draws.sampler_epoch or 0)
            if latest.is_finished and (is_told_later or self.counter.upcoming > latest.epoch):
                self._skip_loaded(rules, max(self.counter.upcoming, latest.epoch + 1))
            self.latest.on(Event.RESUME)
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
        self.latest.on(Event.SET_EPOCH)
        self._set_next_epoch(epoch)

    def load(self, saved: Pass) -> None:
        self.latest, self.loaded_seeds = saved, frozenset((*saved.spent_seeds, saved.draws.base_seed or 0))
        self._set_next_epoch(saved.epoch)

    def to_save(self, rules: Rules, caller: Caller) -> Pass:
        """A copy of the pass that a resumed loader is to make first, without any batch that was only read ahead."""
        latest = self.latest
        cursor = (latest.is_read_ahead and latest.previous_cursor) or latest.cursor
        if caller.epoch_is_over and cursor and (cursor.delivered or latest.repeat):
            following = self._successor(rules, latest.epoch + 1, Phase.LOADED)
            if latest.draws.sampler_epoch is not None:
                following.draws.sampler_epoch = latest.draws.sampler_epoch + 1
            return following
        if latest.phase in (Phase.NEW, Phase.ENDED, Phase.LEFT):
            return self._successor(rules, self.counter.upcoming, Phase.LOADED)
        return latest.copy(phase=Phase.LOADED, cursor=cursor, previous_cursor=None)

    def _set_next_epoch(self, epoch: int) -> None:
        self.counter.upcoming = self._next_epoch = epoch

    def _skip_loaded(self, rules: Rules, epoch: int) -> None:
        if self.latest.is_finished:
            rules.draw_to_end(self.latest)
        self.latest = self._successor(rules, epoch, Phase.LOADED)

    def _successor(self, rules: Rules, epoch: int, phase: Phase) -> Pass:
        last, seed = self.latest, self.latest.draws.base_seed
        cursor: IndexCursor | StreamCursor = StreamCursor() if rules.is_stream else IndexCursor()
        if isinstance(last.cursor, StreamCursor) and not last.is_drawn:
            cursor = StreamCursor(states=last.cursor.states)
        elif isinstance(last.cursor, StreamCursor) and rules.keeps_streams:
            cursor = last.cursor.of_next_pass()
        spent = last.spent_seeds
        if last.is_drawn and seed is not None and seed not in spent:
            spent = (*spent, seed)[:SPENT_SEEDS_KEPT]
        draws = Draws(base_seed=seed if rules.keeps_seed else None)
        return Pass(phase, cursor, epoch, draws=draws, spent_seeds=spent, dataset_epoch=last.dataset_epoch)
