"""The containers inside SharedList and CachedDataset. They are not public, and a named one is temporary."""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from shmstage import _core
from shmstage._base.errors import CancelledError, DeadlineExceededError, InvalidArgumentError, ResourceExhaustedError
from shmstage._broker import files, kinds
from shmstage._broker.info import Snapshot
from shmstage._containers.base import Container
from shmstage._containers.internals import Arrays
from shmstage._containers.options import Request

HITS, MISSES = range(2)
LABEL_KEY = -1  # its element says whose samples the cache was last emptied for, and at which key they begin
MOST_SAMPLES = 1 << 32
RECORD_BYTES, ARRAY_BYTES = 200, 100  # what a sample and each of its arrays take beyond their own bytes
UNCOUNTED_BYTES = 64 << 10  # of those, since an empty container has that much room
SPARED_SHARE, MOST_SPARED = 1 / 8, 1 << 30  # of /dev/shm, for all else that needs it, such as torch's workers
# While a stopped process has the lock, each call waits 100 ms in vain. So after one such wait we stay away for a while.
STUCK_SECONDS, SHUNNING_SECONDS = 0.09, 2
_NOT_NOW = (DeadlineExceededError, ResourceExhaustedError, CancelledError)  # the last if someone has unlinked it


class ListStore(Container, kind=kinds.SHARED_LIST):
    """A SharedList's container. Its one element is put once, and then only peeked at."""

    def __init__(self, shared_name: str, container: str) -> None:
        self._adopt(Request(kinds.SHARED_LIST, shared_name=shared_name, container=container, temporary=True).open())

    def put(self, arrays: Arrays) -> None:
        self._core.put(arrays, None)

    def views(self) -> Arrays:
        arrays: Arrays = self._core.peek(0, False, None)
        return arrays


class SampleStore(Container, kind=kinds.CACHE):
    """A cache's container, of any arrays by key. No call but `clear` waits, and none fails for want of room."""

    _shunned_until = 0.0

    def __init__(self, memory_limit: Any, shared_name: str, container: str, contents: str) -> None:
        names: dict[str, Any] = {"shared_name": shared_name, "container": container, "temporary": True}
        self._adopt(Request(kinds.CACHE, memory_limit=memory_limit, contents=contents, **names).open())

    def copy_of(self, key: int) -> Arrays | None:
        if (start := time.monotonic()) < self._shunned_until:
            return None
        try:
            arrays: Arrays = self._core.peek_key(key, None, True, 0.0)
        except _NOT_NOW:
            if time.monotonic() - start > STUCK_SECONDS and Snapshot.of(self._core, brief=True).lock_holder:
                self._shunned_until = time.monotonic() + SHUNNING_SECONDS
            return None
        return arrays

    def keep(self, key: int, arrays: list[Any]) -> bool:
        """Stores a sample, or returns False if there is no room."""
        if time.monotonic() < self._shunned_until:
            return False
        nbytes = sum(array.nbytes for array in arrays)
        if self._handle.address and not self._leaves_enough(nbytes):
            return False
        try:
            if not self._is_within_limit(nbytes, len(arrays)):
                return False
            with contextlib.suppress(InvalidArgumentError):  # another process has put it meanwhile
                self._core.put_key(key, arrays, None, 0.0)
        except _NOT_NOW:
            return False
        return True

    def _is_within_limit(self, nbytes: int, arrays: int) -> bool:
        """Whether a sample fits the limit with its overhead. The engine counts only the arrays' own bytes."""
        limit = self._handle.description.memory_limit
        overhead = self.size() * (RECORD_BYTES + ARRAY_BYTES * arrays) - UNCOUNTED_BYTES
        return not limit or overhead <= 0 or Snapshot.of(self._core, brief=True).nbytes + overhead + nbytes <= limit

    def label(self, key: int = LABEL_KEY) -> tuple[int, int] | None:
        """The label under this key: a dataset's fingerprint, and the key of its sample 0."""
        arrays = self.copy_of(key)
        return (int(arrays[0][0]), int(arrays[0][1])) if arrays else None

    def set_label(self, key: int, fingerprint: int, first_key: int) -> None:
        """Stores a dataset's label. The first to be stored holds until the cache is emptied."""
        self.keep(key, [np.array([fingerprint, first_key])])

    def drop(self, label_key: int, first_key: int, timeout: float) -> None:
        """Removes one dataset's samples, and then its label."""
        for key in self._core.keys(timeout):
            if first_key <= key < first_key + MOST_SAMPLES:
                self._core.discard(key, timeout, False)
        self._core.discard(label_key, timeout, False)

    def has_small_keys(self, timeout: float) -> bool:
        """Whether some sample is kept under its bare index."""
        return any(0 <= key < MOST_SAMPLES for key in self._core.keys(timeout))

    def _leaves_enough(self, nbytes: int) -> bool:
        store = os.fstatvfs(self._core.fd)
        spared = min(SPARED_SHARE * store.f_blocks * store.f_frsize, MOST_SPARED)
        return not store.f_blocks or store.f_bavail * store.f_frsize - nbytes >= spared

    @contextlib.contextmanager
    def loading(self, index: int) -> Iterator[bool]:
        """Yields whether this thread is to load this sample.

        It is then the only one, until the block ends or it dies.
        """
        with contextlib.ExitStack() as stack:
            try:
                is_ours = stack.enter_context(files.exclusively(self._core.fd, _core.FIRST_KEY_BYTE + index))
            except OSError:  # there is no descriptor for the lock, so at worst it is loaded twice
                is_ours = True
            yield is_ours

    def add_to_counter(self, which: int, amount: int = 0) -> int:
        return self._core.add_to_counter(which, amount)
