"""Files that live in memory, have no name, and take no room in /dev/shm."""

import ctypes
import os

_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


def create_memory_file(label: str) -> int:
    """Creates a memfd, and returns its descriptor.

    Pythons built for old systems, such as conda-forge's, have no os.memfd_create.
    """
    fd: int = _libc.memfd_create(label.encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd
