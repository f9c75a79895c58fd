"""The one store under every cache: an entry is looked for in memory, then on disk, and else computed once."""

from __future__ import annotations

import dataclasses
import pickle
import time
from collections.abc import Callable, Sequence
from typing import Any

from shmstage._adapters.reading import counts
from shmstage._base.arguments import MEMORY_BYTES, byte_count, refuse, show_bytes
from shmstage._base.errors import Error, InvalidArgumentError, warn_caller
from shmstage._cache.disk import Destination, Disk, checked_path
from shmstage._cache.disk_space import DECODED
from shmstage._containers.cache_memory import HITS, MISSES, OVERSIZED, Memory
from shmstage._containers.internals import Arrays, Internals

PATIENCE = 2.0  # seconds for an entry that another process is computing, as that one may be stopped or stuck
MISSES_BEFORE_REFUSAL = 32


@dataclasses.dataclass(frozen=True)
class CacheStats:
    """A cache's hits, misses and size, over all the processes that use it, since it was created.

    Attributes:
        hits: Files, samples or results that came from the cache.
        misses: Those that were decoded, loaded or computed.
        nbytes: Of what it keeps in memory.
        samples: How many entries it keeps in memory.
    """

    hits: int
    misses: int
    nbytes: int
    samples: int


def checked_limit(name: str, size: Any) -> int:
    if (limit := byte_count(name, size)) > MEMORY_BYTES:
        raise refuse(name, size, f"at most this machine's memory, {show_bytes(MEMORY_BYTES)}")
    return limit


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options that every cache has."""

    memory_limit: int
    shared_name: str = ""
    container: str = ""
    path: str | None = None
    disk_limit: int | None = None
    version: str = ""

    @classmethod
    def checked(cls, limit: Any, name: Any, container: Any, path: Any, disk_limit: Any, version: Any) -> Settings:
        if not isinstance(version, str):
            raise refuse("version", version, "text")
        if path is None and disk_limit is not None:
            raise InvalidArgumentError("disk_limit bounds a folder, so it needs path=.")
        path = None if path is None else checked_path("path", path)
        disk_limit = None if disk_limit is None else byte_count("disk_limit", disk_limit)
        return cls(checked_limit("memory_limit", limit), name, container, path, disk_limit, version)

    @property
    def is_shared(self) -> bool:
        """Whether other jobs can reach the cache."""
        return bool(self.shared_name or self.path)

    def open_memory(self) -> Memory:
        memory = Memory(self.memory_limit, self.shared_name, self.container)
        if (stored := Internals(memory).description).memory_limit != self.memory_limit:
            kept = show_bytes(stored.memory_limit) if stored.memory_limit else "none"
            warn_caller(f"{stored.label} keeps its first job's memory_limit: {kept}.")
        return memory


class Store:
    """One group of entries in a cache.

    Args:
        group: A digest of the dataset or function whose pickled results these are. None for decoded files.
    """

    def __init__(self, settings: Settings, memory: Memory, group: bytes | None = None) -> None:
        self.settings, self.memory, self.group = settings, memory, group
        self._prefix = group[:2] if group else bytes(2)
        name, path = group.hex() if group else DECODED, settings.path
        self.disk = Disk(path, settings.disk_limit, name, holds_pickles=bool(group)) if path else None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the store. Its handle is pickled apart, so that the rest loads even if the container has gone."""
        return _unpickle, (self.settings, pickle.dumps(self.memory), self.group, self.disk and self.disk.start)

    def entry(self, digest: bytes, patience: float = PATIENCE, *, copy: bool = True) -> Entry:
        """Looks for an entry. If it is missing, others wait for this thread to compute it, within a `with` block."""
        entry, start = Entry(self, self._prefix + digest, copy), time.monotonic()
        while not entry.look() and not entry.claim() and (waited := time.monotonic() - start) < patience:
            time.sleep(0.0005 + waited / 8)
        return entry

    def count(self, hits: int, misses: int) -> None:
        counts.hits += hits
        counts.misses += misses
        if hits:
            self.memory.count(HITS, hits)
        if misses:
            self.memory.count(MISSES, misses)

    def require_room_for_any(self, least_misses: int = MISSES_BEFORE_REFUSAL) -> None:
        """Raises if every entry so far was larger than the whole limit, as when a user has left out its unit."""
        memory = self.memory
        is_none_kept = memory.count(OVERSIZED) >= max(least_misses, memory.count(MISSES), 1) and not memory.size()
        if is_none_kept and not self.disk:
            raise InvalidArgumentError(
                f"no sample fits the cache's memory_limit of {show_bytes(self.settings.memory_limit)}. "
                'The limit is in bytes, or text such as "8GiB".'
            )

    def clear(self, *, all_groups: bool) -> None:
        """Drops all that is in memory, and on disk this group or all of them."""
        try:
            if self.disk:
                self.disk.clear(all_groups=all_groups)
        finally:
            self.memory.drop_all()


def stats_of(memory: Memory) -> CacheStats:
    entries, nbytes = memory.usage()
    return CacheStats(memory.count(HITS), memory.count(MISSES), nbytes, entries)


def _unpickle(settings: Settings, handle: bytes, group: bytes | None, start: tuple[float, float] | None) -> Store:
    try:
        memory = pickle.loads(handle)
    except Error:
        return Store(settings, Memory(settings.memory_limit), group)
    store = Store(settings, memory, group)
    if store.disk and start:  # the sender is running, and this process is part of its job
        store.disk.start = start
    return store


class Entry:
    """One key's place in a store.

    Attributes:
        arrays: What is kept there, or None. Without `copy` they may be views, which hold the entry's memory.
    """

    def __init__(self, store: Store, key: bytes, copy: bool) -> None:
        self._store, self._key, self._copy = store, key, copy
        self.arrays: Arrays | None = None
        self._release: Callable[[], None] | None = None
        self._has_begun = self._has_kept = False
        self._destination: Destination | None = None

    def look(self) -> bool:
        store = self._store
        self.arrays = store.memory.get(self._key, copy=self._copy)
        if not self.arrays and store.disk:
            self.arrays = store.disk.get(self._key)
        return self.arrays is not None

    def claim(self) -> bool:
        self._release = self._store.memory.try_claim(self._key)
        if self._release:
            self.look()  # the thread that had the claim may have finished since the last look
        return bool(self._release)

    def __enter__(self) -> Entry:
        if self.arrays is None:
            self._begin()
        return self

    def __exit__(self, *exception: object) -> None:
        self._has_begun, self._destination = False, None
        if self._release:
            self._release()

    def _begin(self) -> None:
        """Notes the cache's state before the computing, so that a `clear` meanwhile keeps the result out."""
        store, self._has_begun = self._store, True
        self._head, self._destination = store.memory.head(self._key), store.disk.begin() if store.disk else None

    def keep(self, arrays: Sequence[Any], *, may_evict: bool = True) -> bool:
        """Stores these arrays in place of any that were found, and returns whether there was room."""
        if not self._has_begun:
            self._begin()
        if self.arrays is not None or self._has_kept:
            self._store.memory.discard(self._key)
        is_kept = self._store.memory.put(self._head, arrays, may_evict=may_evict)
        if not is_kept and self._store.memory.has(self._key):  # another process has been quicker
            return False
        is_kept |= bool(self._destination and self._destination.put(self._key, arrays))
        self._has_begun, self._has_kept, self._destination = False, True, None
        counts.refused_bytes += 0 if is_kept else sum(array.nbytes for array in arrays)
        return is_kept
