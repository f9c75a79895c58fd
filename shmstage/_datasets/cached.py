"""CachedDataset: each sample is loaded once, and kept in shared memory as a pickle and its arrays."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import operator
import time
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from shmstage._base import torch_internals
from shmstage._base.arguments import byte_count, refuse, show_bytes
from shmstage._base.errors import add_note
from shmstage._containers import codec
from shmstage._containers.internals import Arrays, Internals
from shmstage._containers.stores import HITS, MISSES, SampleStore

PATIENCE = 2.0  # seconds for a sample that another process is loading, as that one may be stopped or stuck


@dataclasses.dataclass(frozen=True)
class CacheStats:
    """Over all the processes that use the cache, since it was created.

    Attributes:
        hits: Samples that came from the cache.
        misses: Samples that were loaded.
        nbytes: Of what it keeps.
        samples: How many it keeps.
    """

    hits: int
    misses: int
    nbytes: int
    samples: int


def _sample_of(dataset: Any, index: int) -> Any:
    if not hasattr(dataset, "__getitems__"):
        return dataset[index]
    if hasattr(dataset, "__getitem__"):
        with contextlib.suppress(NotImplementedError):  # as that of torch's base class is
            return dataset[index]
    batch = dataset.__getitems__([index])
    if not isinstance(batch, list) or len(batch) != 1:
        raise refuse(f"the dataset's __getitems__([{index}])", batch, "a list of one sample. Give it a __getitem__.")
    return batch[0]


class CachedDataset:
    """A map-style dataset whose samples are loaded once, for all workers and epochs, and with a name for all jobs.

    Whatever is random must be in `transform`, since the dataset's own draws are cached too. When the limit or shared
    memory is reached, the cache keeps what it has, and the rest is loaded each time. Reading it trusts its writers.

    Args:
        dataset: Anything with `__len__` and `__getitem__`, whose samples can be pickled.
        memory_limit: The most bytes of samples that are kept, or text such as "8GiB". 0 is no limit.
        transform: Is called on a private copy of each sample, whenever it is read.
        shared_name: Jobs on this host that give the same name share one cache, which goes with the last of them.
        container: The namespace of that name.
        version: Change it when the samples change. A name whose cache has another version or length is refused.

    Raises:
        InvalidArgumentError: The name has other samples, or on a read, that sample cannot be pickled.
    """

    __module__ = "shmstage"

    def __init__(
        self,
        dataset: Any,
        memory_limit: int | str,
        *,
        transform: Callable[[Any], Any] | None = None,
        shared_name: str = "",
        container: str = "",
        version: str = "",
    ) -> None:
        is_indexed = hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__")
        if not is_indexed or not hasattr(dataset, "__len__") or torch_internals.is_instance(dataset, "IterableDataset"):
            raise refuse("dataset", dataset, "a map-style one, with __getitem__ and __len__")
        if transform is not None and not callable(transform):
            raise refuse("transform", transform, "a function")
        if not isinstance(version, str):
            raise refuse("version", version, "text")
        limit = byte_count("memory_limit", memory_limit)
        self._dataset, self.transform, self._length = dataset, transform, len(dataset)
        self._store = SampleStore(limit, shared_name, container, f" of length {self._length} and version {version!a}")
        self._is_full = False  # as far as this process has seen
        if (stored := Internals(self._store).description).memory_limit != limit:
            kept = show_bytes(stored.memory_limit) if stored.memory_limit else "none"
            warnings.warn(f"{stored.label} keeps its first job's memory_limit: {kept}.", RuntimeWarning, stacklevel=2)

    @property
    def dataset(self) -> Any:
        """The one that it wraps. It cannot be replaced, since the cache has its samples."""
        return self._dataset

    def __deepcopy__(self, memo: dict[int, Any]) -> CachedDataset:
        """The copy has an empty cache of its own, without a name, as its dataset is likely to be changed."""
        twin = memo[id(self)] = copy.copy(self)
        vars(twin).update(copy.deepcopy({**vars(self), "_store": None}, memo))
        stored = Internals(self._store).description
        twin._store, twin._is_full = SampleStore(stored.memory_limit, "", "", stored.contents), False
        return twin

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        return self._samples([index])[0]

    def __getitems__(self, indices: Iterable[int]) -> list[Any]:
        """Loaders call this for a whole batch."""
        if type(self).__getitem__ is not CachedDataset.__getitem__:
            return [self[index] for index in indices]
        return self._samples(indices)

    def stats(self) -> CacheStats:
        """Hits, misses and size, over all processes. It never waits."""
        info = self._store.stats()
        return CacheStats(self._store.tally(HITS), self._store.tally(MISSES), info.nbytes, info.size)

    def __repr__(self) -> str:
        return f"<shmstage.CachedDataset of {self._length} samples>"

    def _key(self, index: Any) -> int:
        position = operator.index(index)
        if not -self._length <= position < self._length:
            raise IndexError(f"index {position} is out of range for a dataset of {self._length} samples")
        return position % self._length

    def _samples(self, indices: Iterable[int]) -> list[Any]:
        """Jobs with one order meet at the same samples. So rather than wait for one, a job loads those after it."""
        keys, samples = list(map(self._key, indices)), []
        ahead: dict[int, Arrays | None] | None = None
        for place, key in enumerate(keys):
            try:
                arrays = (ahead and ahead.pop(place)) or self._unless_being_loaded(key)
                if arrays is None and ahead is None:
                    ahead = {}
                    for later, key in enumerate(keys[place + 1 :], place + 1):
                        ahead[later] = self._unless_being_loaded(key)
                    key = keys[place]
                sample = codec.unpack(arrays or self._once_loaded(key))
                samples.append(sample if self.transform is None else self.transform(sample))
            except Exception as error:
                add_note(error, f"The cache was loading sample {key}.")
                raise
        return samples

    def _cached(self, key: int) -> Arrays | None:
        if arrays := self._store.copy_of(key):
            self._store.tally(HITS, 1)
        return arrays

    def _unless_being_loaded(self, key: int) -> Arrays | None:
        if arrays := self._cached(key):
            return arrays
        if self._is_full:  # so whoever else is loading it will not keep it either
            return self._load(key)
        with self._store.loading(key) as is_ours:
            return (self._cached(key) or self._load(key)) if is_ours else None

    def _once_loaded(self, key: int) -> Arrays:
        start = time.monotonic()
        while (arrays := self._unless_being_loaded(key)) is None and (waited := time.monotonic() - start) < PATIENCE:
            time.sleep(0.0005 + waited / 8)
        return arrays or self._load(key)

    def _load(self, key: int) -> Arrays:
        """It returns copies, so that a sample is the same whether or not it is kept, and is never the dataset's."""
        sample = _sample_of(self._dataset, key)
        self._store.tally(MISSES, 1)
        arrays = [array.copy() for array in codec.pack_item(sample, "sample", key)]
        self._is_full = not self._store.keep(key, arrays)
        return tuple(arrays)
