"""The state "a dataset is being read", which is all that loaders, caches and adapters know of each other."""

from __future__ import annotations

import contextvars
import dataclasses
import platform
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import xxhash

from shmstage._adapters import hooks, work
from shmstage._base.arguments import printable
from shmstage._containers.internals import Arrays

T = TypeVar("T")
READS_BEFORE_WARNING = 64
FEWEST_PIXELS = 2048  # of an image, or frames of a recording. A smaller one decodes as fast as it is looked up.
_MACHINE = platform.machine()


class Entry(Protocol):
    """One key's place in a cache. If `arrays` is None, other processes wait for its `with` block."""

    arrays: Arrays | None

    def __enter__(self) -> Entry: ...
    def __exit__(self, *exception: object) -> None: ...
    def keep(self, arrays: Sequence[Any]) -> bool: ...


class Store(Protocol):
    def entry(self, digest: bytes, *, copy: bool = True) -> Entry: ...
    def count(self, hits: int, misses: int) -> None: ...


@dataclasses.dataclass
class Counts:
    hits: int = 0
    misses: int = 0
    refused_bytes: int = 0  # of entries for which there was no room


counts = Counts()  # of all this process's caches


class Reading(NamedTuple):
    """How a dataset is being read."""

    store: Store | None = None  # for decoded files
    fast_images: bool = False
    verify: bool = False
    collated: Any = None  # the dataset, if its samples go straight to the default collation in a worker

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls a function that reads a dataset. A thread that copies the context meanwhile reads in the same way."""
        token = current.set(self)
        try:
            if self.store:
                with hooks.IMAGES, hooks.DECODERS:
                    return function(*arguments)
            if self.fast_images:
                with hooks.IMAGES:
                    return function(*arguments)
            return function(*arguments)
        finally:
            current.reset(token)
            if self.verify and not current.get().verify and (difference := work.done.difference):
                work.done.difference = None
                raise difference

    def keep_hooks(self) -> None:
        """Leaves the replacements in place between reads, which saves time in a process that does nothing else."""
        if self.store or self.fast_images:
            hooks.IMAGES.__enter__()
        if self.store:
            hooks.DECODERS.__enter__()


current = contextvars.ContextVar("reading", default=Reading())  # noqa: B039


def with_cache(store: Store | None) -> Reading:
    return current.get()._replace(store=store, collated=None)


def without_cache() -> Reading:
    return with_cache(None)


def digest_of(data: Any, *settings: Any) -> bytes:
    """A digest of 128 bits of some bytes, and of the reprs of all else that decides a result."""
    return xxhash.xxh3_128_digest(xxhash.xxh3_128_digest(data) + repr(settings).encode("utf-8", "surrogatepass"))


def key_of_file(data: Any, *settings: Any) -> bytes:
    """The key of a decoded file. Decoders may round differently on another kind of processor."""
    return digest_of(data, _MACHINE, settings)


def served(
    store: Store,
    call: str,
    key: bytes,
    decode: Callable[[], T],
    pack: Callable[[T], Sequence[Any] | None],
    unpack: Callable[[Arrays], T],
    *,
    copy: bool = True,
    is_usable: Callable[[Arrays], bool] = bool,
) -> T:
    """What `decode` returns, from the cache if that has it.

    `pack` gives None for a result that is not to be kept. Without `copy`, `unpack` is given views.
    """
    start = work.clock()
    try:
        with store.entry(key, copy=copy) as entry:
            if entry.arrays and is_usable(entry.arrays):
                store.count(1, 0)
                work.count(call)
                if not current.get().verify:
                    return unpack(entry.arrays)
                expected = pack(result := decode()) or ()
                work.verify(list(map(_described, entry.arrays)) == list(map(_described, expected)), call)
                return result
            store.count(0, 1)
            if arrays := pack(result := decode()):
                entry.keep(arrays)
            return result
    finally:
        work.charge(work.DECODING, start)


def _described(array: Any) -> Any:
    return array.dtype, array.shape, np.ascontiguousarray(array).tobytes()


def nothing_to_keep(dataset: Any) -> str:
    name = printable(type(dataset).__name__)
    return (
        f"the cache has nothing to keep: the first {READS_BEFORE_WARNING} reads of this {name} have "
        "called no decoder that it serves: Pillow's, torchvision's, and cv2.imread, cv2.imdecode and soundfile.read "
        "when called through their modules. To skip code of your own, wrap its slow function in shmstage.memoize, or "
        "the dataset in CachedDataset(..., freeze=True)."
    )
