"""The cache of `enable(cache=)`. Nobody has vouched for its datasets, so in any doubt it turns itself off."""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from shmstage._base import caching, torch_internals
from shmstage._base.errors import InvalidArgumentError
from shmstage._containers.stores import SampleStore
from shmstage._datasets import pipeline
from shmstage._datasets.cached import CachedDataset
from shmstage._datasets.checkpoint import Checkpoint
from shmstage._datasets.reader import Reader

SAVED_SECONDS = 0.001  # by a typical hit
MOST_FAILURES = 3  # batches in a row


def _refusal(dataset: Any) -> str | None:
    """Why a dataset cannot be cached, as far as that shows without loading anything; or None."""
    if not hasattr(dataset, "__len__"):
        return "it has no length"
    while torch_internals.is_instance(dataset, "Subset"):
        dataset = dataset.dataset
    is_plain = type(dataset) in (list, tuple, range, dict) or hasattr(dataset, "__dlpack__")
    if is_plain or (type(dataset).__name__ == "TensorDataset" and type(dataset).__module__.startswith("torch.")):
        return "it is in memory already"
    for path, value in pipeline.settings(dataset):
        if isinstance(value, CachedDataset):
            return "it has a CachedDataset of its own"
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            return f"it has an iterator{f', {path[-1]!r},' if path else ''} that loading may advance"
    return None


class AutomaticCache:
    """The cache of `enable(cache=)`.

    A loader asks it for each batch, and asks the dataset if it gets None. Nothing has been drawn then.

    Attributes:
        refusal: Why it is off, or None.
    """

    def __init__(self, dataset: Any, store: SampleStore) -> None:
        self.dataset, self.store, self.refusal = dataset, store, _refusal(dataset)
        self._has_served, self._failures = False, 0
        if not self.refusal:
            try:
                self._reader = Reader(dataset, store, has_own_label=True)
            except Exception as error:
                self.refusal = f"its fingerprint raised {type(error).__name__}: {error}"
                return
            if (seconds := self._reader.identity.fingerprint.seconds) > max(1.0, SAVED_SECONDS * len(dataset)):
                self.refusal = f"looking for changes in it takes {seconds:.1f} s an epoch, more than a cache may save"

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not self.refusal:
            self._reader.store = self.store

    def samples(self, indices: Any, in_threads: caching.Map | None) -> list[Any] | None:
        if self.refusal:
            return None
        length = len(self.dataset)
        if type(indices) is not list or not all(type(one) in (int, np.int64) and 0 <= one < length for one in indices):
            self.refusal = "its sampler gives other indices than integers below its length"
            return None
        dataset, reader, indices = self.dataset, self._reader, list(map(int, indices))
        stateful = () if self._has_served else (*dict(pipeline.holders(dataset)).values(), *pipeline.all_steps(dataset))
        undo = [Checkpoint(stateful).restore]
        try:
            undo.append(reader.current_split().generators.snapshot().restore)
            if reader.identity.fingerprint.is_partial:
                raise InvalidArgumentError("it has an array above 64 MiB or on a GPU, where a change could go unseen")
            reader.try_as_a_batch(indices)
            if in_threads:
                reader.preload(indices, in_threads)
            samples = reader.samples(indices, length)
        except Exception as error:
            for call in undo:
                call()
            self._failures += 1
            if isinstance(error, InvalidArgumentError):
                self.refusal = str(error).partition(", so ")[0].partition(". ")[0]
            elif self._failures >= MOST_FAILURES:
                self.refusal = f"loading it for the cache raised {type(error).__name__}: {error}"
            return None
        self._has_served, self._failures = True, 0
        return samples
