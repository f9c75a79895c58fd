"""Which samples make each batch of a map-style pass: drawn when torch would draw them, and the same after a resume."""

import itertools
import sys
from collections.abc import Iterator
from typing import Any

from shmstage._base.errors import InvalidArgumentError
from shmstage._loader.order import randomness, sampling
from shmstage._loader.order.chain import SamplerChain
from shmstage._loader.order.cursors import IndexCursor, Task, checksum
from shmstage._loader.order.position import Pass

_INTEGERS = frozenset([int])


def other_order() -> InvalidArgumentError:
    return InvalidArgumentError(
        "the sampler gives another order than when the state was saved, so the epoch cannot be resumed. "
        "Build it as it was, with as many ranks and its own generator, or give the loader a seed."
    )


def draw_to_end(samplers: SamplerChain, seed: int | None, finished: Pass) -> None:
    """Draws a pass again, to bring the samplers' generators to its end. A state has them as the pass began."""
    if finished.draws.generators:
        told = samplers.epoch()
        Schedule(samplers, finished.copy(cursor=IndexCursor(sys.maxsize, finished=True)), seed, False).next_task()
        samplers.set_epoch(told)


class Schedule:
    """The tasks of one pass that are not yet delivered. If it is `resumable`, it records how to draw them again.

    torch calls iter() on a sampler at one moment and asks for its first index at another. Most samplers make all their
    draws from the global generators at one of the two.
    """

    def __init__(self, samplers: SamplerChain, current: Pass, seed: int | None, resumable: bool) -> None:
        self._samplers, self._pass, self._draws, self._seed = samplers, current, current.draws, seed
        self._resumable, self._was_drawn = resumable, current.is_drawn
        self._batches: Iterator[Any] | None = None
        self._tasks: Iterator[Task] | None = None
        self._at_open: dict[str, Any] | None = None  # the generators before iter(), if that drew from them

    def open(self) -> None:
        """Calls iter() on the sampler, unless the pass's draws come from a seed or a state."""
        if self._was_drawn or self._seed is not None:
            return
        before = self._generator_states()
        self._draws.sampler_epoch = self._samplers.epoch()
        self._batches = sampling.started(self._samplers.source)
        self._at_open = None if before == self._generator_states() else before

    def draw_first(self) -> Iterator[Task]:
        """Fixes the order, if that has not happened yet."""
        if self._tasks is None:
            if self._was_drawn:
                self._samplers.restore_generators(self._draws.generators or [])
                self._samplers.set_epoch(self._draws.sampler_epoch)
            else:
                self._draws.aligns_ranks = True
            first, rest = self._draw_any()
            self._tasks = self._undelivered(itertools.chain(first, rest), self._pass.cursor, self._expected_checksums())
            self._draws.rank, self._draws.first_batch = self._samplers.rank, checksum(first[0] if first else None)
        return self._tasks

    def _draw_any(self) -> tuple[list[Any], Iterator[Any]]:
        """The first batch in a list, and an iterator of the others."""
        seeded = self._samplers.seeded or sampling.Seeded()
        seeded.aligns_ranks = self._draws.aligns_ranks
        try:
            if self._seed is not None:
                return self._draw_seeded(self._seed)
            return self._draw_again() if self._was_drawn else self._draw()
        finally:
            del seeded.aligns_ranks

    def next_task(self) -> Task | None:
        return next(self._tasks or self.draw_first(), None)

    def _generator_states(self) -> dict[str, Any]:
        if not self._resumable:
            return {"global": {}, "own": []}
        return {"global": randomness.global_states(), "own": self._samplers.generator_states()}

    def _draw(self) -> tuple[list[Any], Iterator[Any]]:
        draws, before = self._draws, self._generator_states()
        if self._batches is None:
            self.open()
        assert self._batches is not None
        if self._at_open is None:
            draws.sampler_epoch = self._samplers.epoch()  # it may have been set since iter()
        first = list(itertools.islice(self._batches, 1))
        if self._at_open:
            draws.first_draw, before = before, self._at_open
        drawn = randomness.changed(before["global"], self._generator_states()["global"])
        draws.global_random, draws.generators = {name: before["global"][name] for name in drawn}, before["own"]
        return first, self._batches

    def _draw_again(self) -> tuple[list[Any], Iterator[Any]]:
        with randomness.borrowed(randomness.restore_globals, self._draws.global_random or {}):
            batches = sampling.started(self._samplers.source)
            if first_draw := self._draws.first_draw:
                randomness.restore_globals(first_draw["global"])
                self._samplers.restore_generators(first_draw["own"])
            return list(itertools.islice(batches, 1)), batches

    def _draw_seeded(self, seed: int) -> tuple[list[Any], Iterator[Any]]:
        samplers, number = self._samplers, self._pass.number
        self._draws.generators, self._draws.sampler_epoch = samplers.generator_states(), samplers.epoch()
        if samplers.seeded is None or samplers.seeded.seed is None:
            batches = sampling.seeded_draws(lambda: samplers.source, seed, number)
            return list(itertools.islice(batches, 1)), batches
        counter = samplers.seeded.counter  # from which our own samplers seed themselves
        upcoming, counter.upcoming = counter.upcoming, number
        try:
            batches = sampling.started(samplers.source)
            return list(itertools.islice(batches, 1)), batches
        finally:
            counter.upcoming = upcoming

    def _expected_checksums(self) -> dict[int, int | None]:
        """The checksums that a state knows, by the number of the batch."""
        cursor = self._pass.cursor
        if self._draws.rank != self._samplers.rank or cursor.finished:  # they may be of other batches than ours
            self._pass.cursor = cursor._replace(latest=None)
            return {}
        expected: dict[int, int | None] = {0: self._draws.first_batch} if self._was_drawn else {}
        return expected | ({cursor.latest.number: cursor.latest.checksum} if cursor.latest else {})

    def _undelivered(self, batches: Iterator[Any], cursor: IndexCursor, expected: dict[int, Any]) -> Iterator[Task]:
        # The generator must not refer to this object, or the two would be freed only by a collection.
        seed, resumable, also_delivered = self._seed, self._resumable, set(cursor.also_delivered)
        of_pass, skipped = (self._pass.number, self._samplers.rank), self._samplers.skipped

        def tasks() -> Iterator[Task]:
            for number, indices in enumerate(batches):
                if number in expected and expected[number] != checksum(indices):
                    raise other_order()
                if number >= cursor.delivered and number not in also_delivered:
                    batch_seed = None if seed is None else randomness.mixed(seed, *of_pass, skipped + number)
                    # A sampler may refill the list that it has yielded.
                    if type(indices) is list and _INTEGERS.issuperset(map(type, indices)):
                        yield Task(number, indices.copy(), None, batch_seed)
                    else:
                        yield Task(number, indices, checksum(indices) if resumable else 0, batch_seed)

        return tasks()
