"""Which samples make each batch of an epoch, and from which seed: the same again after a resume."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from shmstage._errors import InvalidArgumentError
from shmstage._loader import randomness
from shmstage._loader.sampling import Indices
from shmstage._loader.state import Position, checksum


class Schedule:
    """`source` yields the indices of one batch after another."""

    def __init__(self, source: Iterable[Any], generator: Any, seed: int | None) -> None:
        self._source, self._seed = source, seed
        self._samplers = [source]
        while len(self._samplers) < 8 and (inner := getattr(self._samplers[-1], "sampler", None)) is not None:
            self._samplers.append(inner)
        found = [generator, *(getattr(sampler, "generator", None) for sampler in self._samplers)]
        self._generators = list({id(one): one for one in found if randomness.is_generator(one)}.values())
        self.rank = self._number("rank") or 0

    def _number(self, name: str) -> int | None:
        return next((value for s in self._samplers if type(value := getattr(s, name, None)) is int), None)

    def set_epoch(self, epoch: int) -> None:
        for sampler in self._samplers:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    def generator_states(self) -> list[Any]:
        return [randomness.state_of(generator) for generator in self._generators]

    def restore_generators(self, states: list[Any]) -> None:
        saved = self.generator_states()
        try:
            for generator, state in zip(self._generators, states, strict=True):
                randomness.restore(generator, state)
        except (TypeError, ValueError, LookupError, OverflowError, RuntimeError) as error:
            self.restore_generators(saved)
            raise InvalidArgumentError(
                f"the state's random generators do not fit this loader's ({error}). Build the loader as it was."
            ) from None

    def begin(self, position: Position) -> Iterator[tuple[int, Any]]:
        """The batches not yet delivered, numbered. A new epoch records in `position` how to draw it again.

        Most samplers make their draws from the global generators as they yield their first index.
        """
        resumed = position.first_batch is not None
        innermost = self._samplers[-1]
        if not resumed:
            position.generators, position.sampler_epoch = self.generator_states(), self._number("epoch")
            if self._seed is None and (not isinstance(innermost, Indices) or innermost.shuffle):
                position.global_random = randomness.global_states()
        else:
            self.restore_generators(position.generators or [])
            if position.sampler_epoch is not None:
                self.set_epoch(position.sampler_epoch)
        start: Any = position.global_random if resumed else None
        if self._seed is not None:
            start = randomness.mixed(self._seed, position.epoch)
        with contextlib.nullcontext() if start is None else randomness.borrowed(start):
            batches = iter(self._source)
            first = list(itertools.islice(batches, 1))
        expected: dict[int, int] = {}
        if position.rank != self.rank:  # its checksums are of another rank's batches
            position.last_batch = None
        elif position.first_batch is not None:
            expected[0] = position.first_batch
            if position.last_batch:
                expected[position.last_batch[0]] = position.last_batch[-1]
        position.rank, position.first_batch = self.rank, checksum(first[0] if first else None)
        if self._seed is not None and not isinstance(innermost, Indices):
            batches = _each_seeded(batches, start)
        return _undelivered(itertools.chain(first, batches), position.delivered, set(position.also_delivered), expected)


def _each_seeded(batches: Iterator[Any], seed: int) -> Iterator[Any]:
    """A sampler that is not ours may draw from the global generators at any time."""
    for number in itertools.count(1):
        with randomness.borrowed(randomness.mixed(seed, number)):
            drawn = list(itertools.islice(batches, 1))
        if not drawn:
            return
        yield drawn[0]


def _undelivered(
    batches: Iterable[Any], delivered: int, also_delivered: set[int], checksums: dict[int, int]
) -> Iterator[tuple[int, Any]]:
    for number, indices in enumerate(batches):
        if number in checksums and checksums[number] != checksum(indices):
            raise InvalidArgumentError(
                "the sampler gives another order than when the state was saved, so the epoch cannot be resumed. "
                "Build it as it was, with its own generator, or give the loader a seed."
            )
        if number >= delivered and number not in also_delivered:
            yield number, indices
