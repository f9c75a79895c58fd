"""The default samplers, and a rank's share of them."""

import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmstage._base.arguments import flag, integer
from shmstage._base.errors import InvalidArgumentError
from shmstage._loader import integrations
from shmstage._loader.integrations.carried_options import EpochCounter
from shmstage._loader.order import randomness

_CHUNK = 1 << 16


def process_rank() -> tuple[int, int] | None:
    """This process's rank and the world size, from torch's process group or from torchrun's environment."""
    group = sys.modules.get("torch.distributed")
    if group and group.is_available() and group.is_initialized():
        return group.get_rank(), group.get_world_size()
    rank, world = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
    return (int(rank), int(world)) if rank.isdecimal() and world.isdecimal() else None


def rank_and_world(
    shard: Any, under_frameworks: str = "Under Lightning or Accelerate leave it out: they shard by themselves."
) -> tuple[int, int]:
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        if not flag("shard", shard):
            return 0, 1
        if not (shard := process_rank()):
            raise InvalidArgumentError(
                "shard=True finds no rank. Run under torchrun, or pass shard=(rank, world_size). " + under_frameworks
            )
    world = integer("the world size", shard[1], least=1)
    return integer("the rank", shard[0], most=world - 1), world


def _as_integers(order: NDArray[Any]) -> Iterator[int]:
    for start in range(0, len(order), _CHUNK):
        yield from order[start : start + _CHUNK].tolist()


def rank_of_process() -> tuple[int, int]:
    """The rank and the world size, which are 0 and 1 outside a distributed job."""
    return process_rank() or (0, 1)


class Indices:
    """The default sampler where there is neither a seed nor a generator of torch's."""

    def __init__(self, dataset: Any, shuffle: bool, generator: Any) -> None:
        self.data_source, self.shuffle, self.generator = dataset, shuffle, generator

    def __len__(self) -> int:
        return len(self.data_source)

    def __iter__(self) -> Iterator[int]:
        if not self.shuffle:
            return iter(range(len(self)))
        return _as_integers((self.generator or np.random).permutation(len(self)))


class Seeded:
    """A sampler that holds the loader's seed and epoch, and so gives the same order whoever iterates it."""

    seed: int | None
    counter: EpochCounter
    counts_epochs = True  # each iteration takes the counter's next epoch. If not, the loader calls set_epoch.
    aligns_ranks = True  # ranks get like lengths in each step, except in the rest of an older state's epoch
    rounds_lengths = True  # it allows for the loader's pad_to_multiple_of, with the same exception

    @property
    def epoch(self) -> int:
        return self.counter.upcoming

    def set_epoch(self, epoch: int) -> None:
        self.counter.upcoming = integer("epoch", epoch)

    def allow_for_padding(self, multiple: int) -> None:
        """Is told the `pad_to_multiple_of` of its loader."""

    def require_fit(self, dataset: Any) -> None:
        """Raises if this sampler was not made for this dataset."""


class SeededIndices(Seeded):
    """One rank's share. Every rank gets equally many, so fewer than `num_replicas` samples of an epoch are left out."""

    seed: int

    def __init__(self, dataset: Any, shuffle: bool, seed: int, counter: EpochCounter, rank: int, world: int) -> None:
        self.data_source, self.shuffle, self.seed, self.counter = dataset, shuffle, seed, counter
        self.rank, self.num_replicas = rank, world

    def __len__(self) -> int:
        return len(self.data_source) // self.num_replicas

    def __iter__(self) -> Iterator[int]:
        if self.num_replicas > 1 and (sharder := integrations.sharder()):
            raise InvalidArgumentError(
                f"this loader has shard=, and {sharder.framework} would shard it again, which leaves samples out. "
                f"Leave out shard=, and let {sharder.framework} do it."
            )
        epoch, length = self.counter.take(), len(self.data_source)
        share = slice(self.rank, len(self) * self.num_replicas, self.num_replicas)
        if not self.shuffle:
            yield from range(length)[share]
            return
        # NumPy keeps RandomState's stream from release to release, which stored states need.
        generator = np.random.RandomState(randomness.numpy_seed(randomness.mixed(self.seed, epoch)))
        yield from _as_integers(generator.permutation(length)[share])


def started(source: Iterable[Any]) -> Iterator[Any]:
    """Calls iter() once, and then only next(), as torch does. Some iterators start over at every iter()."""
    return map(next, itertools.repeat(iter(source)))


def seeded_draws(source: Callable[[], Iterable[Any]], seed: int, epoch: int) -> Iterator[Any]:
    """Iterates a sampler that is not ours.

    It may draw from the global generators at any time, so they are seeded for each batch.
    """
    epoch_seed = randomness.mixed(seed, epoch)
    with randomness.seeded(randomness.seed_for_sampler, epoch_seed):
        batches = started(source())
        drawn = list(itertools.islice(batches, 1))
    number = 0
    while drawn:
        yield drawn[0]
        number += 1
        with randomness.seeded(randomness.seed_for_sampler, randomness.mixed(epoch_seed, number)):
            drawn = list(itertools.islice(batches, 1))


def batch_count(samples: int, batch_size: int, drop_last: bool) -> int:
    return samples // batch_size if drop_last else -(-samples // batch_size)


def batched(items: Iterable[Any], batch_size: int, drop_last: bool) -> Iterator[list[Any]]:
    remaining = started(items)
    while batch := list(itertools.islice(remaining, batch_size)):
        if len(batch) == batch_size or not drop_last:
            yield batch
        if len(batch) < batch_size:
            return


class Batches:
    def __init__(self, sampler: Any, batch_size: int, drop_last: bool) -> None:
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last

    def __len__(self) -> int:
        return batch_count(len(self.sampler), self.batch_size, self.drop_last)

    def __iter__(self) -> Iterator[list[Any]]:
        return batched(self.sampler, self.batch_size, self.drop_last)
