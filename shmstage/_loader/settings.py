"""A loader as an epoch sees it. Programs and frameworks change a loader's attributes, so each epoch reads them anew."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from shmstage import _torch_internals as torch_internals
from shmstage._arguments import refuse
from shmstage._loader.collate import Collator
from shmstage._loader.fetch import Fetcher, TimedCollate
from shmstage._loader.options import Options
from shmstage._loader.sampling import batch_count

if TYPE_CHECKING:
    from shmstage._loader.receiver import Pinning

MOST_WORKERS = 1024


def is_stream(dataset: Any, *, has_sampler: bool) -> bool:
    """Whether a dataset is to be iterated rather than indexed."""
    if torch_internals.is_instance(dataset, "IterableDataset"):
        return True
    indexed = hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__")
    if not indexed and not hasattr(dataset, "__iter__"):
        raise refuse("dataset", dataset, "one with __getitem__ and __len__, or with __iter__")
    # A Hugging Face stream has a __getitem__, for its columns. With no length and no sampler, no index is known.
    return not indexed or (hasattr(dataset, "__iter__") and not hasattr(dataset, "__len__") and not has_sampler)


@dataclasses.dataclass(frozen=True)
class Settings:
    """Fields without a comment are the DataLoader's attributes of the same name."""

    dataset: Any
    stream: bool  # the dataset is iterable
    tensors: bool  # batches are torch's tensors, not arrays
    options: Options
    source: Iterable[Any]  # of each batch's indices: the batch sampler, or else the sampler
    batches: bool  # False with batch_size=None
    batch_size: int | None
    drop_last: bool
    collate_fn: Callable[[Any], Any] | None  # None for the default
    generator: Any
    num_workers: int
    prefetch_factor: int
    persistent_workers: bool
    in_order: bool
    timeout: float
    worker_init_fn: Callable[[int], object] | None
    multiprocessing_context: Any
    pinning: Pinning | None = None

    @classmethod
    def read(cls, loader: Any, *, stream: bool, tensors: bool, options: Options, collate_fn: Any) -> Settings:
        batches = loader.batch_sampler is not None
        return cls(
            dataset=loader.dataset,
            stream=stream,
            tensors=tensors,
            options=options,
            source=loader.batch_sampler if batches else loader.sampler,
            batches=batches,
            batch_size=loader.batch_size,
            drop_last=bool(loader.drop_last),
            collate_fn=collate_fn,
            generator=loader.generator,
            num_workers=loader.num_workers,
            prefetch_factor=loader.prefetch_factor or 2,  # None if num_workers was raised from 0 afterwards
            persistent_workers=bool(loader.persistent_workers and loader.num_workers),
            in_order=bool(loader.in_order),
            timeout=loader.timeout,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
        )

    @property
    def draws_as_torch(self) -> bool:
        return self.options.seed is None and uses_torch_generator(self.generator, tensors=self.tensors)

    @property
    def workers_take_turns(self) -> bool:
        """Otherwise any free worker takes the next batch.

        A seed makes the global generators independent of the worker, but not what `worker_init_fn` has set up.
        """
        return self.stream or (self.in_order and (self.options.seed is None or self.worker_init_fn is not None))

    def length(self) -> int:
        if self.stream:
            return batch_count(len(self.dataset), self.batch_size or 1, self.drop_last)
        return len(self.source)  # type: ignore[arg-type]

    def fetcher(self) -> Fetcher:
        collator = Collator.of(self.options, tensors=self.tensors, deferred=self.num_workers > 0)
        collate = self.collate_fn
        if collate is None:
            collate = collator if self.batches else collator.convert
        return Fetcher(self.dataset, self.batches, self.batch_size or 1, self.drop_last, TimedCollate(collate))


def uses_torch_generator(generator: Any, *, tensors: bool) -> bool:
    return tensors if generator is None else hasattr(generator, "manual_seed")
