"""The plan of one pass. Programs and frameworks change a loader's attributes, so each pass reads them anew, once."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from shmstage._adapters.reading import Reading
from shmstage._base import torch_internals
from shmstage._base.arguments import refuse
from shmstage._base.cached import cached_property
from shmstage._cache import run
from shmstage._cache.dataset import CachedDataset
from shmstage._loader.batch.collate import Collator
from shmstage._loader.batch.fetch import Fetcher, TimedCollate
from shmstage._loader.batch.threads import Threads, loads_whole_batches
from shmstage._loader.options import Options
from shmstage._loader.order import schedule
from shmstage._loader.order.chain import SamplerChain
from shmstage._loader.order.position import Rules
from shmstage._loader.order.sampling import batch_count, rank_of_process
from shmstage._loader.stats import LoaderStats, Setup
from shmstage._loader.workers.receiver import Pinning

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
class Plan:
    """A loader's settings as a pass begins.

    Fields without a comment are the DataLoader's attributes of the same name.
    """

    dataset: Any
    stream: bool  # the dataset is iterable
    tensors: bool  # batches are torch's tensors, not arrays
    options: Options
    source: Any  # of each batch's indices: the batch sampler, or else the sampler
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
    def read(cls, loader: Any, *, stream: bool, tensors: bool, options: Options, collate_fn: Any) -> Plan:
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

    @cached_property
    def samplers(self) -> SamplerChain:
        return SamplerChain(self.source, self.generator)

    @property
    def rank(self) -> int:
        return rank_of_process()[0] if self.stream else self.samplers.rank

    @property
    def rules(self) -> Rules:
        return Rules(
            is_stream=self.stream,
            keeps_seed=self.persistent_workers and (self.options.seed is None or self.stream),
            keeps_streams=self.persistent_workers or not self.num_workers,
            draw_to_end=functools.partial(schedule.draw_to_end, self.samplers, self.options.seed),
        )

    def compared(self) -> dict[str, Any]:
        """What a loader must have in common with the one whose state it loads."""
        return {
            "kind of dataset": "iterable" if self.stream else "map-style",
            "dataset length": len(self.dataset) if not self.stream and hasattr(self.dataset, "__len__") else None,
            "batch_size": self.batch_size,
            "drop_last": self.drop_last,
            "seed": self.options.seed,
            "world size": getattr(self.samplers.seeded, "num_replicas", 1),
            "number of ranks": rank_of_process()[1] if self.stream else self.samplers.ranks,
            "num_workers": self.num_workers if self.stream else None,
        }

    def length(self) -> int:
        if self.stream:
            return batch_count(len(self.dataset), self.batch_size or 1, self.drop_last)
        return len(self.source)

    def fetcher(self) -> Fetcher:
        collator = Collator.of(self.options, tensors=self.tensors, deferred=self.num_workers > 0)
        collate = self.collate_fn
        if collate is None:
            collate = collator if self.batches else collator.convert
        options = self.options
        threads = Threads(self.dataset, options.num_threads, seeded=options.seed is not None)
        return Fetcher(
            self.dataset,
            self.batches,
            self.batch_size or 1,
            self.drop_last,
            TimedCollate(collate),
            threads if options.num_threads > 1 and self.can_use_threads else None,
            self._reading(is_collated=collate is collator and collator.deferred),
            # With max_errors, a sample that kills its worker must be met only in its own batch.
            collator if options.pad_to_multiple_of and not options.max_errors else None,
        )

    def _reading(self, *, is_collated: bool) -> Reading:
        """`is_collated` says that a worker hands the samples to the default collation."""
        options, dataset = self.options, self.dataset
        while type(dataset).__name__ == "Subset" and type(dataset).__module__ == "torch.utils.data.dataset":
            dataset = dataset.dataset
        is_collated = is_collated and self.tensors and not (options.pad or options.return_shapes)
        fast_images = options.fast_images and run.options.fast_images
        return Reading(run.store(), fast_images, run.options.verify, dataset if is_collated else None)

    @property
    def can_use_threads(self) -> bool:
        return self.batches and not self.stream and not loads_whole_batches(self.dataset)

    @property
    def uses_the_runs_cache(self) -> bool:
        return run.store() is not None and not isinstance(self.dataset, CachedDataset)

    def cache_bytes(self) -> int:
        if isinstance(self.dataset, CachedDataset):
            return self.dataset.stats().nbytes
        return store.memory.usage()[1] if (store := run.store()) else 0

    def new_stats(self) -> LoaderStats:
        setup = Setup(
            num_workers=self.num_workers,
            persistent_workers=self.persistent_workers,
            has_memory_limit=bool(self.options.memory_limit),
            could_add_threads=self.options.num_threads == 1 and self.can_use_threads,
            has_cache=self.uses_the_runs_cache or isinstance(self.dataset, CachedDataset),
        )
        return LoaderStats(_setup=setup)


def uses_torch_generator(generator: Any, *, tensors: bool) -> bool:
    return tensors if generator is None else hasattr(generator, "manual_seed")
