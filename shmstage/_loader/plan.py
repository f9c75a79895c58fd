"""The plan of one pass. Programs and frameworks change a loader's attributes, so each pass reads them anew, once."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

from shmstage._adapters.reading import Reading
from shmstage._base import torch_internals
from shmstage._base.arguments import refuse
from shmstage._base.cached import cached_property
from shmstage._cache import run
from shmstage._cache.dataset import CachedDataset
from shmstage._loader.batch.collate import Collator
from shmstage._loader.batch.fetch import Fetcher, TimedCollate
from shmstage._loader.batch.threads import Threads
from shmstage._loader.integrations import augmenters
from shmstage._loader.options import Options
from shmstage._loader.order.chain import SamplerChain
from shmstage._loader.order.draws import Draws
from shmstage._loader.order.position import Pass, Rules
from shmstage._loader.order.schedule import Schedule
from shmstage._loader.stats import LoaderStats, Setup
from shmstage._loader.workers.pool import Pool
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
    """A loader's settings as a pass begins. IndexedPlan and StreamedPlan add all that depends on the kind of dataset.

    Fields without a comment are the DataLoader's attributes of the same name.
    """

    stream: ClassVar[bool]  # the dataset is iterable
    dataset: Any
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
    def read(cls, loader: Any, *, tensors: bool, options: Options, collate_fn: Any) -> Plan:
        batches = loader.batch_sampler is not None
        return cls(
            dataset=loader.dataset,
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
        raise NotImplementedError

    @property
    def rules(self) -> Rules:
        raise NotImplementedError

    def length(self) -> int:
        raise NotImplementedError

    def schedule(self, draws: Draws, *, resumable: bool, afresh: bool) -> Schedule:
        """`afresh` says that the pass has new workers, and resumes nothing."""
        raise NotImplementedError

    def in_process(self, current: Pass, schedule: Any, *, resumable: bool) -> Any:
        """The iterator for a loader with no workers."""
        raise NotImplementedError

    def salt(self, resumed: Pass) -> int | None:
        """A number that sets the workers' draws apart, if workers have drawn from this base seed before the state."""
        raise NotImplementedError

    def is_finished(self, saved: Pass) -> bool:
        """Whether every batch of a pass is known to have been delivered."""
        return False

    def generators_to_save(self, saved: Pass) -> dict[str, Any] | None:
        """The states of the global generators that the rest of a pass depends on."""
        return None

    @property
    def can_use_threads(self) -> bool:
        return False

    @property
    def takes_turns(self) -> bool:
        """Whether workers get tasks in turn. If not, what their generators draw for a batch differs from run to run."""
        return self.in_order

    def can_reuse(self, pool: Pool) -> bool:
        return pool.is_running() and pool.job.num_workers == self.num_workers

    def compared(self) -> dict[str, Any]:
        """What a loader must have in common with the one whose state it loads."""
        return {
            "kind of dataset": "map-style",
            "dataset length": None,
            "batch_size": self.batch_size,
            "drop_last": self.drop_last,
            "seed": self.options.seed,
            "world size": getattr(self.samplers.seeded, "num_replicas", 1),
            "number of ranks": 1,
            "num_workers": None,
        }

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
            augmenters.seeders_of(self.dataset) if options.seed is not None and not self.num_workers else (),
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
