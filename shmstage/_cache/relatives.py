"""One private container for related processes, which find it by its id among each other's descriptors.

It has no name and no file, so it takes no room in /dev/shm, and goes with its last process however that ends.
"""

import contextlib
import os
import socket
from collections.abc import Iterable, Iterator
from typing import Any

import psutil

from shmstage._base.errors import Error
from shmstage._broker import files
from shmstage._containers.cache_memory import Memory

PATIENCE = 5.0  # seconds for another process's search


@contextlib.contextmanager
def _one_at_a_time(id: str) -> Iterator[None]:
    """Keeps two processes from both creating the container. The lock is a name that Linux frees with its socket."""
    with contextlib.ExitStack() as stack:
        for _ in files.pauses(PATIENCE):
            with contextlib.suppress(OSError):
                lock = stack.enter_context(socket.socket(socket.AF_UNIX))
                lock.bind(f"\0shmstage-{id}")
                break
            stack.close()
        yield


def find(id: str, pids: Iterable[Any]) -> Memory | None:
    """Attaches to the container if one of these processes has it."""
    for folder in (f"/proc/{pid}/fd" for pid in pids):
        with contextlib.suppress(OSError):
            for fd in os.listdir(folder) if os.stat(folder).st_uid == os.geteuid() else ():
                with contextlib.suppress(OSError, Error):
                    if id in os.readlink(f"{folder}/{fd}"):
                        return Memory.reopen(f"{folder}/{fd}", id)
    return None


def find_or_create(id: str, limit: int) -> Memory:
    """The container that any process on this host has under this id, or else a new one."""
    with _one_at_a_time(id):
        return find(id, [os.getppid(), *psutil.pids()]) or Memory(limit, id=id)
