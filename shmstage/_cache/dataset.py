"""CachedDataset: a dataset whose files are decoded once, or with `freeze=True` whose samples are loaded once."""

from __future__ import annotations

import abc
import copy
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from shmstage._adapters import reading
from shmstage._base import torch_internals
from shmstage._base.arguments import flag, refuse
from shmstage._base.errors import warn_caller
from shmstage._cache import format_1, results
from shmstage._cache.frozen import Frozen
from shmstage._cache.store import CacheStats, Settings, Store, stats_of
from shmstage._containers.cache_memory import HITS, MISSES, READS, Memory

T = TypeVar("T")
_OWN_ATTRIBUTES = ("_dataset", "_transform", "_decoded", "_frozen", "__class__")


class _Wrapper:
    """What every kind of CachedDataset has. Exactly one of `_decoded` and `_frozen` is set."""

    _dataset: Any
    _transform: Callable[[Any], Any] | None
    _decoded: Store | None
    _frozen: Frozen | None

    def _open(self, settings: Settings, memory: Memory, *, freeze: bool) -> None:
        self._frozen = Frozen(self._dataset, settings, memory) if freeze else None
        self._decoded = None if freeze else Store(settings, memory)

    @property
    def _store(self) -> Store:
        store = self._frozen.store if self._frozen else self._decoded
        assert store
        return store

    def _match_dataset(self) -> None:
        """Takes the class that has the dataset's protocol, and is one of torch's datasets if torch is imported."""
        if type(self).__module__ == "shmstage":
            is_stream, has_length = _is_stream(self._dataset), hasattr(self._dataset, "__len__")
            self.__class__ = _variant(is_stream, has_length, torch_internals.is_loaded())

    @property
    def dataset(self) -> Any:
        """The dataset that this cache wraps."""
        return self._dataset

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"a CachedDataset has no attribute {name!r}")
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Sets an attribute on the dataset, if that takes attributes. A subclass's attributes are its own."""
        is_ours = name in _OWN_ATTRIBUTES or hasattr(type(self), name) or type(self).__module__ != "shmstage"
        is_theirs = not is_ours and (hasattr(self._dataset, name) or hasattr(self._dataset, "__dict__"))
        if is_theirs and (not name.startswith("_") or hasattr(self._dataset, name)):
            self._assign(name, value)
        else:
            super().__setattr__(name, value)

    def _assign(self, name: str, value: Any) -> None:
        if self._frozen:
            self._frozen.assign(self._dataset, name, value)
        else:
            setattr(self._dataset, name, value)

    @property
    def transform(self) -> Any:
        """The transform that this cache was given, or else the dataset's."""
        return getattr(self._dataset, "transform", None) if self._transform is None else self._transform

    @transform.setter
    def transform(self, transform: Any) -> None:
        if self._transform is None and hasattr(self._dataset, "transform"):
            self._assign("transform", transform)
        else:
            self._transform = transform

    def set_epoch(self, epoch: int) -> None:
        """Pass the epoch on to the dataset, if that has `set_epoch`. Frozen samples stay."""
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(epoch)

    def clear(self) -> None:
        """Start afresh. That removes all that is under its name and that this user has in its folder."""
        if self._frozen:
            self._frozen.clear(self._dataset)
        else:
            self._store.clear(all_groups=True)

    def stats(self) -> CacheStats:
        """Return the cache's hits, misses and size, over all processes. It never waits."""
        return stats_of(self._store.memory)

    def _transformed(self, sample: Any) -> Any:
        if self._transform is None:
            return sample
        return self._transform(sample if self._frozen else results.private_copy(sample))

    def _read(self, count: int, function: Callable[..., T], *arguments: Any) -> T:
        """Calls a function that reads so many samples, with the decoders served."""
        if not (store := self._decoded):
            return function(*arguments)
        result, memory = reading.with_cache(store).call(function, *arguments), store.memory
        if memory.count(MISSES) or memory.count(HITS):
            store.require_room_for_any()
        elif 0 <= memory.count(READS, count) - reading.READS_BEFORE_WARNING < count:
            warn_caller(reading.nothing_to_keep(self._dataset), UserWarning)
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (CachedDataset if type(self).__module__ == "shmstage" else type(self),), vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._match_dataset()

    def __copy__(self) -> Any:
        """Copies the dataset too, so that an assignment changes only one of the two. They share the memory."""
        vars(clone := object.__new__(type(self))).update(vars(self), _dataset=copy.copy(self._dataset))
        if self._frozen:
            clone._frozen = self._frozen.for_a_copy()
        return clone

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Copies the dataset, with an empty cache that has no name or path, as the copy is likely to be changed."""
        clone = memo[id(self)] = object.__new__(type(self))
        vars(clone).update(copy.deepcopy(vars(self) | {"_decoded": None, "_frozen": None}, memo))
        settings = Settings(self._store.settings.memory_limit)
        clone._open(settings, settings.open_memory(), freeze=bool(self._frozen))
        return clone

    def _digested(self) -> Any:
        """What stands for this cache in the fingerprint of a dataset that holds it."""
        return self._dataset, self._transform, bool(self._frozen)

    def __repr__(self) -> str:
        what = f"{len(self._dataset)} samples" if isinstance(self, _Sized) else type(self._dataset).__name__
        return f"<shmstage.CachedDataset of {what}>"


class _Sized(_Wrapper):
    def __len__(self) -> int:
        return self._frozen.check_length(self._dataset) if self._frozen else len(self._dataset)


class _Indexed(_Wrapper):
    def _untransformed(self, index: Any) -> Any:
        is_one = hasattr(index, "__index__") and not getattr(index, "ndim", 0)
        if self._frozen and is_one:  # what a list or a slice gives is the dataset's own affair
            return self._frozen.sample(self._dataset, index)
        if not self._frozen and not hasattr(self._dataset, "__getitem__"):
            return self._dataset.__getitems__([index])[0]
        return self._dataset[index]

    def _one(self, index: Any) -> Any:
        return self._transformed(self._untransformed(index))

    def _many(self, indices: list[Any]) -> Any:
        if self._frozen or not (get_many := getattr(self._dataset, "__getitems__", None)):
            if self._frozen or self._transform is not None:
                return [self._one(index) for index in indices]
            return [self._dataset[index] for index in indices]
        return get_many(indices) if self._transform is None else [self._transformed(one) for one in get_many(indices)]

    def __getitem__(self, index: Any) -> Any:
        return self._read(1, self._one, index)

    def __getitems__(self, indices: Iterable[int]) -> Any:
        """The samples at these indices. Loaders call this for a whole batch."""
        if type(self).__getitem__ is not _Indexed.__getitem__:
            return [self[index] for index in indices]
        return self._read(len(indices := list(indices)), self._many, indices)


class _Iterated(_Wrapper):
    def __iter__(self) -> Iterator[Any]:
        return _Iterator(self, self._read(0, iter, self._dataset))


class _Iterator:
    """An iterator of a cached stream. It has the attributes of the dataset's own, such as `state_dict`."""

    def __init__(self, cache: _Wrapper, iterator: Iterator[Any]) -> None:
        self._cache, self._iterator = cache, iterator

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._iterator, name)

    def __iter__(self) -> _Iterator:
        return self

    def __next__(self) -> Any:
        return self._cache._read(1, lambda: self._cache._transformed(next(self._iterator)))


class CachedDataset(_Indexed, _Sized, metaclass=abc.ABCMeta):
    """A dataset whose files are decoded once, for all workers and epochs, and with a name for all jobs.

    The dataset's own code runs at every read, so the samples are its own, random draws included. The cache keeps what
    Pillow, OpenCV, soundfile and torchvision decode meanwhile, by the content of each file. It has the dataset's
    attributes. When it is full it keeps what it has, and the rest is decoded each time.

    Args:
        dataset: Any map-style or iterable dataset.
        memory_limit: The most bytes that it takes, or text such as "8GiB". 0 is no limit.
        transform: Is called on a private copy of each sample, whenever it is read.
        shared_name: Jobs on this host that give the same name share one cache, which goes with the last of them.
        container: The namespace of that name.
        version: Change it when frozen samples change.
        path: A folder in which it also keeps its entries, for later jobs and beyond `memory_limit`.
        disk_limit: The most bytes in that folder. 0 is no limit. By default it leaves a fifth of the disk free.
        freeze: Keep whole samples by their index, and skip the dataset's code from then on. They stay until `clear()`,
            an assignment through the cache, or a change of length. Reading them trusts their writers.

    Raises:
        InvalidArgumentError: An option is wrong, or the folder cannot be used. On a read: a sample that is to be
            frozen cannot be pickled.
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
        disk_limit: int | str | None = None,
        freeze: bool = False,
    ) -> None:
        if not any(hasattr(dataset, name) for name in ("__getitem__", "__getitems__", "__iter__")):
            raise refuse("dataset", dataset, "one with __getitem__, or with __iter__")
        if torch_internals.is_instance(dataset, "IterDataPipe"):
            raise refuse("dataset", dataset, "no DataPipe, which loaders would not shard. Use enable(cache=) for it.")
        if flag("freeze", freeze) and (_is_stream(dataset) or not hasattr(dataset, "__len__")):
            raise refuse("dataset", dataset, "a map-style one with __len__, as freeze=True keeps samples by index")
        if transform is not None and not callable(transform):
            raise refuse("transform", transform, "a function")
        settings = Settings.checked(memory_limit, shared_name, container, path, disk_limit, version)
        self._dataset, self._transform = dataset, transform
        self._open(settings, settings.open_memory(), freeze=bool(freeze))
        if self._decoded and self._decoded.disk:
            format_1.remove_superseded(self._decoded.disk, dataset)
        self._match_dataset()


def _is_stream(dataset: Any) -> bool:
    if torch_internals.is_instance(dataset, "IterableDataset"):
        return True
    is_indexed = hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__")
    return not is_indexed or (hasattr(dataset, "__iter__") and not hasattr(dataset, "__len__"))


@functools.cache
def _variant(is_stream: bool, has_length: bool, with_torch: bool) -> type:
    """A class like CachedDataset with only these methods, since loaders tell kinds of dataset by their methods."""
    bases: list[type] = [_Iterated if is_stream else _Indexed, *[_Sized] * has_length]
    if bases == [_Indexed, _Sized]:
        bases = [CachedDataset]
        if not with_torch:
            return CachedDataset
    if with_torch:
        bases.append(getattr(sys.modules["torch"].utils.data, "IterableDataset" if is_stream else "Dataset"))
    variant: type[Any] = abc.ABCMeta("CachedDataset", tuple(bases), {"__module__": "shmstage"})
    return CachedDataset.register(variant)


def unwrapped(dataset: Any) -> Any:
    """The dataset inside a cache that runs it at every read, or else the dataset itself."""
    return dataset._dataset if isinstance(dataset, _Wrapper) and dataset._decoded else dataset


def with_dataset(holder: Any, dataset: Any) -> Any:
    """The reverse of `unwrapped`: this dataset, inside the same cache as the holder's if that is one."""
    if unwrapped(holder) is holder:
        return dataset
    vars(clone := object.__new__(type(holder))).update(vars(holder), _dataset=dataset)
    return clone


def in_two_steps(dataset: Any) -> tuple[Callable[[Any], Any], Callable[[Any], Any]] | None:
    """A frozen cache's read as its load and its transform, so that threads can do the first. None for any other."""
    if isinstance(dataset, _Indexed) and dataset._frozen and type(dataset).__getitem__ is _Indexed.__getitem__:
        return dataset._untransformed, dataset._transformed
    return None
