"""Where a pass's seeds and order come from: the program's generators, or the loader's `seed`."""

from __future__ import annotations

import dataclasses
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shmstage._loader.order import randomness, sampling
from shmstage._loader.order.chain import SamplerChain
from shmstage._loader.order.position import Order, Pass, Seeds

Drawn = tuple[list[Any], Iterator[Any], Order]
"""The first batch in a list, an iterator of the others, and what it takes to draw them again."""


@dataclasses.dataclass
class Draws:
    """The draws of one pass. The loader calls these methods at the moments at which torch's loader draws.

    Attributes:
        is_pipe: The dataset is one of torch's DataPipes, whose shufflers need a seed of their own.
    """

    samplers: SamplerChain
    current: Pass
    is_pipe: bool = False

    @property
    def is_order_late(self) -> bool:
        """Whether the order is drawn only when the first batch is wanted."""
        return False

    def at_iter(self) -> None:
        """Draws the seeds that a state has not brought, where no workers are reused."""
        base, pipe = self.current.seeds
        pipe = self._pipe_seed() if pipe is None and self.is_pipe else pipe
        self.current.seeds = Seeds(self._base_seed() if base is None else base, pipe)

    def after_workers_start(self) -> None:
        pass

    def for_reused_workers(self) -> None:
        self.current.seeds = Seeds(self.current.seeds.base, self._pipe_seed() if self.is_pipe else None)

    def batches(self, order: Order) -> Drawn:
        """Fixes the order. `order` is what a state has brought, if anything."""
        raise NotImplementedError

    def seed_of_batch(self, number: int) -> int | None:
        return None

    def _base_seed(self) -> int:
        raise NotImplementedError

    def _pipe_seed(self) -> int:
        raise NotImplementedError


@dataclasses.dataclass
class FromSeed(Draws):
    """Everything follows from the seed and the number of the pass, so it does not matter when it is drawn."""

    seed: int = 0

    def __post_init__(self) -> None:
        self._of_pass = self.seed, self.current.number, self.samplers.rank

    def _base_seed(self) -> int:
        return randomness.mixed(*self._of_pass)

    def _pipe_seed(self) -> int:
        return randomness.mixed(self.seed, self.current.number)

    def seed_of_batch(self, number: int) -> int:
        return randomness.mixed(*self._of_pass, self.samplers.skipped + number)

    def batches(self, order: Order) -> Drawn:
        samplers, number = self.samplers, self.current.number
        order = order._replace(generators=samplers.generator_states(), sampler_epoch=samplers.epoch())
        if samplers.seeded is None or samplers.seeded.seed is None:
            batches = sampling.seeded_draws(lambda: samplers.source, self.seed, number)
            return list(itertools.islice(batches, 1)), batches, order
        counter = samplers.seeded.counter  # our own samplers seed themselves from this
        upcoming, counter.upcoming = counter.upcoming, number
        try:
            batches = sampling.started(samplers.source)
            return list(itertools.islice(batches, 1)), batches, order
        finally:
            counter.upcoming = upcoming


@dataclasses.dataclass
class FromGenerators(Draws):
    """Draws from the program's generators, and with `as_torch` in the very order in which torch's loader does.

    torch calls iter() on the sampler, draws the base seed, starts its workers, calls iter() again, and only then asks
    for an index. Most samplers make all their draws from the global generators either in iter() or at the first index.

    Attributes:
        generator: The loader's, or None for the global one.
        has_sampler: False for an iterable dataset.
        resumable: If false, no generator's state is recorded.
        used_seeds: The base seeds that a loaded state had used.
    """

    generator: Any = None
    as_torch: bool = False
    has_sampler: bool = True
    resumable: bool = False
    used_seeds: frozenset[int] = frozenset()
    draw_pipe_seed: Callable[[Any], int] = hash

    def __post_init__(self) -> None:
        self._was_drawn, self._has_new_seeds = self.current.is_drawn, self.current.seeds.base is None
        self._batches: Iterator[Any] | None = None
        self._epoch_at_iter: int | None = None
        self._before_iter: dict[str, Any] | None = None  # the generators' states, if iter() drew from them

    @property
    def is_order_late(self) -> bool:
        return self.as_torch

    def _base_seed(self) -> int:
        if self.as_torch:
            self._call_iter()
            torch = sys.modules["torch"]
            seed = int(torch.empty((), dtype=torch.int64).random_(generator=self.generator))
        else:
            seed = int(self.generator.integers(2**63 - 1) if self.generator else np.random.randint(2**63 - 1))
        # A program that resumes without its random state draws the seeds of its first epochs again.
        return randomness.mixed(seed, self.current.number) if seed in self.used_seeds else seed

    def _pipe_seed(self) -> int:
        return self.draw_pipe_seed(self.generator if self.as_torch else None)

    def after_workers_start(self) -> None:
        if self.as_torch:
            self._call_iter()
        if self._has_new_seeds and self.is_pipe:
            self._pipe_seed()  # torch draws a second one, which reaches no worker

    def for_reused_workers(self) -> None:
        if self.as_torch:
            self._call_iter()
        super().for_reused_workers()

    def _states(self) -> dict[str, Any]:
        if not self.resumable:
            return {"global": {}, "own": []}
        return {"global": randomness.global_states(), "own": self.samplers.generator_states()}

    def _call_iter(self) -> None:
        if self.has_sampler and not self._was_drawn:
            before, self._epoch_at_iter = self._states(), self.samplers.epoch()
            self._batches = sampling.started(self.samplers.source)
            self._before_iter = None if before == self._states() else before

    def batches(self, order: Order) -> Drawn:
        if self._was_drawn:
            return self._batches_again(order)
        before = self._states()
        if self._batches is None:
            self._call_iter()
        assert self._batches is not None
        # The program may have set the samplers' epoch since it called iter().
        epoch = self.samplers.epoch() if self._before_iter is None else self._epoch_at_iter
        first = list(itertools.islice(self._batches, 1))
        if self._before_iter:
            order, before = order._replace(first_draw=before), self._before_iter
        drawn = {
            name: before["global"][name] for name in randomness.changed(before["global"], self._states()["global"])
        }
        return first, self._batches, order._replace(sampler_epoch=epoch, global_random=drawn, generators=before["own"])

    def _batches_again(self, order: Order) -> Drawn:
        with randomness.borrowed(randomness.restore_globals, order.global_random or {}):
            batches = sampling.started(self.samplers.source)
            if order.first_draw:
                randomness.restore_globals(order.first_draw["global"])
                self.samplers.restore_generators(order.first_draw["own"])
            return list(itertools.islice(batches, 1)), batches, order
