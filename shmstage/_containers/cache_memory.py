"""A cache's tier in shared memory: a map from digests to arrays.

A full cache keeps what it has, since eviction gains nothing on shuffled epochs. To tell when passes go by, it
remembers one key that it has refused, the probe. Once that has come back PASSES times, it drops the entries that
nobody has read meanwhile.
"""

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from shmstage import _core
from shmstage._base.errors import CancelledError, DeadlineExceededError, InvalidArgumentError, ResourceExhaustedError
from shmstage._broker import handle, kinds
from shmstage._broker.info import Snapshot
from shmstage._broker.names import Address
from shmstage._containers.base import Container
from shmstage._containers.internals import Arrays
from shmstage._containers.options import Request

T = TypeVar("T")

# The counters that all processes share. Release 0.3 has the first two in the same places.
HITS, MISSES, READS, OVERSIZED, CLEARS, MARKS, PROBE, PROBE_AGE, PROBE_LIFETIME, PROBE_RETURNS, PROBE_SEEN = range(11)
PASSES = 3
PATIENCE = 2.0  # seconds for the lock, in calls that must not be skipped
RECORD_BYTES, ARRAY_BYTES = 600, 100  # what an entry with its mark, and each array, take beyond their own bytes
UNCOUNTED_BYTES = 64 << 10  # of those, since an empty container has that much room
SPARED_SHARE, MOST_SPARED = 1 / 8, 1 << 30  # of /dev/shm, for all else that needs it, such as torch's workers
# While a stopped process has the lock, each call waits 100 ms in vain. So after one such wait we stay away for a while.
STUCK_SECONDS, SHUNNING_SECONDS = 0.09, 2
_NOT_NOW = (DeadlineExceededError, ResourceExhaustedError, CancelledError)  # the last if someone has unlinked it
_MARK = [np.empty(0, np.uint8)]  # under ~slot, it says that the entry in that slot has been read
_GROUP_SHIFT = 48


def _slot(key: bytes) -> int:
    """The engine's key for a digest. Its upper bits are the group's, as `Store` makes keys."""
    return int.from_bytes(key[:8], "big") >> 1


class Memory(Container, kind=kinds.CACHE):
    """A cache's container. Only the calls that drop entries wait, and no call fails for want of room.

    An entry's last array, its head, has its whole digest and the count of `clear` calls when its computing began.
    """

    _shunned_until = 0.0

    def __init__(self, limit: int, shared_name: str = "", container: str = "", *, id: str = "") -> None:
        names: dict[str, Any] = {"shared_name": shared_name, "container": container, "temporary": True, "id": id}
        self._adopt(Request(kinds.CACHE, memory_limit=limit, **names).open())

    @classmethod
    def reopen(cls, descriptor: str, id: str) -> "Memory":
        """Attaches to a container that has no name, by the path in /proc of some process's descriptor."""
        memory = object.__new__(cls)
        memory._adopt(handle.restore(handle.Reference(Address(descriptor, 0, "a cache"), id, True)))
        return memory

    def count(self, which: int, amount: int = 0) -> int:
        """Adds to a shared counter, and returns it."""
        return self._core.add_to_counter(which, amount)

    def _set(self, which: int, value: int) -> None:
        """Sets a counter of the probe. A race here only delays eviction."""
        self.count(which, value - self.count(which))

    def head(self, key: bytes) -> bytes:
        return key + self.count(CLEARS).to_bytes(8, "little")

    def _unless_stuck(self, call: Callable[..., T], *arguments: Any) -> T | None:
        if (start := time.monotonic()) < self._shunned_until:
            return None
        try:
            return call(*arguments, 0.0)
        except _NOT_NOW:
            if time.monotonic() - start > STUCK_SECONDS and Snapshot.of(self._core, brief=True).lock_holder:
                self._shunned_until = time.monotonic() + SHUNNING_SECONDS
            return None

    def _has(self, slot: int) -> bool:
        return self._unless_stuck(self._core.key_state, slot) is not None

    def has(self, key: bytes) -> bool:
        return self._has(_slot(key))

    def read(self, slot: int, *, copy: bool = True) -> Arrays | None:
        return self._unless_stuck(self._core.peek_key, slot, None, copy) if self._has(slot) else None

    def get(self, key: bytes, *, copy: bool) -> Arrays | None:
        """An entry's arrays, or None. Without `copy` they are views, whose writes are private too."""
        if not (arrays := self.read(slot := _slot(key), copy=copy)):
            return None
        if (head := arrays[-1].tobytes()) != self.head(key):
            if head.startswith(key):  # its computing began before a `clear`
                self.discard(key)
            return None
        self._mark(slot)
        return arrays[:-1]

    def put(self, head: bytes, arrays: Sequence[Any], *, may_evict: bool = True) -> bool:
        """Stores an entry, and returns whether it has. One that is there already stays."""
        slot, nbytes = _slot(head), sum(array.nbytes for array in arrays) + len(head)
        if 0 < self._handle.description.memory_limit < nbytes:
            self.count(OVERSIZED, 1)
            return False
        with contextlib.suppress(InvalidArgumentError, *_NOT_NOW):  # the first if another process has put it meanwhile
            size = nbytes, len(arrays)
            if self._has_room(*size) or (may_evict and self._note_refusal(slot) and self._has_room(*size)):
                self._unless_stuck(self._core.put_key, slot, [*arrays, np.frombuffer(head, np.uint8)], None)
                self._mark(slot)
                return self._has(slot)
        return False

    def discard(self, key: bytes) -> None:
        with contextlib.suppress(*_NOT_NOW):
            self._core.discard(_slot(key), 0.0, False)

    def _has_room(self, nbytes: int, arrays: int) -> bool:
        """Whether an entry fits with its overhead. The engine counts only the arrays' own bytes."""
        if self._handle.address:
            store = os.fstatvfs(self._core.fd)
            spared = min(SPARED_SHARE * store.f_blocks * store.f_frsize, MOST_SPARED)
            if store.f_blocks and store.f_bavail * store.f_frsize - nbytes < spared:
                return False
        if not (limit := self._handle.description.memory_limit):
            return True
        entries, kept = self.usage()
        return kept + max(entries * (RECORD_BYTES + ARRAY_BYTES * arrays) - UNCOUNTED_BYTES, 0) + nbytes <= limit

    def usage(self) -> tuple[int, int]:
        """How many entries there are, and their bytes."""
        return max(self.size() - self.count(MARKS), 0), Snapshot.of(self._core, brief=True).nbytes

    def _mark(self, slot: int) -> None:
        if self.count(PROBE) and not self._has(~slot):
            with contextlib.suppress(InvalidArgumentError, *_NOT_NOW):
                self._unless_stuck(self._core.put_key, ~slot, _MARK, None)
                self.count(MARKS, self._has(~slot))

    def _note_refusal(self, slot: int) -> bool:
        """Notes that an entry has found no room, and returns whether unread entries have now been dropped."""
        reads = self.count(HITS) + self.count(MISSES)
        if (probe := self.count(PROBE)) == slot:
            if reads - self.count(PROBE_SEEN) < self.usage()[0]:  # too soon for a pass: the sample reads it twice
                return False
            self._set(PROBE_AGE, 0)
            self._set(PROBE_SEEN, reads)
            if self.count(PROBE_RETURNS, 1) % PASSES == 0:
                self._drop_unread()
                return True
        elif not probe or self.count(PROBE_AGE, 1) > self.count(PROBE_LIFETIME):
            # The probe may never come back, so take another and wait longer, as in Brent's search for a cycle.
            self._set(PROBE_LIFETIME, min(4 * self.count(PROBE_AGE), 1 << 40))
            self._set(PROBE_AGE, 0)
            self._set(PROBE_SEEN, reads)
            self._set(PROBE, slot)
        return False

    def _drop_unread(self) -> None:
        self._set(PROBE, 0)
        slots = set(self._core.keys(PATIENCE))
        for slot in slots:
            if slot < 0 or ~slot not in slots:
                self._core.discard(slot, PATIENCE, False)
        self._set(MARKS, 0)

    def drop_group(self, group: bytes) -> None:
        """Frees the room of one group's entries."""
        with contextlib.suppress(*_NOT_NOW):
            for slot in self._core.keys(PATIENCE):
                if slot >> _GROUP_SHIFT == _slot(group) >> _GROUP_SHIFT:
                    self._core.discard(slot, PATIENCE, False)

    def drop_all(self) -> None:
        """Drops every entry, and any that is being computed."""
        self.count(CLEARS, 1)
        with contextlib.suppress(*_NOT_NOW):  # the count alone keeps them from being served
            self.clear(timeout=PATIENCE)
            self._set(MARKS, 0)
            self._set(PROBE, 0)

    def try_claim(self, key: bytes) -> Callable[[], None] | None:
        """Makes this thread the one to compute an entry, until it dies or calls the result. None if another is."""
        try:
            return _core.ByteLock(self._core.fd, _core.FIRST_KEY_BYTE + (_slot(key) >> 3)).release
        except BlockingIOError:
            return None
        except OSError:  # there is no descriptor for the lock, so at worst the entry is computed twice
            return lambda: None
