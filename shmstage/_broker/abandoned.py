"""When a named container goes with its last process, and removing the files that killed processes have left."""

import contextlib

from shmstage import _core
from shmstage._base.errors import Error, InvalidArgumentError
from shmstage._broker import files, names, shm
from shmstage._broker.callbacks import Callbacks
from shmstage._broker.description import Description
from shmstage._broker.info import Snapshot
from shmstage._broker.names import Address

LOOKS_PER_CALL = 8
LOCK_PATIENCE = 0.1  # seconds
_unseen: dict[str, list[str]] = {}  # by directory: the files that this process will look at next


def clean_up(fd: int, description: Description) -> None:
    """Attaches and detaches, which repairs what a killed process left half done and frees pages that nobody can use."""
    with contextlib.suppress(Error, OSError):
        _core.Handle(fd, Callbacks(description, None)).detach(False)


def _is_over(description: Description, core: _core.Handle) -> bool:
    """Whether a container with no process left is to go.

    It is temporary; or it is empty, and an op has created it or a reader has been told of its end.
    """
    if core.unlinked:
        return True
    for _ in files.pauses(LOCK_PATIENCE):  # a process that has detached still takes the lock to drop an array
        if not (seen := Snapshot.of(core)).lock_holder:
            break
    if description.temporary:
        return not seen.awaits_first_reader(description.kind)
    if description.until_empty and (seen.incomplete or seen.awaits_first_reader(description.kind)):
        return False
    return not seen.unread(description.kind) and not seen.lock_holder


def remove_if_abandoned(address: Address, namespace: str | None = None) -> bool:
    """Removes a temporary or finished container that has no process left, or one whose unlinking was cut short.

    With a namespace, it leaves those of any other.
    """
    with contextlib.suppress(Error), files.opened(address) as fd:
        if fd is None or files.is_locked(fd, _core.BYTE_ATTACHED):
            return False
        description, core = Description.read(fd, address.label), _core.Handle(fd, None)
        if namespace not in (None, description.container):
            return False
        glance = core.snapshot(True)
        may_be_finished = description.until_finished and glance["marks"] & _core.MARK_END_TOLD
        if not (core.unlinked or description.temporary or description.until_empty or may_be_finished):
            return False
        if glance["lock_holder"]:
            clean_up(fd, description)  # or its counts may be those of a transaction that is yet to be undone
        if not _is_over(description, core):
            return False
        with files.exclusively(fd, _core.BYTE_ATTACHED) as last:
            if not last or not _is_over(description, core):  # another process may have come and gone meanwhile
                return False
            files.remove_name(fd, address, patience=0)
            # Arrays that outlive it would keep all its pages, unless it is marked as unlinked. But that mark would make
            # the blocked daemon threads of an exiting process raise.
            peers = Snapshot.of(core).peers
            if is_only_viewed := bool(peers) and all(peer.detached for peer in peers):
                core.mark_unlinked()
        if is_only_viewed:
            clean_up(fd, description)
        return True
    return False


def _is_being_made(scratch: Address) -> bool:
    try:
        with files.opened(scratch) as fd:
            return fd is None or files.is_locked(fd, _core.BYTE_CREATING)
    except InvalidArgumentError:  # it still has the mode that a strict umask gave it. A live creator will start over.
        return False


def _containers() -> list[str]:
    """The paths of this user's containers. It removes abandoned scratch files on the way."""
    with files.os_errors("the directory of containers"):
        own = names.own_files()
    for path in own.scratch:
        with contextlib.suppress(Error, OSError):  # it is another user's, or has just gone
            if not _is_being_made(Address.of_own_file(path)):
                shm.unlink(path)
    return own.containers


def remove_all(namespace: str | None = None) -> int:
    """Removes every abandoned container, in one namespace or in all, and returns how many."""
    return sum(remove_if_abandoned(Address.of_own_file(path), namespace) for path in _containers())


def remove_some(address: Address) -> None:
    """Removes this container if it is abandoned, and others until it has met a few that are not.

    So its cost is the same among any number of containers, and successive calls come round to all of them.
    """
    if address.uid == names.user_id(None):
        remove_if_abandoned(address)
    unseen = _unseen.setdefault(names.directory(), [])
    if not unseen:
        # A string's hash differs from program to program, so short ones do not all look at the same few.
        unseen[:] = sorted(_containers(), key=hash)
    kept = 0
    with contextlib.suppress(IndexError):
        while kept < LOOKS_PER_CALL:
            path = unseen.pop()
            kept += path == address.path or not remove_if_abandoned(Address.of_own_file(path))
