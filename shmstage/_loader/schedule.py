"""Which samples make each batch of a map-style epoch: drawn when torch would draw them, and the same after a resume."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from shmstage._errors import InvalidArgumentError
from shmstage._loader import randomness, sampling
from shmstage._loader.fetch import Task
from shmstage._loader.settings import Settings
from shmstage._loader.state import Position, checksum

STATE_ERRORS = (TypeError, ValueError, LookupError, OverflowError, RuntimeError)
_INTEGERS = frozenset([int])


class Samplers:
    """A loader's sampler and those inside it, with what they say of the epoch, the rank and their generators."""

    def __init__(self, settings: Settings) -> None:
        self.source = settings.source
        self._direct, wrapped = sampling.chain_of(self.source)
        self._all = self._direct + wrapped
        self.seeded = sampling.seeded_in(self.source)
        found = [settings.generator, *(getattr(sampler, "generator", None) for sampler in self._all)]
        self._generators = list({id(one): one for one in found if randomness.is_generator(one)}.values())
        # The second name of each pair is Accelerate's.
        self.rank = _number(self._direct, "rank") or _number(self._all, "process_index") or 0
        self.ranks = _number(self._all, "num_replicas", "num_processes") or 1
        self.skipped = _number(self._all, "skip_batches") or 0

    def epoch(self) -> int | None:
        return _number([sampler for sampler in self._all if sampler is not self.seeded], "epoch")

    def set_epoch(self, epoch: int) -> None:
        for sampler in self._all:
            if sampler is not self.seeded and hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    def generator_states(self) -> list[Any]:
        return [randomness.state_of(generator) for generator in self._generators]

    def restore_generators(self, states: list[Any]) -> None:
        saved = self.generator_states()
        try:
            for generator, state in zip(self._generators, states, strict=True):
                randomness.restore(generator, state)
        except STATE_ERRORS as error:
            self.restore_generators(saved)
            raise InvalidArgumentError(
                f"the state's random generators do not fit this loader's ({error}). Build the loader as it was."
            ) from None

    def migrate(self, position: Position) -> None:
        """Completes a state of version 1, which knows neither of samplers in wrappers nor of the number of ranks."""
        known = len(position.generators or [])
        if len(self._all) > len(self._direct):
            position.generators = (position.generators or []) + self.generator_states()[known:]
        shared = next((one for one in self._direct if _number([one], "num_replicas") and one is not self.seeded), None)
        if shared is not None and position.begun and position.rank != self.rank and position.global_random is not None:
            # Rank 0 would refuse another number of ranks by its checksum. So must we, or it would wait for us.
            epoch, shared.rank = self.epoch(), position.rank
            try:
                self.set_epoch(position.sampler_epoch or 0)
                with randomness.borrowed(randomness.restore_globals, position.global_random):
                    first = next(iter(self.source), None)
            finally:
                shared.rank = self.rank
                self.set_epoch(epoch or 0)
            if checksum(first) != position.first_batch:
                raise _other_order()


def _number(samplers: list[Any], *names: str) -> int | None:
    values = (getattr(sampler, name, None) for sampler in samplers for name in names)
    return next((value for value in values if type(value) is int), None)


def _other_order() -> InvalidArgumentError:
    return InvalidArgumentError(
        "the sampler gives another order than when the state was saved, so the epoch cannot be resumed. "
        "Build it as it was, with as many ranks and its own generator, or give the loader a seed."
    )


class Schedule:
    """The tasks of one epoch that are not yet delivered. A new epoch records in `position` how to draw it again.

    torch calls iter() on a sampler at one moment and asks for its first index at another. Most samplers make all their
    draws from the global generators at one of the two.
    """

    def __init__(
        self, samplers: Samplers, position: Position, seed: int | None, counter: sampling.EpochCounter, resumable: bool
    ) -> None:
        self._samplers, self._position, self._seed, self._counter = samplers, position, seed, counter
        self._resumable, self._resumed = resumable, position.begun
        self._batches: Iterator[Any] | None = None
        self._tasks: Iterator[Task] | None = None
        self._at_open: dict[str, Any] | None = None  # the generators before iter(), if that drew from them

    def open(self) -> None:
        """Calls iter() on the sampler, unless the epoch's draws come from a seed or a state."""
        if self._resumed or self._seed is not None:
            return
        before = self._generator_states()
        self._position.sampler_epoch = self._samplers.epoch()
        self._batches = sampling.started(self._samplers.source)
        self._at_open = None if before == self._generator_states() else before

    def draw_first(self) -> Iterator[Task]:
        """Fixes the epoch's order, if that has not happened yet."""
        if self._tasks is None:
            if self._resumed:
                self._samplers.restore_generators(self._position.generators or [])
                if self._position.sampler_epoch is not None:
                    self._samplers.set_epoch(self._position.sampler_epoch)
            draw = self._draw_seeded if self._seed is not None else self._draw_again if self._resumed else self._draw
            first, rest = draw()
            self._tasks = self._undelivered(itertools.chain(first, rest), self._expected_checksums())
            self._position.rank = self._samplers.rank
            self._position.first_batch = checksum(first[0] if first else None)
        return self._tasks

    def next_task(self) -> Task | None:
        return next(self._tasks or self.draw_first(), None)

    def _generator_states(self) -> dict[str, Any]:
        if not self._resumable:
            return {"global": {}, "own": []}
        return {"global": randomness.global_states(), "own": self._samplers.generator_states()}

    def _draw(self) -> tuple[list[Any], Iterator[Any]]:
        position, before = self._position, self._generator_states()
        if self._batches is None:
            self.open()
        assert self._batches is not None
        if self._at_open is None:
            position.sampler_epoch = self._samplers.epoch()  # it may have been set since iter()
        first = list(itertools.islice(self._batches, 1))
        if self._at_open:
            position.first_draw, before = before, self._at_open
        drawn = randomness.changed(before["global"], self._generator_states()["global"])
        position.global_random = {name: before["global"][name] for name in drawn}
        position.generators = before["own"]
        return first, self._batches

    def _draw_again(self) -> tuple[list[Any], Iterator[Any]]:
        position = self._position
        with randomness.borrowed(randomness.restore_globals, position.global_random or {}):
            batches = sampling.started(self._samplers.source)
            if position.first_draw:
                randomness.restore_globals(position.first_draw["global"])
                self._samplers.restore_generators(position.first_draw["own"])
            return list(itertools.islice(batches, 1)), batches

    def _draw_seeded(self) -> tuple[list[Any], Iterator[Any]]:
        position, samplers = self._position, self._samplers
        assert self._seed is not None
        position.generators, position.sampler_epoch = samplers.generator_states(), samplers.epoch()
        upcoming, self._counter.upcoming = self._counter.upcoming, position.epoch
        try:
            # Our own samplers seed themselves, from the counter.
            seeds_itself = samplers.seeded is not None and samplers.seeded.seed is not None
            batches = sampling.started(samplers.source if seeds_itself else self._seeded_source(self._seed))
            return list(itertools.islice(batches, 1)), batches
        finally:
            self._counter.upcoming = upcoming

    def _seeded_source(self, seed: int) -> Iterable[Any]:
        source = self._samplers.source
        return sampling.seeded_draws(lambda: source, seed, self._position.epoch)

    def _expected_checksums(self) -> dict[int, int]:
        position = self._position
        if position.rank != self._samplers.rank or position.finished:  # they are of other batches than ours
            position.last_batch = None
            return {}
        expected = {} if position.first_batch is None else {0: position.first_batch}
        return expected | ({position.last_batch[0]: position.last_batch[-1]} if position.last_batch else {})

    def _undelivered(self, batches: Iterator[Any], checksums: dict[int, int]) -> Iterator[Task]:
        position, samplers, seed, resumable = self._position, self._samplers, self._seed, self._resumable
        delivered, also_delivered = position.delivered, set(position.also_delivered)

        def tasks() -> Iterator[Task]:
            for number, indices in enumerate(batches):
                if number in checksums and checksums[number] != checksum(indices):
                    raise _other_order()
                if number >= delivered and number not in also_delivered:
                    place = position.epoch, samplers.rank, samplers.skipped + number
                    batch_seed = None if seed is None else randomness.mixed(seed, *place)
                    # A sampler may refill the list that it has yielded.
                    if type(indices) is list and _INTEGERS.issuperset(map(type, indices)):
                        yield Task(number, indices.copy(), None, batch_seed)
                    else:
                        yield Task(number, indices, checksum(indices) if resumable else 0, batch_seed)

        return tasks()
