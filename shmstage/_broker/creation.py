"""Making a segment. It is formatted under a scratch name and only then linked to its own, so nobody can attach to one
that is half made. Its creator locks a byte of it meanwhile, by which others tell when a scratch file is abandoned.
"""

import contextlib
import math
import os
import resource
from collections.abc import Iterator

from shmstage import _core
from shmstage._base.arguments import MEMORY_BYTES
from shmstage._base.memory_file import create_memory_file
from shmstage._broker import array_file, files, identity, kinds, shm
from shmstage._broker.description import Description
from shmstage._broker.messages import no_room
from shmstage._broker.names import Address
from shmstage._schema.dtypes import is_variable
from shmstage._schema.schema import Schema

ADDRESS_SPACE = 1 << 47
LARGEST_RANGE = 256 << 30
SMALLEST_RANGE = 1 << 20
# No limit counts views, leases or the part of a batch that has been gathered.
RANGES_PER_LIMIT, RANGE_FOR_HOLDERS = 16, 64 << 20


def _mapped_bytes() -> int:
    import psutil

    return int(psutil.Process().memory_info().vms)


def mapped_by_containers() -> int:
    with open("/proc/self/maps", "rb") as maps:
        ranges = [line.split(maxsplit=1)[0].split(b"-") for line in maps if b"shmstage-" in line]
    return sum(int(end, 16) - int(start, 16) for start, end in ranges)


def _most_staged(description: Description) -> float:
    """The most bytes that a container's limits allow, counting each element's overhead."""
    schema, most = Schema.from_json(description.schema, opaque_ml_dtypes=True), description.memory_limit or math.inf
    known = [shape for shape in schema.shapes if shape is not None and -1 not in shape]
    if not description.capacity or not known or len(known) < len(schema.dtypes) or any(map(is_variable, schema.dtypes)):
        return most
    element = sum(dtype.itemsize * math.prod(shape) + 256 for dtype, shape in zip(schema.dtypes, known, strict=True))
    return min(most, description.capacity * element)


def _share_of(left: int, description: Description) -> int:
    """How much address space a new container takes under `ulimit -v`.

    Together they leave the program about half of what it had.
    """
    ours = mapped_by_containers()
    share = max((left - ours) // 4, min(left // 4, (left + ours) // 256))
    if (staged := _most_staged(description)) == math.inf:
        return share
    return int(min(left // 4, RANGE_FOR_HOLDERS + RANGES_PER_LIMIT * staged))


def _address_range(fd: int, description: Description) -> int:
    """The address range of a new container: twice the file system, so that gaps cost no room, or a share of what is
    left.
    """
    store = os.fstatvfs(fd)
    size = min(2 * store.f_blocks * store.f_frsize or MEMORY_BYTES, LARGEST_RANGE)
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        size = min(size, _share_of(limit - _mapped_bytes(), description))
    if size > ADDRESS_SPACE // 2048:  # so that thousands of containers fit in one process
        size = min(size, (ADDRESS_SPACE - _mapped_bytes()) // 512)
    return max(size, SMALLEST_RANGE) // SMALLEST_RANGE * SMALLEST_RANGE


def _allocate_array(description: Description, address: Address | None, fd: int) -> None:
    if not array_file.allocate(fd, schema := Schema.from_json(description.schema)):
        raise no_room(description, fd, address and address.path, array_file.nbytes(schema), 0)


def _remove_scratch(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        shm.unlink(path)


@contextlib.contextmanager
def formatted(description: Description, address: Address | None, mode: int, address_range: int = 0) -> Iterator[int]:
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
        address_range = address_range or _address_range(fd, description)
        if lacking := identity.format_segment(
            fd,
            description.encode(),
            address_range=address_range,
            features=description.kind.features_when_new | description.chosen_features,
            capacity=description.capacity,
            memory_limit=description.memory_limit,
            producers=description.producers,
            subscribers=description.subscribers,
            key_components=description.key_components,
        ):
            raise no_room(description, fd, address and address.path, lacking, address_range)
        if description.kind is kinds.SHARED_ARRAY:
            _allocate_array(description, address, fd)
        yield fd


def give_name(description: Description, address: Address) -> bool:
    """Links a new segment to its name, inside `formatted`.

    If it returns False, look for the container again, and if need be format another.
    """
    try:
        os.link(address.scratch_path(description.id), address.path)
    except FileExistsError:
        return False
    except FileNotFoundError:  # someone took the scratch file for abandoned, in the moment before we locked it
        return False
    return True
