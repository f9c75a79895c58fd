"""CachedDataset: what no draw decides of each sample is loaded once, and kept in shared memory."""

from __future__ import annotations

import copy
import dataclasses
import functools
import operator
import os
import pickle
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from shmstage._base import caching, torch_internals
from shmstage._base.arguments import MEMORY_BYTES, byte_count, flag, refuse, show_bytes
from shmstage._base.errors import Error
from shmstage._containers.internals import Internals
from shmstage._containers.stores import HITS, MISSES, SampleStore
from shmstage._datasets.disk import DiskStore
from shmstage._datasets.reader import Reader

_LABEL_BYTES = 16


def checked_limit(name: str, size: Any) -> int:
    if (limit := byte_count(name, size)) > MEMORY_BYTES:
        raise refuse(name, size, f"at most this machine's memory, {show_bytes(MEMORY_BYTES)}")
    return limit


@dataclasses.dataclass(frozen=True)
class CacheStats:
    """A cache's hits, misses and size, over all the processes that use it, since it was created.

    Attributes:
        hits: Samples that came from the cache.
        misses: Samples that were loaded.
        nbytes: Of what it keeps in memory.
        samples: How many it keeps in memory.
    """

    hits: int
    misses: int
    nbytes: int
    samples: int


class CachedDataset:
    """A map-style dataset whose samples are loaded once, for all workers and epochs, and with a name for all jobs.

    It gives what the dataset would, random draws included, and has the dataset's attributes. The steps of the dataset's
    transforms from the first random one on are run at each read. When the limit or shared memory is reached, the cache
    keeps what it has, and the rest is loaded each time. Reading it trusts its writers.

    Args:
        dataset: Anything with `__len__` and `__getitem__`, whose samples can be pickled.
        memory_limit: The most bytes that it takes, or text such as "8GiB". 0 is no limit.
        transform: Is called on a private copy of each sample, whenever it is read.
        shared_name: Jobs on this host that give the same name share one cache, which goes with the last of them.
        container: The namespace of that name.
        version: Change it when the samples change. A name whose cache has another version or length is refused.
        path: A folder in which it also keeps the samples, for later jobs and beyond `memory_limit`.
        freeze: Keep each sample whole, with the first draws that were made for it.

    Raises:
        InvalidArgumentError: The name has another length or version. On a read: that sample cannot be pickled, or
            the dataset is random outside its transforms.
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
        path: str | os.PathLike[str] | None = None,
        freeze: bool = False,
    ) -> None:
        is_indexed = hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__")
        if not is_indexed or not hasattr(dataset, "__len__") or torch_internals.is_instance(dataset, "IterableDataset"):
            raise refuse("dataset", dataset, "a map-style one, with __getitem__ and __len__")
        if transform is not None and not callable(transform):
            raise refuse("transform", transform, "a function")
        if not isinstance(version, str):
            raise refuse("version", version, "text")
        limit, self._freeze = checked_limit("memory_limit", memory_limit), flag("freeze", freeze)
        disk = None if path is None else DiskStore(path, version)
        self._transform = transform
        self._become_torch_dataset()
        self._store = SampleStore(limit, shared_name, container, f" of length {len(dataset)} and version {version!a}")
        self._reader = Reader(dataset, self._store, disk, freeze=self._freeze)
        if (stored := Internals(self._store).description).memory_limit != limit:
            kept = show_bytes(stored.memory_limit) if stored.memory_limit else "none"
            warnings.warn(f"{stored.label} keeps its first job's memory_limit: {kept}.", RuntimeWarning, stacklevel=2)

    def _become_torch_dataset(self) -> None:
        if type(self) is CachedDataset and torch_internals.is_loaded():
            self.__class__ = _as_torch_dataset()

    @property
    def dataset(self) -> Any:
        """The dataset that this cache wraps."""
        return self._reader.dataset

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"a CachedDataset has no attribute {name!r}")
        return getattr(self.dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Sets an attribute on the dataset, if it comes from there. A subclass's attributes are its own."""
        is_ours = name.startswith("_") or hasattr(type(self), name) or type(self).__module__ != "shmstage"
        if is_ours or not hasattr(self.dataset, name):
            super().__setattr__(name, value)
        else:
            setattr(self.dataset, name, value)
            self._reader.look_again()

    @property
    def transform(self) -> Any:
        """The transform that this cache was given, or else the dataset's."""
        return getattr(self.dataset, "transform", None) if self._transform is None else self._transform

    @transform.setter
    def transform(self, transform: Any) -> None:
        if self._transform is None and hasattr(self.dataset, "transform"):
            self.dataset.transform = transform
            self._reader.look_again()
        else:
            self._transform = transform

    def set_epoch(self, epoch: int) -> None:
        """Pass the epoch on to the dataset, if that has `set_epoch`.

        If this changes its settings, the cache starts afresh.
        """
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        self._reader.look_again()

    def clear(self) -> None:
        """Start afresh. That removes all samples under its name and in its folder, other datasets' too."""
        self._reader.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the cache. Its handle is pickled apart, so that the rest loads even if the container has gone."""
        stored, kind = Internals(self._store).description, type(self)
        state = vars(self) | {"_store": (pickle.dumps(self._store), stored.memory_limit, stored.contents)}
        kind = CachedDataset if torch_internals.is_loaded() and kind is _as_torch_dataset() else kind
        return object.__new__, (kind,), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        pickled, limit, contents = state["_store"]
        try:
            self._store = pickle.loads(pickled)
        except Error:
            self._store = SampleStore(limit, "", "", contents)
        self._reader.store = self._store
        self._become_torch_dataset()

    def __copy__(self) -> CachedDataset:
        vars(clone := object.__new__(type(self))).update(vars(self))
        return clone

    def __deepcopy__(self, memo: dict[int, Any]) -> CachedDataset:
        """Copies the dataset, with an empty cache that has no name or path, as the copy is likely to be changed."""
        clone = memo[id(self)] = copy.copy(self)
        vars(clone).update(copy.deepcopy(vars(self) | {"_store": None, "_reader": None}, memo))
        stored = Internals(self._store).description
        clone._store = SampleStore(stored.memory_limit, "", "", stored.contents)
        clone._reader = Reader(copy.deepcopy(self.dataset, memo), clone._store, freeze=self._freeze)
        return clone

    def _digested(self) -> Any:
        """What stands for this cache in the fingerprint of a dataset that holds it."""
        return self.dataset, self._transform, self._freeze

    def __len__(self) -> int:
        self._reader.identity.watch.is_suspected = True
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        if _is_one(index):
            return self._reader.samples(self._positions([index]), len(self.dataset), self._transform)[0]
        sample = self.dataset[index]  # what a list or a slice gives is the dataset's own affair
        return sample if self._transform is None else self._transform(sample)

    def __getitems__(self, indices: Iterable[int]) -> list[Any]:
        """The samples at these indices. Loaders call this for a whole batch."""
        indices = list(indices)
        if type(self).__getitem__ is not CachedDataset.__getitem__ or not all(type(one) is int for one in indices):
            return [self[index] for index in indices]
        positions = self._positions(indices)
        if len(indices) > 1 and not self._store.add_to_counter(HITS):  # after a hit, some process has tried
            self._reader.try_as_a_batch(positions)
        return self._reader.samples(positions, len(self.dataset), self._transform)

    def _positions(self, indices: list[Any]) -> list[int]:
        length, positions = len(self.dataset), list(map(operator.index, indices))
        for position in positions:
            if not -length <= position < length:
                raise IndexError(f"index {position} is out of range for a dataset of {length} samples")
        return [position % length for position in positions]

    def _preload(self, indices: list[Any], in_threads: caching.Map) -> None:
        """Loads the samples that the cache lacks, in a loader's threads, before the loader reads them."""
        if positions := self._positions(list(filter(_is_one, indices))):
            self._reader.try_as_a_batch(positions)
            self._reader.preload(positions, in_threads)

    def stats(self) -> CacheStats:
        """Return the cache's hits, misses and size, over all processes. It never waits."""
        store = self._store
        labels, info = int(store.label() is not None), store.stats()
        return CacheStats(
            store.add_to_counter(HITS),
            store.add_to_counter(MISSES),
            info.nbytes - labels * _LABEL_BYTES,
            info.size - labels,
        )

    def __repr__(self) -> str:
        return f"<shmstage.CachedDataset of {len(self.dataset)} samples>"


def _is_one(index: Any) -> bool:
    return hasattr(index, "__index__") and not getattr(index, "ndim", 0)


@functools.cache
def _as_torch_dataset() -> type:
    return type("CachedDataset", (CachedDataset, sys.modules["torch"].utils.data.Dataset), {"__module__": "shmstage"})
