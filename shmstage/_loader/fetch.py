"""Loading one batch, in a worker or in the caller's process."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from shmstage._loader.sampling import batched


class Task(NamedTuple):
    number: int  # of the batch, in its epoch
    indices: Any
    seed: int | None


class Exhausted(Exception):
    """An iterable dataset has ended."""


@dataclasses.dataclass
class Fetcher:
    dataset: Any
    iterable: bool
    batches: bool
    batch_size: int
    drop_last: bool
    collate: Callable[[Any], Any]
    _stream: Iterator[Any] | None = None

    def restart(self) -> None:
        self._stream = None

    def fetch(self, indices: Any) -> Any:
        dataset = self.dataset
        if self.iterable:
            return self.collate(self._next_samples())
        if not self.batches:
            return self.collate(dataset[indices])
        if get_many := getattr(dataset, "__getitems__", None):
            return self.collate(get_many(indices))
        return self.collate([dataset[index] for index in indices])

    def _next_samples(self) -> Any:
        if self._stream is None:
            self._stream = iter(())  # what is left if iter() fails
            self._stream = iter(self.dataset)
        for samples in batched(self._stream, self.batch_size, self.drop_last) if self.batches else self._stream:
            return samples
        raise Exhausted
