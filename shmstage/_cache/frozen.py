"""`freeze=True`: whole samples by their index, until the user says that they have changed."""

import contextlib
import copy
import dataclasses
import operator
import os
from collections.abc import Callable
from typing import Any

from shmstage._adapters.reading import digest_of
from shmstage._base.arguments import refuse
from shmstage._base.errors import add_note
from shmstage._cache import results
from shmstage._cache.fingerprint import Fingerprint
from shmstage._cache.format_1 import FormerSamples
from shmstage._cache.store import MISSES_BEFORE_REFUSAL, Settings, Store
from shmstage._containers import codec
from shmstage._containers.cache_memory import Memory
from shmstage._containers.digest import Digester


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


class Frozen:
    """A dataset's frozen samples. They are one group of its store, and each change of the dataset begins another."""

    def __init__(self, dataset: Any, settings: Settings, memory: Memory) -> None:
        self._settings, self._memory, self._group, self._fingerprint = settings, memory, b"", b""
        self._begin(dataset, None if settings.is_shared else os.urandom(16))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_memory": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _memory=state["store"].memory)

    def _begin(self, dataset: Any, group: bytes | None, *, is_fresh: bool = False) -> None:
        """Takes this group, or else that of the dataset's fingerprint. A fresh one differs from the present one."""
        fingerprint = None
        if group is None:
            fingerprint = Fingerprint(dataset)
            group = digest_of(fingerprint.digest(), self._settings.version)
            is_same, self._fingerprint = is_fresh and group == self._fingerprint, group
            if is_same:  # so what has changed is something that no fingerprint has
                fingerprint, group = None, digest_of(self._group, "again")
        self.store, self._group, self._length = Store(self._settings, self._memory, group), group, len(dataset)
        self._former = fingerprint and FormerSamples(self.store, fingerprint, self._length)
        self._open_store: Store | None = self.store  # into which a load may still go

    def for_a_copy(self) -> "Frozen":
        """The samples of a copy of the dataset. They are its own and not on disk, until something is assigned to it."""
        clone, settings = copy.copy(self), dataclasses.replace(self._settings, path=None)
        clone._group, clone._fingerprint, clone._former = os.urandom(16), b"", None
        clone.store = clone._open_store = Store(settings, self._memory, clone._group)
        return clone

    def clear(self, dataset: Any) -> None:
        self._open_store = None
        self.store.clear(all_groups=True)
        self._begin(dataset, None if self._settings.is_shared else self._group)

    def assign(self, dataset: Any, name: str, value: Any) -> None:
        """Sets an attribute, and begins a new group. Processes that make the same assignment share that."""
        self._open_store = None
        try:
            setattr(dataset, name, value)
        finally:
            digest = Digester()
            self._start_afresh(
                dataset, lambda: digest_of(digest(value), digest.whole_large_arrays(), name, self._group)
            )

    def check_length(self, dataset: Any) -> int:
        if (length := len(dataset)) != self._length:
            self._start_afresh(dataset, lambda: os.urandom(16))
        return length

    def _start_afresh(self, dataset: Any, private_group: Callable[[], bytes]) -> None:
        former = self._group
        self._begin(dataset, None if self._settings.is_shared else private_group(), is_fresh=True)
        if not self._settings.shared_name:  # under a name, other jobs may still read them
            self._memory.drop_group(former)

    def sample(self, dataset: Any, index: Any) -> Any:
        length = self.check_length(dataset)
        if not -length <= (position := operator.index(index)) < length:
            raise IndexError(f"index {position} is out of range for a dataset of {length} samples")
        position, store = position % length, self.store
        try:
            if self._former and (arrays := self._former.get(store, position)):
                store.count(1, 0)
                return codec.unpack(arrays)
            sample = results.result_of(
                store,
                digest_of(store.group, position),
                lambda: _sample_of(dataset, position),
                f"sample {position}",
                may_keep=lambda: self._open_store is store,
                may_evict=bool(self._settings.shared_name),  # otherwise all that is kept is this dataset's
            )
        except Exception as error:
            add_note(error, f"The cache was loading sample {position}.")
            raise
        store.require_room_for_any(min(length, MISSES_BEFORE_REFUSAL))
        return sample
