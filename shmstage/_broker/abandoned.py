"""Removing the files that killed processes have left."""

import contextlib

from shmstage import _core
from shmstage._broker import files, names, shm
from shmstage._broker.description import Description
from shmstage._broker.names import Address
from shmstage._errors import Error, InvalidArgumentError

LOOKS_PER_CALL = 8
_unseen: dict[str, list[str]] = {}  # by directory: the files that this process will look at next


def remove_if_abandoned(address: Address, namespace: str | None = None) -> bool:
    """Removes a temporary container that has no process left, or one whose unlinking was cut short.

    With a namespace, it leaves those of any other.
    """
    with contextlib.suppress(Error), files.opened(address) as fd:
        if fd is None or files.is_locked(fd, _core.BYTE_ATTACHED):
            return False
        description = Description.read(fd, address.label)
        if namespace in (None, description.container) and (description.temporary or _core.Handle(fd, None).unlinked):
            with files.exclusively(fd, _core.BYTE_ATTACHED) as last:
                # It is not marked as unlinked, which would make the blocked daemon threads of an exiting process raise.
                if last:
                    files.remove_name(fd, address, patience=0)
                return last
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
    """Returns how many containers were among what it removed."""
    return sum(remove_if_abandoned(Address.of_own_file(path), namespace) for path in _containers())


def remove_some(address: Address) -> None:
    """This one if it is abandoned, and others until it has met a few that are not. So its cost is the same among any
    number of containers, and successive calls come round to all of them."""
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
