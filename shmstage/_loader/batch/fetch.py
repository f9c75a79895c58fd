"""Loading one batch, in a worker or in the caller's process."""

import dataclasses
import reprlib
import time
from collections.abc import Callable, Sequence
from typing import Any

from shmstage._adapters.reading import Reading
from shmstage._base.errors import add_note
from shmstage._loader.batch.collate import Collator
from shmstage._loader.batch.threads import Threads, UnsuitableDataset
from shmstage._loader.order import randomness

NO_SAMPLE = -1


class Exhausted(Exception):
    """The epoch, or one worker's iterable dataset, has ended."""


class EmptyBatch(Exception):
    """Every sample of a batch has been left out."""


def show_indices(indices: Any) -> str:
    shown = reprlib.Repr()
    shown.maxlist = shown.maxtuple = 1024
    return shown.repr(indices)


class TimedCollate:
    """A collate function, and the time spent in it."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate, self.seconds = collate, 0.0

    def __call__(self, samples: Any) -> Any:
        start = time.monotonic()
        try:
            return self._collate(samples)
        finally:
            self.seconds += time.monotonic() - start


@dataclasses.dataclass
class Tolerance:
    """What one batch may leave out under max_errors. Samples go by their positions in the batch."""

    most_errors: int
    announce: Callable[[int], None] = lambda position: None  # is told of each sample before it is loaded
    left_out: tuple[int, ...] = ()  # those that have killed or hung their workers
    one_by_one: bool = False  # a worker has died in this batch, so __getitems__ is tried on each sample alone
    restart_clock: Callable[[], None] = lambda: None  # that of worker_timeout
    errors: list[tuple[Any, Exception]] = dataclasses.field(default_factory=list)  # with the index of each


@dataclasses.dataclass(frozen=True)
class Fetcher:
    dataset: Any
    batches: bool
    batch_size: int
    drop_last: bool
    collate: TimedCollate
    threads: Threads | None
    reading: Reading
    rounder: Collator | None = None  # the collator, if it is to look at some samples before its first batch
    seeders: Sequence[Callable[[int], object]] = ()  # of the transforms that have generators of their own

    def seed(self, seed: int) -> None:
        """Seeds all that a batch draws from."""
        randomness.seed_for_dataset(seed)
        for number, seeder in enumerate(self.seeders):
            seeder(randomness.mixed(seed, number) % 2**32)

    def fetch(self, indices: Any, tolerance: Tolerance | None = None) -> Any:
        """A batch of a map-style dataset. An error gets a note of the samples that it came from."""
        return self.reading.call(self._fetch, indices, tolerance)

    def _fetch(self, indices: Any, tolerance: Tolerance | None) -> Any:
        dataset, index, samples = self.dataset, indices, []
        one_sample = not self.batches
        try:
            if self.rounder:
                self.rounder.prepare(dataset)
            if not self.batches:
                return self.collate(dataset[index])
            if tolerance:
                return self.collate(self._those_that_load(indices, tolerance))
            if get_many := self._get_many():
                return self.collate(get_many(indices))
            one_sample = True
            for index in indices:
                samples.append(dataset[index])
            one_sample = False
            return self.collate(samples)
        except Exception as error:
            what = f"sample {show_indices(index)}" if one_sample else f"samples {show_indices(indices)}"
            add_note(error, f"The loader was loading {what}.")
            raise

    def _get_many(self) -> Any:
        return self.threads.samples if self.threads else getattr(self.dataset, "__getitems__", None)

    def _those_that_load(self, indices: Any, tolerance: Tolerance) -> Any:
        """The samples that load without an error.

        What __getitems__ returns need not be a list, so it is called on each only to find the bad ones.
        """
        get_many = None if self.threads else self._get_many()
        if (at_once := self._get_many()) and not tolerance.one_by_one:
            try:
                return at_once(indices)
            except UnsuitableDataset:
                raise
            except Exception:
                tolerance.restart_clock()
        sound, samples, given = [], [], list(indices)
        draws = randomness.raw_global_states() if get_many else {}
        for position, index in enumerate(given):
            if position in tolerance.left_out:
                continue
            if at_once or tolerance.one_by_one:  # so that no sample is blamed for the time of others
                tolerance.restart_clock()
            tolerance.announce(position)
            try:
                samples.append(get_many([index]) if get_many else self.dataset[index])
                sound.append(index)
            except UnsuitableDataset:
                raise
            except Exception as error:
                add_note(error, f"The loader was loading sample {show_indices(index)}.")
                tolerance.errors.append((index, error))
                if len(tolerance.errors) > tolerance.most_errors:
                    raise
        tolerance.announce(NO_SAMPLE)
        if given and not sound:
            raise EmptyBatch
        if not get_many:
            return samples
        randomness.restore_globals(draws)
        tolerance.restart_clock()
        try:
            return get_many(sound)
        except Exception:  # an error that comes and goes
            if all(type(each) is list and len(each) == 1 for each in samples):
                return [sample for (sample,) in samples]
            raise
