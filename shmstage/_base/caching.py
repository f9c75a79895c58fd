"""What loaders and caches know of each other. Neither imports the other."""

import dataclasses
import threading
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from shmstage._base.errors import InvalidArgumentError

Map = Callable[[Callable[[Any], Any], Iterable[Any], Any], list[Any]]
"""Calls a function on each item, in a loader's threads. The last argument is the dataset that it loads from."""


class UnsuitableDataset(InvalidArgumentError):
    """A cache or threads would change the dataset's samples.

    That is no sample's fault, so `max_errors` does not excuse it.
    """


class LoaderCache(Protocol):
    """A cache that a loader puts in front of its dataset. `refusal` says why it is off."""

    refusal: str | None

    def samples(self, indices: Any, in_threads: Map | None) -> list[Any] | None:
        """The samples at these indices, or None if the loader is to ask the dataset itself."""


@dataclasses.dataclass
class Reads:
    hits: int = 0
    misses: int = 0
    epochs: int = 0  # that a loader has begun in this process


reads = Reads()  # of all this process's caches
_thread = threading.local()


def mark_loading_thread() -> None:
    _thread.is_loading = True


def in_loading_thread() -> bool:
    """Whether this thread is one of a loader's `num_threads`."""
    return hasattr(_thread, "is_loading")
