"""One process's reading of a cache: where each sample is found, who loads it, and when it is compared."""

from __future__ import annotations

import collections
import contextlib
import os
import threading
import time
from typing import Any

from shmstage._base import caching
from shmstage._base.arguments import show_bytes
from shmstage._base.errors import CancelledError, DeadlineExceededError, InvalidArgumentError, add_note
from shmstage._containers import codec
from shmstage._containers.internals import Arrays, Internals
from shmstage._containers.stores import HITS, LABEL_KEY, MISSES, SampleStore
from shmstage._datasets import checks
from shmstage._datasets.disk import DiskStore
from shmstage._datasets.identity import Identity
from shmstage._datasets.split import Split, Unfinished, sample_of

PATIENCE = 2.0  # seconds for a sample that another process is loading, as that one may be stopped or stuck
READS_BETWEEN_COMPARISONS = 32  # at least, so that reading one sample again and again does not load it each time


class Reader:
    """Reads samples through a cache.

    A key is the index plus the dataset's identity, so no dataset reads another's samples.

    Args:
        has_own_label: The store is for several datasets of one job, and each has a label for its latest identity.
    """

    def __init__(
        self,
        dataset: Any,
        store: SampleStore,
        disk: DiskStore | None = None,
        *,
        freeze: bool = False,
        has_own_label: bool = False,
    ) -> None:
        self.dataset, self.store, self._disk, self._freeze = dataset, store, disk, freeze
        self._is_shared = bool(self._name or disk) and not has_own_label
        self.identity = Identity(dataset, freeze=freeze, is_shared=self._is_shared)
        self._label_key = LABEL_KEY - has_own_label * (1 + self.identity.fingerprint.number(lambda path: True))
        self._compared = collections.Counter[Any]()
        self._split: Split | None = None  # until it has looked at the dataset
        self._preloaded: dict[int, Any] = {}  # by key
        self._is_full, self._has_tried_a_batch = False, freeze
        self._first_key = self._reads = 0
        self._locks: dict[int, Any] = {}  # by pid

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"store": None, "_split": None, "_preloaded": {}, "_locks": {}}

    @property
    def _name(self) -> str:
        return Internals(self.store).description.shared_name

    def look_again(self) -> None:
        """Has the next read take the dataset's fingerprint anew."""
        self._split, self._is_full = None, False

    def clear(self) -> None:
        self.store.clear()
        if self._disk:
            self._disk.remove()
        self.identity.forget_files()
        self.look_again()

    def _alone(self) -> Any:
        """The lock under which a thread loads alone, or its draws would be taken for those of another's load."""
        if (pid := os.getpid()) not in self._locks:
            self._locks.setdefault(pid, threading.RLock())
            self.look_again()
        return contextlib.nullcontext() if self._freeze else self._locks[pid]

    def current_split(self, reads: int = 0) -> Split:
        """The dataset's split, after a look at the dataset if one is due. If that has changed, so do its keys."""
        identity, former = self.identity, self.identity.number
        if self._split is not None and not identity.should_look(reads):
            return self._split
        split = identity.look()
        if identity.number != former:
            self._is_full = False
            self._compared.clear()
        if self._split is None or self._reads >= min(len(self.dataset), READS_BETWEEN_COMPARISONS):
            self._compared["hits"] = self._reads = 0
        self._first_key, self._split = self._claim_keys(), split
        if self._disk:
            self._disk.select(identity.settings, identity.number)
        return split

    def _claim_keys(self) -> int:
        """Frees the room of the samples from before a change. Other jobs' samples under the same name stay."""
        store, number, label = self.store, self.identity.number, self.store.label(self._label_key)
        has_own_label = self._label_key != LABEL_KEY
        may_empty = self.identity.has_changed or not (self._name or has_own_label)
        with contextlib.suppress(DeadlineExceededError, CancelledError):
            if label and label[0] != number and may_empty:
                store.drop(self._label_key, label[1], PATIENCE) if self._name or has_own_label else store.clear(
                    timeout=PATIENCE
                )
                if self._disk and self.identity.has_changed:
                    self._disk.remove(label[0])
            # Release 0.2 set no label, and kept each sample under its index.
            is_of_0_2 = not (label or may_empty or has_own_label) and store.has_small_keys(PATIENCE)
            store.set_label(self._label_key, number, 0 if is_of_0_2 else number)
        label = store.label(self._label_key)
        return label[1] if label and label[0] == number else number

    def preload(self, indices: list[int], in_threads: caching.Map) -> None:
        """Loads the samples that are not kept, for the next reads.

        If any draws, those reads load them again one by one.
        """
        with self._alone():
            split, first = self.current_split(len(indices)), self._first_key
            lacking = [index for index in dict.fromkeys(indices) if not self._is_kept(index)]

            def load(index: int) -> dict[int, Any]:
                with contextlib.suppress(Exception):  # its read reports that
                    loaded = sample_of(self.dataset, index) if self._freeze else split.load_unwatched(index)
                    return {first + index: (loaded, _packed(loaded, index))}
                return {}

            before = split.generators.snapshot()
            self._preloaded = {
                key: each
                for found in in_threads(load, lacking, split.clone if not self._freeze else self.dataset)
                for key, each in found.items()
            }
            if before.has_moved() and not self._freeze:
                before.restore()
                self._preloaded = {}

    def _is_kept(self, index: int) -> bool:
        return bool(self.store.copy_of(self._first_key + index) or (self._disk and self._disk.location_of(index)))

    def samples(self, indices: list[int], length: int, transform: Any = None) -> list[Any]:
        if caching.in_loading_thread():
            raise caching.UnsuitableDataset(
                "with num_threads, a CachedDataset inside another dataset cannot tell its draws from other threads'. "
                "Wrap the outer dataset instead, or leave out num_threads."
            )
        with self._alone():
            for index in indices:
                self.identity.watch.note(index, length)
            return self._samples(self.current_split(len(indices)), indices, transform) if indices else []

    def try_as_a_batch(self, indices: list[int]) -> None:
        """Raises if the dataset gives other samples in a batch than one by one. Only the first call looks."""
        with self._alone():
            if not self._has_tried_a_batch:
                checks.require_independent_of_batch(self.current_split(), indices)
                self._has_tried_a_batch = True

    def _samples(self, split: Split, indices: list[int], transform: Any) -> list[Any]:
        """The samples at these indices.

        Jobs with one order meet at the same sample, so a job loads later ones rather than wait.
        """
        self._reads += len(indices)
        samples: list[Any] = []
        ahead: dict[int, Arrays | None] | None = None
        for place, index in enumerate(indices):
            try:
                arrays = (ahead and ahead.pop(place)) or self._unless_being_loaded(split, index)
                if arrays is None and ahead is None:
                    ahead = {}
                    for later, index in enumerate(indices[place + 1 :], place + 1):
                        ahead[later] = self._unless_being_loaded(split, index)
                    index = indices[place]
                loaded = codec.unpack(arrays or self._once_loaded(split, index))
                for call in loaded.calls if type(loaded) is Unfinished else ():
                    split.starts.setdefault(call.path, call.start)
                sample = split.finish(loaded)
                samples.append(sample if transform is None else transform(sample))
            except Exception as error:
                add_note(error, f"The cache was loading sample {index}.")
                raise
        return samples

    def _cached(self, split: Split, index: int) -> Arrays | None:
        in_memory = self.store.copy_of(self._first_key + index)
        if not (arrays := in_memory or (self._disk and self._disk.get(index))):
            return None
        if self._compared["hits"] < checks.COMPARED and not self._freeze and not self._confirm(split, index, arrays):
            return None
        if not in_memory and self._disk and self._disk.has_waited and not self._is_full:  # or memory has it already
            self._is_full = not self.store.keep(self._first_key + index, list(arrays))
        elif in_memory and self._disk and self._name and not self._disk.location_of(index):  # another job has loaded it
            self._disk.keep(index, arrays)
        self.store.add_to_counter(HITS, 1)
        caching.reads.hits += 1
        return arrays

    def _confirm(self, split: Split, index: int, arrays: Arrays) -> bool:
        """Whether a hit is what the dataset gives. If not, something has changed that no identity covers."""
        with self.identity.noting_changes_by_loading():
            is_right = checks.matches(self.dataset, split, index, arrays)
        if is_right:
            self._compared["hits"] += 1
            return True
        if self._is_shared or self._name:
            raise caching.UnsuitableDataset(
                f"the cache {self._disk.folder if self._disk else self._name!r} has another sample {index} than this "
                "dataset gives. If their files or code differ, give each its own shared_name or path. If they have "
                "changed, call clear()."
            )
        self.store.clear(timeout=PATIENCE)
        self._compared.clear()
        self._is_full, self._first_key = False, self._claim_keys()
        return False

    def _unless_being_loaded(self, split: Split, index: int) -> Arrays | None:
        if arrays := self._cached(split, index):
            return arrays
        if self._is_full:  # so whoever else is loading it will not keep it either
            return self._load(split, index)
        with self.store.loading(index) as is_ours:
            return (self._cached(split, index) or self._load(split, index)) if is_ours else None

    def _once_loaded(self, split: Split, index: int) -> Arrays:
        start = time.monotonic()
        while (arrays := self._unless_being_loaded(split, index)) is None:
            if (waited := time.monotonic() - start) >= PATIENCE:
                return self._load(split, index)
            time.sleep(0.0005 + waited / 8)
        return arrays

    def _load(self, split: Split, index: int) -> Arrays:
        arrays: Arrays
        with self.identity.noting_changes_by_loading():
            if preloaded := self._preloaded.pop(self._first_key + index, None):
                loaded, arrays = preloaded
            else:
                loaded = sample_of(self.dataset, index) if self._freeze else split.load(index)
                arrays = _packed(loaded, index)
            kind = tuple(call[:2] for call in loaded.calls) if type(loaded) is Unfinished else ()
            is_compared = self._compared[kind] < checks.COMPARED and not self._freeze
            if is_compared and not checks.matches(self.dataset, split, index, arrays):
                causes = "depends on the result of a random transform, or " * bool(kind)
                raise split.refusal(f"{causes}gives another sample {index} each time that it is loaded")
        if is_compared:
            checks.require_independent_of_counts(split, self.identity.touched, index, arrays)
            self._compared[kind] += 1
        self.store.add_to_counter(MISSES, 1)
        caching.reads.misses += 1
        if not self.identity.still_holds():
            return arrays
        self._is_full = not self.store.keep(self._first_key + index, list(arrays))
        if self._disk:
            self._disk.keep(index, arrays)
        elif self._is_full:
            self._require_room_for_any(sum(array.nbytes for array in arrays))
        return arrays

    def _require_room_for_any(self, nbytes: int) -> None:
        limit = Internals(self.store).description.memory_limit
        if (
            0 < limit < nbytes
            and self.store.size() <= 1
            and self.store.add_to_counter(MISSES) >= min(len(self.dataset), 32)
        ):
            raise InvalidArgumentError(
                f"no sample fits the cache's memory_limit of {show_bytes(limit)}: this one has {show_bytes(nbytes)}. "
                'The limit is in bytes, or text such as "8GiB".'
            )


def _packed(loaded: Any, index: int) -> Arrays:
    """Packs a copy of a sample, so that it is the same whether or not it is kept, and is never the dataset's own
    object.
    """
    pickled, *arrays = codec.pack_item(loaded, "sample", index)
    return pickled, *(array.copy() for array in arrays)
