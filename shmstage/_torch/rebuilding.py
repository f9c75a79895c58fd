"""The `collate_fn` and the samplers that carry our options through a rebuild, as torch's classes need them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, default_collate

from shmstage._base import torch_internals
from shmstage._base.errors import warn_caller
from shmstage._loader.batch.collate import Collator
from shmstage._loader.integrations import torch_loader
from shmstage._loader.integrations.carried_options import Carrier, EpochCounter
from shmstage._loader.options import Options
from shmstage._loader.order import sampling


class CollateWithOptions(Carrier):
    """A Carrier that torch's own iterator can call, and that pads then too."""

    def __init__(self, function: Callable[[Any], Any], options: Options, counter: EpochCounter, dataset: Any):
        super().__init__(function, options, counter, dataset)
        self._collator = Collator.of(options, tensors=True, deferred=False)
        self._has_warned = False

    def __call__(self, samples: Any) -> Any:
        self.warn_if_torch_is_driving()
        if self.function is default_collate:
            if not torch_internals.is_instance(self._dataset, "IterableDataset"):
                self._collator.prepare(self._dataset)
            return self._collator(samples)
        return self.function(samples)

    def warn_if_torch_is_driving(self) -> None:
        """Warns if torch's iterator is loading with our options.

        It calls us if it has no workers, and otherwise forks or pickles us.
        """
        if not self._has_warned and torch_loader.calling_iterator() is not None:
            self._has_warned = True
            warn_caller(
                f"torch's iterator is driving a loader with shmstage's {', '.join(self.options.given())}, "
                "because a framework has rebuilt it. Its order and padding hold, but shmstage's workers, seeded draws "
                "and other options do not. Call shmstage.torch.enable(), or use `shmstage run`.",
                UserWarning,
            )

    def __getstate__(self) -> dict[str, Any]:
        self.warn_if_torch_is_driving()
        return vars(self)


def _before_fork() -> None:
    collate_fn = torch_internals.collate_fn_of(torch_loader.calling_iterator())
    if isinstance(collate_fn, CollateWithOptions):
        collate_fn.warn_if_torch_is_driving()


os.register_at_fork(before=_before_fork)


class ShardSampler(sampling.SeededIndices, DistributedSampler):  # type: ignore[misc]
    """The sampler of `shard=`.

    It is a DistributedSampler, because Lightning leaves a loader with such a sampler alone.
    """

    drop_last = True

    @property
    def dataset(self) -> Any:
        return self.data_source

    @property
    def num_samples(self) -> int:
        return len(self)

    @property
    def total_size(self) -> int:
        return len(self) * self.num_replicas


class SeededBatches(sampling.Seeded, BatchSampler):  # type: ignore[misc]
    """Batches of the program's own sampler, whose draws from the global generators follow the loader's seed.

    Lightning may rebuild it from the first three arguments alone. Its new loader then does the seeding.
    """

    def __init__(
        self,
        sampler: Iterable[Any],
        batch_size: int,
        drop_last: bool,
        seed: int | None = None,
        counter: EpochCounter | None = None,
    ) -> None:
        BatchSampler.__init__(self, sampler, batch_size, drop_last)
        self.seed, self.counter = seed, counter or EpochCounter()

    def __iter__(self) -> Iterator[list[Any]]:
        if self.seed is None:
            yield from BatchSampler.__iter__(self)
        else:
            yield from sampling.seeded_draws(lambda: BatchSampler.__iter__(self), self.seed, self.counter.take())
