"""Files that are open for reading at a fork. Processes that shared their offsets would read wrong bytes."""

import contextlib
import fcntl
import os
import re
import stat
from pathlib import Path
from typing import NamedTuple


class OpenFile(NamedTuple):
    fd: int
    identity: os.stat_result
    flags: int
    offset: int


def open_for_reading() -> list[OpenFile]:
    """Call it just before the fork. Writers must go on sharing their offset, and our own descriptors are writers'."""
    found = []
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # it has been closed, or has no offset
            flags = fcntl.fcntl(fd, fcntl.F_GETFL)
            if flags & os.O_ACCMODE == os.O_RDONLY and stat.S_ISREG((identity := os.fstat(fd)).st_mode):
                found.append(OpenFile(fd, identity, flags, os.lseek(fd, 0, os.SEEK_CUR)))
    return [file for file in found if not _is_locked(file.fd)]


def _is_locked(fd: int) -> bool:
    """An exclusive flock belongs to the open file, so a child that had opened it anew would wait for its parent."""
    with contextlib.suppress(OSError):
        return bool(re.search(r"FLOCK +\w+ +WRITE", Path(f"/proc/self/fdinfo/{fd}").read_text()))
    return False


def reopen(files: list[OpenFile]) -> None:
    """In the child: gives each an offset of its own, under the same descriptor."""
    for file in files:
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(file.fd), file.identity):
                own = os.open(f"/proc/self/fd/{file.fd}", file.flags & ~os.O_NOFOLLOW)
                os.lseek(own, file.offset, os.SEEK_SET)
                os.dup2(own, file.fd, os.get_inheritable(file.fd))
                os.close(own)
