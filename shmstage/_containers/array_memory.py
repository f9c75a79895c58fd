"""The memory behind SharedArrays in this process, and how long it is kept.

It is mapped once, however many arrays show it. When the last of them goes, it may stay for a while: while handles
of it are in transit, since their receivers need a process that has it; and for the next task that takes it,
since mapping costs more than a task. In the second case it keeps no name alive.
"""

from __future__ import annotations

import _thread
import contextlib
import fcntl
import os
import pickle
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from shmstage import _core
from shmstage._base.errors import NotFoundError
from shmstage._broker import abandoned, array_file, files, handle
from shmstage._containers.transit import UNPICKLING_SECONDS, Transit

KEPT_SECONDS, LOOK_SECONDS = 0.5, 0.05
_SENT = 0  # the counter of handles that have been sent


class Memory:
    """One array's mapping. `origin` is the reference of the process that first had it."""

    def __init__(self, opened: handle.Handle, origin: handle.Reference | None) -> None:
        self._origin = origin or opened.reference()
        self.handle, self.id, schema = opened, opened.description.id, opened.callbacks.schema
        self.dtype, self.shape = schema.dtypes[0], schema.shapes[0]
        with files.os_errors(opened.description.label):
            self._pages = np.frombuffer(array_file.mapped(opened.core.fd, schema), np.uint8)
        self._receipts = self._pages[: array_file.VALUES_OFFSET].view(np.int64).data
        self.interface = self._pages[array_file.VALUES_OFFSET :].__array_interface__
        self._temporary_name = opened.address if opened.description.temporary else None
        self._reference = 0, b""  # with the process that it is for
        self._sent: dict[str, Transit] = {}  # by the id of the container
        self.uses, self._left_at = 0, 0.0
        self._is_received = self._has_left_name = False

    def reference(self) -> bytes:
        if self._reference[0] != os.getpid():
            self._reference = os.getpid(), pickle.dumps((self.handle.reference(), self._origin))
        return self._reference[1]

    def note_sent(self, container: handle.Handle | None) -> int:
        number, route = self.handle.core.add_to_counter(_SENT, 1), container.description.id if container else ""
        with _lock:
            if route not in self._sent:
                self._is_on_its_way()  # which forgets the routes that are done with
                self._sent[route] = Transit(container)
            self._sent[route].add(number, container)
        return number

    def note_received(self, number: int) -> None:
        self._is_received = True
        if number > self._receipts[number % array_file.RECEIPTS]:
            self._receipts[number % array_file.RECEIPTS] = number

    def _is_on_its_way(self) -> bool:
        self._sent = {route: each for route, each in self._sent.copy().items() if not each.is_over(self._receipts)}
        return bool(self._sent)

    def use(self) -> Use | None:
        """A base for arrays, or None if the array has lost its name while this process had none of them."""
        with _lock:
            if self._has_left_name and self._temporary_name:
                fd = self.handle.core.fd
                if not files.try_lock(fd, _core.BYTE_ATTACHED, fcntl.F_RDLCK):
                    return None
                if not files.is_named(fd, self._temporary_name.path):
                    return None
                self._has_left_name = False
            return Use(self)

    def leave(self) -> None:
        with _lock:
            self.uses -= 1
            if self.uses:
                return
            is_on_its_way, self._left_at = self._sent and self._is_on_its_way(), time.monotonic()
            if not is_on_its_way:
                self._leave_name()
            if is_on_its_way or self._is_received:
                _keep(self)

    def _leave_name(self) -> None:
        if self._temporary_name and not self._has_left_name:
            self._has_left_name = True
            if self.handle.core.unlock_name() and not files.is_locked(self.handle.core.fd, _core.BYTE_ATTACHED):
                abandoned.remove_if_abandoned(self._temporary_name)

    def is_to_be_kept(self) -> bool:
        if self.uses:
            return False
        if self._is_on_its_way():
            return True
        self._leave_name()
        return self._is_received and time.monotonic() - self._left_at < KEPT_SECONDS


class Use:
    """The base of the arrays that show a Memory."""

    def __init__(self, memory: Memory) -> None:
        self.memory, self.__array_interface__ = memory, memory.interface
        memory.uses += 1

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            self.memory.leave()


_lock = threading.RLock()
_mapped: weakref.WeakValueDictionary[str, Memory] = weakref.WeakValueDictionary()
_kept: set[Memory] = set()  # that no array shows
_keeper: list[int] = []  # the thread that looks after those, while there are any


def _keep(memory: Memory) -> None:
    _kept.add(memory)
    if not _keeper:
        with contextlib.suppress(RuntimeError):  # the process is exiting
            _keeper.append(_thread.start_new_thread(_look_after_kept, ()))  # a Thread is not safe in a finalizer


def _look_after_kept() -> None:
    while True:
        time.sleep(LOOK_SECONDS)
        with _lock:
            _kept.difference_update([memory for memory in _kept.copy() if not memory.is_to_be_kept()])
            if not _kept:
                return _keeper.clear()


def _forget_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    _kept.clear()
    _keeper.clear()
    for memory in _mapped.values():
        memory._sent.clear()


os.register_at_fork(after_in_child=_forget_in_child)


def _known(identity: str) -> Use | None:
    return memory.use() if (memory := _mapped.get(identity)) else None


def use_of(opened: handle.Handle, origin: handle.Reference | None = None) -> Use:
    with _lock:
        if not (use := _known(opened.description.id)):
            memory = _mapped[opened.description.id] = Memory(opened, origin)
            use = Use(memory)
        return use


def _restored(sender: handle.Reference, origin: handle.Reference) -> handle.Handle:
    for reference in (sender, origin):
        with contextlib.suppress(NotFoundError):
            return handle.restore(reference)
    raise NotFoundError(
        f"{sender.address.label} has gone with its last process, or is out of this one's sight. Keep the array in a "
        "living process until its handle has been received, or send its values with np.asarray()."
    )


def received(identity: str, references: bytes, descriptor: Any, number: int) -> Use:
    """The memory of a handle that has arrived. `descriptor` is what `pass_to_new_process` gave."""
    if descriptor or not (use := _known(identity)):
        sender, origin = pickle.loads(references)
        opened = handle.restore_passed(sender, descriptor.detach()) if descriptor else _restored(sender, origin)
        use = use_of(opened, origin)
    use.memory.note_received(number)
    return use


def wait_for_receivers() -> None:
    """Lets a process that is about to end wait until the handles that it has sent are opened."""
    for _ in files.pauses(UNPICKLING_SECONDS):
        with _lock:
            if not any(memory._is_on_its_way() for memory in list(_mapped.values())):
                return
