"""`freeze=True`: whole samples by their index, until the user says that they have changed."""

import contextlib
import copy
import operator
import os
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
        fingerprint = Fingerprint(dataset) if settings.is_shared else None
        group = digest_of(fingerprint.digest(), settings.version) if fingerprint else os.urandom(16)
        self.store, self._length = Store(settings, memory, group), len(dataset)
        self._former = fingerprint and FormerSamples(self.store, fingerprint, self._length)

    def for_a_copy(self) -> "Frozen":
        """The samples of a copy of the dataset. It shares these only under a name, where nobody drops them."""
        clone, store = copy.copy(self), self.store
        if not store.settings.shared_name:
            group = digest_of(store.group, "copy") if store.settings.path else os.urandom(16)
            clone.store = Store(store.settings, store.memory, group)
        return clone

    def start_afresh(self, dataset: Any, change: Any) -> None:
        """Begins a new group. Processes that make the same change to the same group share the new one."""
        former, settings = self.store, self.store.settings
        digest = Digester()
        state = Fingerprint(dataset).digest() if settings.is_shared else digest(change) + digest.whole_large_arrays()
        group = digest_of(state, former.group)
        self.store, self._length, self._former = Store(settings, former.memory, group), len(dataset), None
        if former.group and not settings.shared_name:  # under a name, other jobs may still read them
            former.memory.drop_group(former.group)

    def sample(self, dataset: Any, index: Any) -> Any:
        if (length := len(dataset)) != self._length:
            self.start_afresh(dataset, length)
        if not -length <= (position := operator.index(index)) < length:
            raise IndexError(f"index {position} is out of range for a dataset of {length} samples")
        position, store = position % length, self.store
        try:
            if self._former and (arrays := self._former.get(store, position)):
                store.count(1, 0)
                return codec.unpack(arrays)
            digest = digest_of(store.group, position)
            sample = results.result_of(store, digest, lambda: _sample_of(dataset, position), f"sample {position}")
        except Exception as error:
            add_note(error, f"The cache was loading sample {position}.")
            raise
        store.require_room_for_any(min(length, MISSES_BEFORE_REFUSAL))
        return sample
