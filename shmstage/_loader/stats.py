"""Where an epoch's time went, and what would save the most of it."""

import collections
import copy
import dataclasses
import os
import resource
import time
from typing import Any, NamedTuple

from shmstage._adapters.reading import READS_BEFORE_WARNING, counts, nothing_to_keep
from shmstage._adapters.work import Work
from shmstage._base.arguments import show_bytes
from shmstage._base.errors import warn_caller
from shmstage._loader.order.cursors import NEXT_BATCH, Task

NOTICEABLE_SHARE = 0.1
SLOWEST_KEPT = 5


class Costs(NamedTuple):
    """What one batch cost: times in seconds, and reads of caches."""

    loading: float = 0.0
    collating: float = 0.0
    waiting_for_room: float = 0.0
    waiting_for_storage: float = 0.0
    cache_hits: float = 0
    cache_misses: float = 0
    cache_refused_bytes: float = 0


class Meter:
    """Measures this thread's loading of one batch."""

    def __init__(self) -> None:
        self._counts = counts.hits, counts.misses, counts.refused_bytes
        self._usage, self._start = resource.getrusage(resource.RUSAGE_THREAD), time.monotonic()

    def costs(self, collating: float) -> Costs:
        seconds, then, now = time.monotonic() - self._start, self._usage, resource.getrusage(resource.RUSAGE_THREAD)
        idle = seconds - (now.ru_utime + now.ru_stime - then.ru_utime - then.ru_stime)
        # A thread that only waits for a core is switched out against its will.
        is_blocked = now.ru_nvcsw - then.ru_nvcsw > now.ru_nivcsw - then.ru_nivcsw
        blocked = min(max(idle, 0.0), seconds - collating) * is_blocked
        hits, misses, refused = self._counts
        of_caches = counts.hits - hits, counts.misses - misses, counts.refused_bytes - refused
        return Costs(seconds - collating, collating, 0.0, blocked, *of_caches)


class Setup(NamedTuple):
    """What advice must know of the loader."""

    num_workers: int = 0
    persistent_workers: bool = False
    has_memory_limit: bool = False
    could_add_threads: bool = False
    has_cache: bool = False


class SlowBatch(NamedTuple):
    seconds: float  # of loading and collating
    number: int  # in its epoch, from 0
    indices: Any  # of its samples; None for an iterable dataset


@dataclasses.dataclass
class LoaderStats:
    """Where the latest epoch's time has gone so far.

    The workers' times are sums over the batches that have been yielded.

    `str()` gives a summary, with the one change that would help most.

    Attributes:
        batches: How many have been yielded.
        first_batch_seconds: Inside iter(), and inside next() until the first batch.
        waited_seconds: Inside next(), after the first batch.
        training_seconds: Between calls of next().
        restarts: Workers that have been replaced.
        errors: Samples that have counted towards `max_errors`.
        loading_seconds: In the dataset.
        collating_seconds: In `collate_fn`, and writing batches to shared memory.
        waiting_for_room_seconds: With a finished batch, because of `memory_limit`.
        slowest: The five slowest batches, slowest first, as (seconds, number in the epoch, sample indices).
        waiting_for_storage_seconds: The part of `loading_seconds` in which the dataset was blocked.
        cache_hits: Files, frozen samples and memoized results that came from a cache.
        cache_misses: Those that had to be decoded, loaded or computed.
        cache_refused_bytes: Of the misses for which a cache had no room.
        cache_bytes: What the run's cache, or the CachedDataset, held in memory at the last batch.
        replaced: How often each library call was replaced, or served from a cache.
        left_alone: Which calls went to the library's own code for a reason that could be removed, and why.
        step_seconds: The parts of `loading_seconds` in decoding, and in each step of a torchvision Compose.
    """

    batches: int = 0
    first_batch_seconds: float = 0.0
    waited_seconds: float = 0.0
    training_seconds: float = 0.0
    restarts: int = 0
    errors: int = 0
    loading_seconds: float = 0.0
    collating_seconds: float = 0.0
    waiting_for_room_seconds: float = 0.0
    slowest: tuple[SlowBatch, ...] = ()
    waiting_for_storage_seconds: float = 0.0
    cache_hits: int = 0
    cache_misses: int = 0
    cache_refused_bytes: int = 0
    cache_bytes: int = 0
    replaced: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    left_alone: set[str] = dataclasses.field(default_factory=set)
    step_seconds: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    _setup: Setup = dataclasses.field(default=Setup(), repr=False, compare=False)

    def _copy(self) -> "LoaderStats":
        return LoaderStats(**{name: copy.copy(value) for name, value in vars(self).items()})

    @property
    def waited_for_data(self) -> bool:
        """Whether more than a tenth of the time went on waiting."""
        return self.waited_seconds > NOTICEABLE_SHARE * (self.waited_seconds + self.training_seconds)

    def __str__(self) -> str:
        if not self.batches:
            return "No batch has been loaded in this epoch."
        waited = self.first_batch_seconds + self.waited_seconds
        total, workers = waited + self.training_seconds, self._setup.num_workers
        lines = [
            f"{self.batches} batches in {total:.2f} s: the loop waited {waited:.2f} s for data "
            f"({waited / (total or 1):.0%}), of which {self.first_batch_seconds:.2f} s for the first batch.",
            f"With num_workers={workers}, loading took {self.loading_seconds:.2f} s, of which "
            f"{self.waiting_for_storage_seconds:.2f} s blocked, and collating {self.collating_seconds:.2f} s.",
        ]
        if read := self.cache_hits + self.cache_misses:
            lines.append(f"The cache had {self.cache_hits} of {read} reads ({self.cache_hits / read:.0%}).")
        if self.cache_bytes or self.cache_refused_bytes:
            needed = show_bytes(self.cache_bytes + self.cache_refused_bytes)
            lines.append(f"It uses {show_bytes(self.cache_bytes)} of memory, and needs {needed} for all of them.")
        lines += _lines_on_images(self)
        if self.restarts or self.errors:
            lines.append(f"Workers replaced: {self.restarts}. Samples left out: {self.errors}.")
        keeps_up = waited <= NOTICEABLE_SHARE * total
        return "\n".join([*lines, "Loading keeps up, so there is nothing to change." if keeps_up else _advice(self)])


def _lines_on_images(stats: LoaderStats) -> list[str]:
    calls = ", ".join(f"{call} ({count})" for call, count in stats.replaced.most_common())
    lines = [f"Replaced or served: {calls}."] if calls else []
    lines += [f"Left to the library: {reason}." for reason in sorted(stats.left_alone)]
    if steps := dict[str, float](stats.step_seconds):
        rest = max(stats.loading_seconds - sum(steps.values()), 0)
        steps |= {"the rest of the dataset": rest, "collating": stats.collating_seconds}
        costliest, total = sorted(steps, key=steps.__getitem__, reverse=True)[:3], sum(steps.values()) or 1
        lines.append(f"Costliest: {', '.join(f'{step} ({steps[step] / total:.0%})' for step in costliest)}.")
    return lines


def _advice(stats: LoaderStats) -> str:
    """The one change that would help most, for a loop that has waited for its data."""
    setup, work = stats._setup, stats.loading_seconds + stats.collating_seconds
    cores = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    starting = stats.first_batch_seconds - work / stats.batches
    if setup.num_workers and starting > (stats.first_batch_seconds + stats.waited_seconds) / 2:
        if setup.persistent_workers:
            return "Most of the wait came before the first batch, as when workers start. These ones persist."
        return "Pass persistent_workers=True: most of the wait was for the workers to start."
    if setup.has_memory_limit and stats.waiting_for_room_seconds > work:
        return "Raise the loader's memory_limit: workers mostly waited for room."
    if stats.waiting_for_storage_seconds > work / 2 and setup.could_add_threads:
        return "Pass num_threads=16 to shmstage's loader: the dataset mostly waited for storage."
    if stats.cache_refused_bytes and stats.cache_misses > stats.cache_hits / 8 and stats.loading_seconds > work / 2:
        return f"The cache needs more memory: it had no room for {show_bytes(stats.cache_refused_bytes)}."
    if stats.first_batch_seconds > 2 * stats.waited_seconds and setup.num_workers and not setup.persistent_workers:
        return "Pass persistent_workers=True: most of the wait was for the first batch."
    if setup.num_workers < cores:
        return f"Pass num_workers={cores}: that many cores are there to load."
    if stats.collating_seconds > stats.loading_seconds:
        return "Make batches cheaper to collate: use the default collate_fn, and convert uint8 to float in the loop."
    if not setup.has_cache and not stats.cache_hits + stats.cache_misses:
        return "All cores are loading. If the dataset decodes files, use `shmstage run --cache SIZE` or CachedDataset."
    if stats.cache_misses > stats.cache_hits:
        return "All cores are loading. Files that the cache has now kept need not be decoded again."
    return "All cores are loading. Add cores, or keep a slow function's results with shmstage.memoize."


class CacheWatch:
    """Warns once if a loader's first reads give the run's cache nothing to keep."""

    def __init__(self) -> None:
        self._reads_left = READS_BEFORE_WARNING

    def __bool__(self) -> bool:
        return self._reads_left > 0

    def note(self, stats: LoaderStats, dataset: Any, reads: int) -> None:
        if stats.cache_hits or stats.cache_misses:
            self._reads_left = 0
            return
        self._reads_left -= reads
        if not self:
            warn_caller(nothing_to_keep(dataset), UserWarning)


def add_batch(stats: LoaderStats, task: Task, costs: Costs, work: Work | None) -> None:
    """Adds one batch's costs to the stats."""
    stats.loading_seconds += costs.loading
    stats.collating_seconds += costs.collating
    stats.waiting_for_room_seconds += costs.waiting_for_room
    stats.waiting_for_storage_seconds += costs.waiting_for_storage
    stats.cache_hits += round(costs.cache_hits)
    stats.cache_misses += round(costs.cache_misses)
    stats.cache_refused_bytes += round(costs.cache_refused_bytes)
    if work:
        stats.replaced.update(work.calls)
        stats.step_seconds.update(work.seconds)
        stats.left_alone |= work.left_alone
    seconds = costs.loading + costs.collating
    if len(stats.slowest) < SLOWEST_KEPT or seconds > stats.slowest[-1].seconds:
        # A sampler may refill the list that it has yielded.
        indices = task.indices.copy() if type(task.indices) is list else task.indices
        batch = SlowBatch(seconds, stats.batches if task is NEXT_BATCH else task.number, indices)
        stats.slowest = tuple(sorted((*stats.slowest, batch), key=lambda slow: -slow.seconds)[:SLOWEST_KEPT])
