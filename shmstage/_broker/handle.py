"""One attachment to a container: how it is made, found again from a pickle, and given up."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple

from shmstage import _core
from shmstage._base import process
from shmstage._base.errors import (
    AlreadyExistsError,
    CancelledError,
    DeadlineExceededError,
    Error,
    NotFoundError,
    ResourceExhaustedError,
)
from shmstage._broker import abandoned, creation, files, messages, runs
from shmstage._broker.callbacks import Callbacks
from shmstage._broker.description import Description
from shmstage._broker.info import Snapshot
from shmstage._broker.names import Address
from shmstage._schema.schema import Schema

Fill = Callable[[int, Schema], None]
"""Writes to a new segment's file, before that has its name."""


class Reference(NamedTuple):
    """What a pickled handle holds. Such pickles may be stored, so this class can be neither changed nor moved."""

    address: Address  # of a private container, its sender's descriptor in /proc
    id: str
    private: bool


def _leave(core: _core.Handle, is_private: bool, mortal_name: Address | None) -> None:
    if core in runs.writers:
        runs.end(core, is_well=not runs.has_raised())
    core.detach(is_private)
    if mortal_name:
        abandoned.remove_if_abandoned(mortal_name)


class _AtExit(weakref.WeakSet["Handle"]):
    """Records a normal exit, and gives up the names of its handles, which are those of temporary containers.

    It uses multiprocessing's exit hook, because that runs after children are joined, and also in its forked children,
    which skip atexit.
    """

    is_installed = False
    has_released = False

    def install(self) -> None:
        if not self.is_installed:
            from multiprocessing import util

            util.register_after_fork(self, _AtExit.arm)
            os.register_at_fork(after_in_child=self.arm)
            self.arm()

    def arm(self) -> None:
        from multiprocessing import util

        self.is_installed, self.has_released = True, False
        _core.note_exit(False)
        util.Finalize(None, self.release, exitpriority=-100)

    def release(self) -> None:
        self._release(not runs.has_raised())

    def _release(self, ends_well: bool) -> None:
        # In multiprocessing's children this hook comes before their threads are joined.
        ending = threading.current_thread(), threading.main_thread()
        if busy := [thread for thread in threading.enumerate() if not thread.daemon and thread not in ending]:
            threading.Thread(target=self._release_after, args=(busy[0], ends_well), daemon=False).start()
            return
        _core.note_exit(True)
        self.has_released = True
        if ends_well:
            runs.end_all()
        # Only the lock is given up. A detach would make blocked daemon threads raise as the process exits.
        for handle in list(self):
            if handle.mortal_name and handle.core.unlock_name():
                abandoned.remove_if_abandoned(handle.mortal_name)
        for forget in runs.at_exit:
            forget()

    def _release_after(self, thread: threading.Thread, ends_well: bool) -> None:
        thread.join()
        self._release(ends_well)


_at_exit = _AtExit()


class Handle:
    """The Python half of a handle, whose other half is `core`. Dropping it detaches, though views keep `core`."""

    def __init__(self, fd: int, description: Description, address: Address | None) -> None:
        self.description = description
        self.address = address
        self.callbacks = Callbacks(description, address and address.path)
        self.core = _core.Handle(fd, self.callbacks)
        self.found_broken_run = False  # so its producing() blocks must not go on behind that run's elements
        self.has_created = self.is_writer = False
        self._fresh_starts = 0  # that counter, when it found the broken run
        may_go = description.temporary or description.until_finished
        self.mortal_name = address if may_go else None
        self._leave = functools.partial(_leave, self.core, not description.shared_name, self.mortal_name)
        weakref.finalize(self, self._leave).atexit = False
        _at_exit.install()
        if address:
            _at_exit.add(self)

    def detach(self) -> None:
        self._leave()

    def _counter(self, which: int) -> int:
        return self.core.add_to_counter(which, 0)

    def _has_unread(self) -> bool:
        self.core.shown(True)
        return bool((seen := Snapshot.of(self.core)).unread(self.description.kind) + seen.incomplete)

    def holds_broken_run(self) -> bool:
        """Whether there are unread elements, and a producer was lost or a writer has not ended well."""
        return self._has_unread() and bool(
            Snapshot.of(self.core).of_kind(_core.TICKET_LOST)
            or (self._counter(runs.OPEN_WRITERS) and self._counter(runs.FRESH_STARTS) == self._fresh_starts)
        )

    def look_for_broken_run(self) -> None:
        """Notes whether an earlier run broke off: it left unread elements and none of its handles.

        Handles that found it so do not count.
        """
        with contextlib.suppress(CancelledError):
            if not files.is_locked(self.core.fd, _core.BYTE_IN_RUN):
                self._fresh_starts = self._counter(runs.FRESH_STARTS)
                self.found_broken_run = self.holds_broken_run() and not files.is_locked(self.core.fd, _core.BYTE_IN_RUN)
                if not self.found_broken_run:
                    self.join_run()

    def note_broken_run(self) -> None:
        self.found_broken_run, self._fresh_starts = True, self._counter(runs.FRESH_STARTS)

    def join_run(self) -> None:
        """Counts this handle into the run. The first to find the container empty forgets the earlier writers."""
        for _ in files.pauses(files.REMOVAL_PATIENCE) if self._counter(runs.OPEN_WRITERS) else ():
            with files.exclusively(self.core.fd, _core.BYTE_TURN) as is_ours:
                if is_ours:
                    earlier = self._counter(runs.OPEN_WRITERS)
                    if not self._has_unread() and not files.is_locked(self.core.fd, _core.BYTE_IN_RUN):
                        self.core.add_to_counter(runs.FRESH_STARTS, 1)
                        self.core.add_to_counter(runs.OPEN_WRITERS, -earlier)
                    self.core.join_run()
                    break
        self.core.join_run()
        self.found_broken_run = False

    def begin_writing(self) -> None:
        """Counts this process as a writer until it ends well. It refuses to go on behind a run that broke off."""
        if self.found_broken_run:
            if self.holds_broken_run():
                raise messages.broken_run_of_ops(self.description.label)
            self.join_run()
        if not _at_exit.has_released and self.address and not self.core.unlinked:
            runs.begin(self)
        elif self.mortal_name and not self.core.unlinked and not files.is_named(self.core.fd, self.mortal_name.path):
            raise CancelledError(f"{self.description.label} has gone as this process exits. Open it anew.")
        self.is_writer = True

    def unlink(self) -> None:
        if self.address:
            with files.opened(self.address) as fd:
                if fd is not None and files.read_description(fd, self.address).id == self.description.id:
                    files.remove(fd, self.address)
        if not self.core.unlinked:
            self.core.mark_unlinked()
        self.callbacks.unlinked_here = True
        self.detach()

    def reference(self) -> Reference:
        self.core.shown(False)  # raises if it is detached or unlinked
        own = Address(f"/proc/{os.readlink('/proc/self')}/fd/{self.core.fd}", 0, self.description.label)
        return Reference(self.address or own, self.description.id, not self.address)


def find(address: Address) -> Handle | None:
    """Attaches to a container, or returns None. It never waits: one that is being removed counts as gone."""
    while True:
        with files.opened(address) as fd:
            if fd is None:
                return None
            # These two mean that someone else is removing it.
            with contextlib.suppress(BlockingIOError, DeadlineExceededError):
                handle = Handle(fd, files.read_description(fd, address), address)
                is_unlinked = handle.core.unlinked
                if not is_unlinked and files.is_named(fd, address.path):
                    return handle
                handle.detach()
                if is_unlinked and os.geteuid() == address.uid:
                    files.remove(fd, address, patience=0)
            if files.is_named(fd, address.path):
                return None


def attach(address: Address, timeout: float | None) -> Handle:
    for _ in files.pauses(timeout):
        if os.path.lexists(address.path):
            abandoned.remove_some(address)
            if handle := find(address):
                return handle
    abandoned.remove_some(address)
    waited = f" after {timeout:g} s" if timeout else ""
    raise NotFoundError(
        f"{address.label} does not exist{waited}. `shmstage ls` shows what does; timeout= waits for its creator. "
        "A container that is temporary, or has been read to its end, goes with its last process."
    )


def unlink(address: Address) -> bool:
    with files.opened(address) as fd:
        if fd is None:
            return False
        files.remove(fd, address)
        # Its peers may keep it mapped for long. A handle that leaves gives back the pages that they cannot use.
        with contextlib.suppress(Error, OSError):
            description = Description.read(fd, address.label)
            if _core.Handle(fd, None).snapshot(True)["peers"]:
                abandoned.clean_up(fd, description)
        return True


def _find_once_settled(address: Address) -> Handle | None:
    """Attaches to a container, waiting out any removal. It returns None if the name is free."""
    for _ in files.pauses(files.REMOVAL_PATIENCE):
        if (found := find(address)) or not os.path.lexists(address.path):
            return found
    raise files.stuck_in_removal(address.label)


def _create(
    description: Description, address: Address | None, mode: int, address_range: int, fill: Fill | None
) -> Handle | None:
    """Creates a container, or returns None if another creator has won the name."""
    with creation.formatted(description, address, mode, address_range) as fd:
        handle = Handle(fd, description, address)
        handle.has_created = True
        if fill:
            fill(fd, handle.callbacks.schema)
        if not address or creation.give_name(description, address):
            return handle
    handle.detach()
    return None


def create(
    description: Description,
    address: Address | None,
    mode: int,
    if_exists: str | None,
    address_range: int = 0,
    fill: Fill | None = None,
) -> Handle:
    """A handle of the new container, or of the one that has the name, if that is allowed."""
    if address:
        abandoned.remove_some(address)
    while True:
        if address and if_exists == "replace":
            unlink(address)
        elif address and (existing := _find_once_settled(address)):
            if if_exists is None:
                existing.look_for_broken_run()
            if if_exists != "error":
                return existing
            existing.detach()
            raise AlreadyExistsError(f'{address.label} already exists. Use if_exists="attach" or "replace".')
        try:
            if handle := _create(description, address, mode, address_range, fill):
                return handle
        except ResourceExhaustedError:
            if not address or not abandoned.remove_all():
                raise


def find_private(reference: Reference) -> Handle | None:
    path, label = reference.address.path, reference.address.label
    with files.os_errors(label):
        try:
            # The number may by now be some other file's, which must not even be opened.
            if f"memfd:shmstage-{reference.id}" not in os.readlink(path):
                return None
            fd = os.open(path, os.O_RDWR)
        except (FileNotFoundError, ProcessLookupError):
            return None
        except PermissionError:
            raise NotFoundError(
                f"{label} cannot be unpickled: this process may not open {path}. Its sender is another user's, has "
                "changed its user, or has ended. Pass it as an argument of a new process, or give it a name."
            ) from None
        try:
            attached = files.is_locked(fd, _core.BYTE_ATTACHED)
            return Handle(fd, Description.read(fd, label), None) if attached else None
        except BlockingIOError:  # its last handle is leaving
            return None
        finally:
            os.close(fd)


def pass_to_new_process(handle: Handle) -> object:
    """A descriptor for the process that multiprocessing is starting, if that could not open ours in /proc; or None."""
    context = sys.modules.get("multiprocessing.context")
    if handle.address or not (starter := context and context.get_spawning_popen()) or process.is_dumpable():
        return None
    from multiprocessing.reduction import DupFd

    with files.os_errors(handle.description.label):
        fd = os.open(f"/proc/self/fd/{handle.core.fd}", os.O_RDWR)  # the handle's own carries its locks
    weakref.finalize(starter, os.close, fd)
    return DupFd(fd)


def restore_passed(reference: Reference, fd: int) -> Handle:
    try:
        return restore(reference._replace(address=reference.address._replace(path=f"/proc/self/fd/{fd}")))
    finally:
        os.close(fd)


def restore(reference: Reference) -> Handle:
    handle = find_private(reference) if reference.private else find(reference.address)
    if handle and handle.description.id == reference.id and not handle.core.unlinked:
        return handle
    cause = (
        "its sender has detached, or is out of this process's sight. Keep the sender attached, or give it a name."
        if reference.private
        else "it has gone since it was pickled. Attach by name to reach a successor."
    )
    raise NotFoundError(f"{reference.address.label} cannot be unpickled: {cause}")
