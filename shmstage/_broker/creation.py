"""Making a segment. It is formatted under a scratch name and only then linked to its own, so nobody can attach to one
that is half made. Its creator locks a byte of it meanwhile, by which others tell when a scratch file is abandoned.
"""

import contextlib
import os
import resource
from collections.abc import Iterator

from shmstage import _core
from shmstage._base.arguments import MEMORY_BYTES
from shmstage._base.memory_file import create_memory_file
from shmstage._broker import files, identity, shm
from shmstage._broker.description import Description
from shmstage._broker.messages import no_room
from shmstage._broker.names import Address

ADDRESS_SPACE = 1 << 47
LARGEST_RANGE = 256 << 30
SMALLEST_RANGE = 1 << 20


def _mapped_bytes() -> int:
    import psutil

    return int(psutil.Process().memory_info().vms)


def _address_range(fd: int) -> int:
    """Twice the file system, so that gaps between blocks cost no room; or a share of the address space that is left."""
    store = os.fstatvfs(fd)
    size = min(2 * store.f_blocks * store.f_frsize or MEMORY_BYTES, LARGEST_RANGE)
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        size = min(size, (limit - _mapped_bytes()) // 4)
    if size > ADDRESS_SPACE // 2048:  # so that thousands of containers fit in one process
        size = min(size, (ADDRESS_SPACE - _mapped_bytes()) // 512)
    return max(size, SMALLEST_RANGE) // SMALLEST_RANGE * SMALLEST_RANGE


def _remove_scratch(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        shm.unlink(path)


@contextlib.contextmanager
def formatted(description: Description, address: Address | None, mode: int) -> Iterator[int]:
    """A descriptor of a new segment that does not have its name yet. Without an address it is private."""
    with files.os_errors(description.label), contextlib.ExitStack() as cleanup:
        if address:
            scratch = address.scratch_path(description.id)
            cleanup.callback(_remove_scratch, scratch)
            cleanup.callback(os.close, fd := shm.create(scratch))
            os.fchmod(fd, mode)
            cleanup.enter_context(files.exclusively(fd, _core.BYTE_CREATING))
        else:  # its mode stays open: only /proc leads to it, and a process must reach it still after a setuid
            cleanup.callback(os.close, fd := create_memory_file(f"shmstage-{description.id}"))
        address_range = _address_range(fd)
        if lacking := identity.format_segment(
            fd,
            description.encode(),
            address_range=address_range,
            features=description.kind.features_when_new,
            capacity=description.capacity,
            memory_limit=description.memory_limit,
            producers=description.producers,
            subscribers=description.subscribers,
            key_components=description.key_components,
        ):
            raise no_room(description, fd, address and address.path, lacking, address_range)
        yield fd


def give_name(description: Description, address: Address) -> bool:
    """Call it inside `formatted`. If it returns False, look for the container again, and if need be format another."""
    try:
        os.link(address.scratch_path(description.id), address.path)
    except FileExistsError:
        return False
    except FileNotFoundError:  # someone took the scratch file for abandoned, in the moment before we locked it
        return False
    return True
