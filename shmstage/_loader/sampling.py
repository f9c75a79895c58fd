"""The default samplers, and a rank's share of them."""

import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from shmstage._arguments import flag, integer
from shmstage._errors import InvalidArgumentError

_CHUNK = 1 << 16


def rank_and_world(shard: Any) -> tuple[int, int]:
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        if not flag("shard", shard):
            return 0, 1
        group = sys.modules.get("torch.distributed")
        found = [os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE")]
        if group and group.is_available() and group.is_initialized():
            shard = group.get_rank(), group.get_world_size()
        elif all(map(str.isdecimal, found)):
            shard = tuple(map(int, found))
        else:
            raise InvalidArgumentError(
                "shard=True finds no rank. Run under torchrun, or pass shard=(rank, world_size)."
            )
    world = integer("the world size", shard[1], least=1)
    return integer("the rank", shard[0], most=world - 1), world


class Indices:
    """Every rank gets equally many, so fewer than `world` samples of an epoch are left out."""

    def __init__(self, dataset: Any, shuffle: bool, generator: Any, rank: int, world: int) -> None:
        self.data_source, self.shuffle, self.generator, self.rank, self._world = (
            dataset,
            shuffle,
            generator,
            rank,
            world,
        )

    def __len__(self) -> int:
        return len(self.data_source) // self._world

    def __iter__(self) -> Iterator[int]:
        share = slice(self.rank, len(self) * self._world, self._world)
        if not self.shuffle:
            return iter(range(len(self.data_source))[share])
        # NumPy's global generator keeps its stream from release to release, which stored states need.
        order = (self.generator or np.random).permutation(len(self.data_source))[share]
        return itertools.chain.from_iterable(order[at : at + _CHUNK].tolist() for at in range(0, len(order), _CHUNK))


def batch_count(samples: int, batch_size: int, drop_last: bool) -> int:
    return samples // batch_size if drop_last else -(-samples // batch_size)


def batched(items: Iterable[Any], batch_size: int, drop_last: bool) -> Iterator[list[Any]]:
    remaining = iter(items)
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
