"""The tasks of one pass, and the worker whose turn each is."""

import itertools
import sys
from collections.abc import Iterator
from typing import Any

from shmstage._base.errors import InvalidArgumentError, warn_caller
from shmstage._loader.order import randomness, sampling
from shmstage._loader.order.chain import SamplerChain
from shmstage._loader.order.cursors import NEXT_BATCH, IndexCursor, Task, checksum
from shmstage._loader.order.draws import Draws, FromGenerators, FromSeed
from shmstage._loader.order.position import Pass

_INTEGERS = frozenset([int])


def other_order() -> InvalidArgumentError:
    return InvalidArgumentError(
        "the sampler gives another order than when the state was saved, so the epoch cannot be resumed. "
        "Build it as it was, with as many ranks and its own generator, or give the loader a seed."
    )


class Schedule:
    def fix_order(self) -> None:
        """Draws the order, if there is one and that has not happened yet."""

    def next_for(self, worker: int) -> tuple[Task, int] | None:
        """The task that follows a batch of this worker, with the worker that is to have it; or None."""
        raise NotImplementedError


class IndexSchedule(Schedule):
    """The batches of a map-style pass that are not yet delivered. After a resume they are the same again."""

    def __init__(self, draws: Draws, workers: int, *, resumable: bool) -> None:
        self._draws, self._samplers, self._pass, self._resumable = draws, draws.samplers, draws.current, resumable
        self._tasks: Iterator[Task] | None = None
        self._turns = itertools.cycle(range(workers or 1))

    def fix_order(self) -> None:
        if self._tasks is not None:
            return
        samplers, order, seeded = self._samplers, self._pass.order, self._samplers.seeded or sampling.Seeded()
        if self._pass.is_drawn:
            samplers.restore_generators(order.generators or [])
            samplers.set_epoch(order.sampler_epoch)
        else:
            order = order._replace(aligns_ranks=True, rounds_lengths=True)
        seeded.aligns_ranks, seeded.rounds_lengths = order.aligns_ranks, order.rounds_lengths
        try:
            first, rest, order = self._draws.batches(order)
        finally:
            del seeded.aligns_ranks, seeded.rounds_lengths
        expected = self._pass.take_checksums(samplers.rank)
        self._tasks = _undelivered(
            itertools.chain(first, rest), self._pass.cursor, expected, self._draws, self._resumable
        )
        self._pass.order = order._replace(rank=samplers.rank, first_batch=checksum(first[0] if first else None))

    def next_task(self) -> Task | None:
        if self._tasks is None:
            self.fix_order()
        return next(self._tasks or iter(()), None)

    def next_for(self, worker: int) -> tuple[Task, int] | None:
        return (task, next(self._turns)) if (task := self.next_task()) else None


def _undelivered(
    batches: Iterator[Any], cursor: IndexCursor, expected: dict[int, Any], draws: Draws, resumable: bool
) -> Iterator[Task]:
    also_delivered = set(cursor.also_delivered)
    for number, indices in enumerate(batches):
        if number in expected and expected[number] != checksum(indices):
            raise other_order()
        if number >= cursor.delivered and number not in also_delivered:
            if type(indices) is list and _INTEGERS.issuperset(map(type, indices)):
                yield Task(number, indices.copy(), None, draws.seed_of_batch(number))  # a sampler may refill its list
            else:
                yield Task(number, indices, checksum(indices) if resumable else 0, draws.seed_of_batch(number))


def draw_to_end(samplers: SamplerChain, seed: int | None, finished: Pass) -> None:
    """Draws a pass again, to bring the samplers' generators to its end. A state has them as the pass began."""
    if finished.order.generators:
        told, again = samplers.epoch(), finished.copy(cursor=IndexCursor(sys.maxsize, finished=True))
        draws = FromGenerators(samplers, again) if seed is None else FromSeed(samplers, again, seed=seed)
        IndexSchedule(draws, 0, resumable=False).next_task()
        samplers.set_epoch(told)


class StreamSchedule(Schedule):
    """A pass over an iterable dataset. Each worker is asked for its next batch, until it has run out.

    Args:
        afresh: The workers are new, and resume nothing.
    """

    def __init__(self, current: Pass, rank: int, workers: int, *, afresh: bool) -> None:
        self._pass, is_another_ranks = current, current.order.rank != rank
        if is_another_ranks and current.cursor.delivered + current.cursor.to_discard:
            warn_caller(
                f"the state was saved by rank {current.order.rank}, so rank {rank} loads and drops as many batches of "
                "its own iterable dataset. That is exact only if the dataset gives the same samples as before. "
                "Save each rank's state to avoid this."
            )
        if afresh or is_another_ranks or len(current.cursor.states) != (workers or 1):
            current.restart_streams(workers or 1, discards=is_another_ranks)
        current.order = current.order._replace(rank=rank, first_batch=0)

    def note_global_generators(self, *, resumable: bool) -> None:
        """Records their states as a dataset begins in this process, where the program draws from them too."""
        self._pass.order = self._pass.order._replace(global_random=randomness.global_states() if resumable else None)

    def next_for(self, worker: int) -> tuple[Task, int] | None:
        return None if worker in self._pass.cursor.ends else (NEXT_BATCH, worker)
