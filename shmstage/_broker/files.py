"""Opening segment files, locking their bytes, and removing them.

A name is removed only by whoever holds that very file's removal lock, so nobody removes a container's successor.
"""

import contextlib
import errno
import fcntl
import os
import stat
import struct
import time
from collections.abc import Iterator

from shmstage import _core
from shmstage._base.errors import (
    DataLossError,
    DeadlineExceededError,
    Error,
    InvalidArgumentError,
    ResourceExhaustedError,
)
from shmstage._broker import identity, names, shm
from shmstage._broker.description import Description, damaged
from shmstage._broker.names import Address

REMOVAL_PATIENCE = 10.0
_FLOCK = struct.Struct("hhqqi4x")
_REMEDIES = {
    errno.EMFILE: "a handle needs a file descriptor. Detach some, or raise `ulimit -n`.",
    errno.ENFILE: "the system has no file descriptor left. Close some files.",
    errno.ENOMEM: (
        "there is no address space to map it. Detach other containers, raise `ulimit -v`, or create it under the "
        "same limit."
    ),
    errno.ENOSPC: "the file system is full. Run `shmstage gc`, or start Docker with a larger --shm-size.",
    errno.ENOLCK: "the system has no file lock left. Detach some handles.",
}


@contextlib.contextmanager
def os_errors(label: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, Error):
            raise
        if error.errno in _REMEDIES:
            raise ResourceExhaustedError(f"{label}: {_REMEDIES[error.errno]}") from error
        if error.errno == errno.EROFS:
            raise InvalidArgumentError(f"{label} cannot be opened on a read-only mount. Mount it writable.") from error
        raise InvalidArgumentError(
            f"{label}: {error}. shmstage needs /proc, a writable tmpfs at /dev/shm or SHMSTAGE_DIR, and locks on open "
            "file descriptions (F_OFD_SETLK), which old releases of gVisor lack."
        ) from error


def try_lock(fd: int, byte: int, kind: int = fcntl.F_WRLCK) -> bool:
    try:
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, byte, 1, 0))
    except BlockingIOError:
        return False
    return True


def is_locked(fd: int, byte: int) -> bool:
    """Whether another open file description holds the lock on this byte."""
    found = fcntl.fcntl(fd, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0))
    return bool(_FLOCK.unpack(found)[0] != fcntl.F_UNLCK)


@contextlib.contextmanager
def exclusively(fd: int, byte: int) -> Iterator[bool]:
    """Tries to lock a byte for the block, and yields whether it could.

    That lock is apart from any that `fd` carries.
    """
    try:
        lock = _core.ByteLock(fd, byte)
    except BlockingIOError:
        yield False
        return
    try:
        yield True
    finally:
        lock.release()


def _require_genuine(address: Address, file: os.stat_result) -> None:
    if not stat.S_ISREG(file.st_mode) or file.st_uid != address.uid:
        raise DataLossError(
            f"{address.label} is refused: {address.path} is not a plain file of user {address.uid}. "
            f"It belongs to user {file.st_uid}; have it removed, or choose another name."
        )


@contextlib.contextmanager
def opened(address: Address) -> Iterator[int | None]:
    """Opens a container's file for the block. It yields a descriptor, or None if there is no such file."""
    with os_errors(address.label):
        try:
            _require_genuine(address, os.lstat(address.path))
            fd = shm.open_existing(address.path)
        except FileNotFoundError:
            fd = None
        except PermissionError:
            raise InvalidArgumentError(
                f"{address.label} of user {address.uid} is closed to user {os.geteuid()}. "
                "Its creator can allow others with mode=0o660 or 0o666."
            ) from None
        try:
            if fd is not None:
                _require_genuine(address, os.fstat(fd))
            yield fd
        finally:
            if fd is not None:
                os.close(fd)


def is_named(fd: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(fd), os.lstat(path))
    except FileNotFoundError:
        return False


def pauses(seconds: float | None) -> Iterator[None]:
    """Yields at once, and then after growing pauses until `seconds` have passed."""
    start = time.monotonic()
    yield
    while (left := 1.0 if seconds is None else start + seconds - time.monotonic()) > 0:
        time.sleep(min(left, 0.025, 0.0002 + (time.monotonic() - start) / 8))
        yield


def stuck_in_removal(label: str) -> DeadlineExceededError:
    return DeadlineExceededError(f"{label} is being removed by a process that has stopped. Resume or kill it.")


def remove(fd: int, address: Address, patience: float = REMOVAL_PATIENCE) -> None:
    """Destroys this very segment, waking whoever is blocked in it."""
    if os.geteuid() not in (0, address.uid):
        raise InvalidArgumentError(f"{address.label} belongs to user {address.uid}, who alone may unlink it")
    with contextlib.suppress(identity.UnreadableError):  # a damaged segment has only its name to lose
        identity.verify(fd)
        _core.Handle(fd, None).mark_unlinked()
    remove_name(fd, address, patience)


def remove_name(fd: int, address: Address, patience: float) -> None:
    for _ in pauses(patience):
        with exclusively(fd, _core.BYTE_REMOVING) as ours:
            if not is_named(fd, address.path):
                return
            if ours:
                shm.unlink(address.path)
                return
    raise stuck_in_removal(address.label)


def read_description(fd: int, address: Address) -> Description:
    description = Description.read(fd, address.label)
    if os.path.basename(address.path) != names.file_name(address.uid, description.container, description.shared_name):
        raise damaged(address.label, f"its file holds {description.label}")
    return description
