"""Files that are open for reading at a fork. Processes that shared their offsets would read wrong bytes."""

import contextlib
import fcntl
import functools
import gc
import io
import itertools
import os
import re
import stat
import types
from pathlib import Path
from typing import Any, NamedTuple

MOST_OBJECTS, MOST_ITEMS = 2000, 256  # that are searched for files: in all, and in one container
_CODE = (type, types.ModuleType, types.FunctionType)  # these lead to all of the program


class OpenFile(NamedTuple):
    fd: int
    identity: os.stat_result
    flags: int
    offset: int
    holder: io.FileIO | None  # if it can be written too


def to_reopen(job: object) -> list[OpenFile]:
    """The files that a forked worker must open anew: those that are only read, and the job's that can be read.

    Call it just before the fork.
    """
    found, held = [], _readable_files_of(job)
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # it has been closed, or has no offset
            flags, identity = fcntl.fcntl(fd, fcntl.F_GETFL), os.fstat(fd)
            is_only_read = flags & os.O_ACCMODE == os.O_RDONLY
            is_read = is_only_read or (fd in held and not _is_standard_output(identity))
            if is_read and stat.S_ISREG(identity.st_mode) and not _is_locked(fd):
                found.append(
                    OpenFile(fd, identity, flags, os.lseek(fd, 0, os.SEEK_CUR), None if is_only_read else held[fd])
                )
    return found


def _readable_files_of(job: object) -> dict[int, io.FileIO]:
    """The files among a job's attributes and their attributes, by descriptor."""
    queue: list[Any] = [job]
    found: dict[int, io.FileIO] = {}
    seen = {id(job)}
    for holder in itertools.islice(queue, MOST_OBJECTS):
        if issubclass(kind := type(holder), io.FileIO):  # every other file object has one inside
            with contextlib.suppress(ValueError):  # it is closed
                found |= {holder.fileno(): holder} if holder.readable() else {}
        is_large = issubclass(kind, list | tuple | dict | set) and len(holder) > MOST_ITEMS
        for part in () if is_large or issubclass(kind, _CODE) else gc.get_referents(holder):
            if type(part) not in (str, int, float) and id(part) not in seen:
                seen.add(id(part))
                queue.append(part)
    return found


def _is_standard_output(identity: os.stat_result) -> bool:
    return any(os.path.samestat(identity, os.fstat(fd)) for fd in (1, 2))


def _is_locked(fd: int) -> bool:
    """Whether a file has an exclusive flock.

    That belongs to the open file, so a child that had opened it anew would wait for its parent.
    """
    with contextlib.suppress(OSError):
        return bool(re.search(r"FLOCK +\w+ +WRITE", Path(f"/proc/self/fdinfo/{fd}").read_text()))
    return False


def _reopen(file: OpenFile, offset: int) -> None:
    with contextlib.suppress(OSError):
        if os.path.samestat(os.fstat(file.fd), file.identity):
            own = os.open(f"/proc/self/fd/{file.fd}", file.flags & ~(os.O_NOFOLLOW | os.O_TMPFILE))
            os.lseek(own, offset, os.SEEK_SET)
            os.dup2(own, file.fd, os.get_inheritable(file.fd))
            os.close(own)


def _reopen_once_read(file: OpenFile, raw: io.FileIO) -> None:
    """Keeps a file's offset shared, as a log's must be, until this process reads it or goes to a place in it."""
    offset, names = file.offset, ("read", "readall", "readinto", "seek")

    def call(name: str, *arguments: Any) -> Any:
        nonlocal offset
        if name == "seek" and arguments in ((0, os.SEEK_CUR), (0, os.SEEK_END)):  # as writers do
            found = type(raw).seek(raw, *arguments)
            offset = found if os.SEEK_END in arguments else offset
            return found
        if all([vars(raw).pop(each, None) for each in names]):  # noqa: C419
            _reopen(file, offset)
        return getattr(raw, name)(*arguments)

    vars(raw).update({name: functools.partial(call, name) for name in names})


def reopen(files: list[OpenFile]) -> None:
    """In the child, gives each file an offset of its own, under the same descriptor."""
    for file in files:
        _reopen_once_read(file, file.holder) if file.holder else _reopen(file, file.offset)
