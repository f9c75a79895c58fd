"""Where a SharedArray lies in its file: behind an empty container, which gives it its name, peers and lifetime."""

import errno
import math
import mmap
import os
from typing import Any

START = 1 << 20  # the container's address range
RECEIPTS = 512  # words, which come before the values
VALUES_OFFSET = 8 * RECEIPTS


def nbytes(schema: Any) -> int:
    return int(schema.dtypes[0].itemsize * math.prod(schema.shapes[0]))


def length(schema: Any) -> int:
    """The bytes from START on."""
    return VALUES_OFFSET + max(nbytes(schema), 1)


def allocate(fd: int, schema: Any) -> bool:
    """Gives the array all its pages, so that touching one is no bus error. It returns False if there is no room."""
    import psutil

    if length(schema) > psutil.virtual_memory().available + psutil.swap_memory().free:  # the kernel would kill
        return False
    try:
        os.posix_fallocate(fd, START, length(schema))
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.ENOMEM, errno.EFBIG, errno.EDQUOT):
            raise
        return False
    return True


def mapped(fd: int, schema: Any) -> mmap.mmap:
    own = os.open(f"/proc/self/fd/{fd}", os.O_RDWR)  # a mapping would keep the locks that `fd` carries
    try:
        return mmap.mmap(own, length(schema), offset=START)
    finally:
        os.close(own)
