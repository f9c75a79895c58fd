"""One process's reading of a cache: which keys are its dataset's, who loads a sample, and the checks of both."""

from __future__ import annotations

import collections
import contextlib
import time
from collections.abc import Iterator
from typing import Any

from shmstage._base import torch_internals
from shmstage._base.arguments import show_bytes
from shmstage._base.errors import CancelledError, DeadlineExceededError, InvalidArgumentError, add_note
from shmstage._containers import codec
from shmstage._containers.internals import Arrays, Internals
from shmstage._containers.stores import HITS, MISSES, SampleStore
from shmstage._datasets import generators
from shmstage._datasets.digest import Digester
from shmstage._datasets.fingerprint import EpochWatch, Fingerprint, outline
from shmstage._datasets.generators import Snapshot
from shmstage._datasets.pipeline import Path
from shmstage._datasets.split import Split, Unfinished, sample_of

PATIENCE = 2.0  # seconds for a sample that another process is loading, as that one may be stopped or stuck
WATCHED_LOADS = 2  # a process's first loads, which show the attributes that loading itself changes
TRIED_TOGETHER = 8  # samples that are loaded as a batch and one by one, to see whether that makes a difference
READS_BETWEEN_COMPARISONS = 32  # at least, so that reading one sample again and again does not load it each time
COMPARED = 2  # samples of each kind that a process compares with the dataset's own


def _as_if_kept(sample: Any) -> Any:
    """A copy by way of the cache's pickle. What a random step has made need not pickle, and then stays as it is."""
    with contextlib.suppress(Exception):
        return codec.unpack([array.copy() for array in codec.pack(sample)])
    return sample


class Reader:
    """A sample's key is its index plus the dataset's fingerprint, so no dataset ever reads another's samples."""

    def __init__(self, dataset: Any, store: SampleStore, *, freeze: bool) -> None:
        self.dataset, self.store, self._freeze = dataset, store, freeze
        self._fingerprint = Fingerprint(dataset, freeze)
        self._number = self._first_number = self._fingerprint.number()
        self._changed_by_loading: set[Path] = set()  # attributes such as a file that is opened late
        self._starts: dict[Path, int] = {}
        self._generators: list[Any] | None = None if freeze else generators.of_this_process()
        self.watch, self._compared = EpochWatch(), collections.Counter[Any]()
        self._split: Split | None = None  # until it has looked at the dataset
        self._outline: dict[Path, Any] = {}
        self._is_full, self._has_tried_a_batch = False, freeze
        self._first_key = self._watched_loads = self._reads = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"store": None, "_generators": None, "_split": None, "watch": EpochWatch()}

    def look_again(self) -> None:
        """Has the next read take the dataset's fingerprint anew."""
        self._split, self._is_full = None, False

    def _should_look(self) -> bool:
        if not self.watch.is_suspected or self.watch.has_time():
            return self.watch.is_suspected
        now = outline(self.dataset)
        return any(
            now.get(path) != self._outline.get(path) for path in now | self._outline if not self._may_change(path)
        )

    def _look(self, index: int) -> Split:
        """Takes up the dataset as it is now. If that has changed, so do its keys."""
        began, now = time.monotonic(), Fingerprint(self.dataset, self._freeze)
        if self._generators is None:
            self._generators = [] if self._freeze else generators.of_this_process()
        watched = list({id(one): one for one in (*self._generators, *now.generators)}.values())
        changes = now.differences(self._fingerprint)
        if not self._watched_loads and not all(map(self._may_change, changes)):
            before = Snapshot(watched)  # other processes' loads may have done it, as to a counter in shared memory
            with self._noting_changes_by_loading(), contextlib.suppress(Exception):
                sample_of(self.dataset, index)
            before.restore()
        if not all(map(self._may_change, changes)):
            self._number, self._starts, self._is_full = now.number(self._changed_by_loading), {}, False
            self._compared.clear()
        if self._split is None or self._reads >= min(len(self.dataset), READS_BETWEEN_COMPARISONS):
            self._compared["hits"] = self._reads = 0
        self._fingerprint, self._outline, self._first_key = now, outline(self.dataset), self._claim_keys()
        self._split = split = Split(self.dataset, watched, self._starts)
        self._starts = split.starts
        self.watch.has_looked(began)
        return split

    @property
    def _name(self) -> str:
        return Internals(self.store).description.shared_name

    def _may_change(self, path: Path) -> bool:
        """Whether what is kept outlasts a change here, as to a step that runs at each read. MONAI's change often."""
        is_run_anew = bool(path) and isinstance(step := path[-1], int) and step >= self._starts.get(path[:-1], step + 1)
        return is_run_anew or path in self._changed_by_loading

    def _claim_keys(self) -> int:
        """Frees the room of the samples from before a change. Other jobs' samples under the same name stay."""
        store, number, label = self.store, self._number, self.store.label()
        may_empty = number != self._first_number or not self._name
        with contextlib.suppress(DeadlineExceededError, CancelledError):
            if label and label[0] != number and may_empty:
                store.clear(timeout=PATIENCE)
            # Release 0.2 set no label, and kept each sample under its index.
            store.set_label(number, 0 if not label and not may_empty and store.size() else number)
        label = store.label()
        return label[1] if label and label[0] == number else number

    def samples(self, indices: list[int], length: int, transform: Any) -> list[Any]:
        """Jobs with one order meet at the same samples. So rather than wait for one, a job loads those after it."""
        if not indices:
            return []
        for index in indices:
            self.watch.note(index, length)
        split = self._look(indices[0]) if self._split is None or self._should_look() else self._split
        self._reads += len(indices)
        if len(indices) > 1 and not self._has_tried_a_batch:
            self._require_independent(split, indices[:TRIED_TOGETHER])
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
        if not (arrays := self.store.copy_of(self._first_key + index)):
            return None
        if self._compared["hits"] < COMPARED and not self._freeze:
            with self._noting_changes_by_loading():
                is_right = self._matches_dataset(split, index, arrays)
            if not is_right and self._name:
                raise InvalidArgumentError(
                    f"the cache {self._name!r} has another sample {index} than this dataset gives. If their files "
                    "or code differ, give each its own shared_name. If they have changed, call clear()."
                )
            if not is_right:  # something has changed that no fingerprint covers
                self.store.clear()
                self._compared.clear()
                self._is_full, self._first_key = False, self._claim_keys()
                return None
            self._compared["hits"] += 1
        self.store.tally(HITS, 1)
        return arrays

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
        """It returns copies, so that a sample is the same whether or not it is kept, and is never the dataset's."""
        with self._noting_changes_by_loading():
            loaded = sample_of(self.dataset, index) if self._freeze else split.load(index)
            arrays = tuple(array.copy() for array in codec.pack_item(loaded, "sample", index))
            kind = tuple(call[:2] for call in loaded.calls) if type(loaded) is Unfinished else ()
            if self._compared[kind] < COMPARED and not self._freeze:
                if not self._matches_dataset(split, index, arrays):
                    causes = "depends on the result of a random transform, or " * bool(kind)
                    raise split.refusal(f"{causes}gives another sample {index} each time that it is loaded")
                self._compared[kind] += 1
        self.store.tally(MISSES, 1)
        self._is_full = not self.store.keep(self._first_key + index, list(arrays))
        if self._is_full:
            self._require_room_for_any(sum(array.nbytes for array in arrays))
        return arrays

    def _matches_dataset(self, split: Split, index: int, arrays: Arrays) -> bool:
        """Whether these give the dataset's own sample, from the same draws. It leaves no generator moved."""
        before = Snapshot(split.generators)
        try:
            expected = _as_if_kept(sample_of(self.dataset, index))
            after = Snapshot(split.generators)
            before.restore()
            found = _as_if_kept(split.finish(codec.unpack([array.copy() for array in arrays])))
            return not after.has_moved() and Digester()(found) == Digester()(expected)
        finally:
            before.restore()

    def _require_independent(self, split: Split, indices: list[int]) -> None:
        """Samples are kept one by one, so none may depend on its batch, as padding does."""
        inner = self.dataset
        while torch_internals.is_instance(inner, "Subset"):
            inner = inner.dataset
        if hasattr(inner, "__getitems__") and not self.store.tally(HITS):
            before, together, alone = Snapshot(split.generators), None, None
            with (
                self._noting_changes_by_loading(),
                contextlib.suppress(Exception),
            ):  # each sample's own load reports that
                batch = list(self.dataset.__getitems__(indices))
                before.restore()
                together, alone = batch, [sample_of(self.dataset, index) for index in indices]
            before.restore()
            if Digester()(together) != Digester()(alone):
                raise InvalidArgumentError(
                    f"this {type(inner).__name__} gives other samples in a batch than one by one, so a cache would "
                    "change its samples. Move what is done to a whole batch, such as padding, into the collate_fn."
                )
        self._has_tried_a_batch = True

    @contextlib.contextmanager
    def _noting_changes_by_loading(self) -> Iterator[None]:
        """Notes the attributes that the block changes, so that a change to them does not empty the cache."""
        before = Fingerprint(self.dataset, self._freeze) if self._watched_loads < WATCHED_LOADS else None
        yield
        if before:
            self._changed_by_loading |= Fingerprint(self.dataset, self._freeze).differences(before)
            self._watched_loads += 1

    def _require_room_for_any(self, nbytes: int) -> None:
        limit = Internals(self.store).description.memory_limit
        if 0 < limit < nbytes and self.store.size() <= 1 and self.store.tally(MISSES) >= min(len(self.dataset), 32):
            raise InvalidArgumentError(
                f"no sample fits the cache's memory_limit of {show_bytes(limit)}: this one has {show_bytes(nbytes)}. "
                'The limit is in bytes, or text such as "8GiB".'
            )
