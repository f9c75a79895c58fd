"""The part of a segment that never changes: writing it in the current format, and verifying it in any.

It is read with pread before the segment is mapped, so a damaged or foreign file cannot cause a bus error.
"""

import os
import struct
import zlib
from collections.abc import Callable
from typing import NamedTuple

from shmstage import _core

MAGIC = b"shmstage"
DESCRIPTION_LIMIT = 64 << 20
_PACKED = struct.Struct("8s9Q")
_WORD = struct.Struct("Q")
_VERSION, _AFTER_CHECKSUM = slice(8, 16), slice(24, _PACKED.size)
_DAMAGED = "its header is damaged"


class UnreadableError(Exception):
    """A file is no readable segment. The message says why."""


class Identity(NamedTuple):
    """The fields that begin a segment and never change. layout.h explains them."""

    magic: bytes
    version: int
    checksum: int
    range: int
    heap_start: int
    description_length: int
    capacity: int
    memory_limit: int
    producers: int
    key_components: int


class Verified(NamedTuple):
    identity: Identity
    features: int
    description: bytes


def _fnv1a_checksum(packed: bytes, extension: bytes, description: bytes) -> int:
    checksum = 0xCBF29CE484222325
    for byte in packed[_AFTER_CHECKSUM] + description:
        checksum = (checksum ^ byte) * 0x100000001B3 & 0xFFFFFFFFFFFFFFFF
    return checksum


def _crc32_checksum(packed: bytes, extension: bytes, description: bytes) -> int:
    fixed = packed[_VERSION] + packed[_AFTER_CHECKSUM] + extension[: _core.EXTENSION_FIXED_BYTES]
    return zlib.crc32(description, zlib.crc32(fixed))


class _Format(NamedTuple):
    extension_bytes: int  # between the header and the description
    checksum: Callable[[bytes, bytes, bytes], int]

    def heap_start(self, description_length: int) -> int:
        end = _core.HEADER_BYTES + self.extension_bytes + description_length
        return -(-end // _core.LINE) * _core.LINE


_FORMATS = {1: _Format(0, _fnv1a_checksum), 2: _Format(_core.EXTENSION_BYTES, _crc32_checksum)}


def format_segment(
    fd: int,
    description: bytes,
    *,
    address_range: int,
    features: int = 0,
    capacity: int = 0,
    memory_limit: int = 0,
    producers: int = 0,
    subscribers: int = 0,
    key_components: int = 0,
) -> int:
    """Makes an empty container in an empty file. Returns 0, or how many bytes there was no room for."""
    current, length = _FORMATS[_core.FORMAT_VERSION], len(description)
    if length > DESCRIPTION_LIMIT:
        return length
    limits = capacity, memory_limit, producers, key_components
    identity = Identity(MAGIC, _core.FORMAT_VERSION, 0, address_range, current.heap_start(length), length, *limits)
    extension = (_WORD.pack(features) + _WORD.pack(subscribers)).ljust(current.extension_bytes, b"\0")
    checksum = current.checksum(_PACKED.pack(*identity), extension, description)
    status, needed = _core.format(fd, _PACKED.pack(*identity._replace(checksum=checksum)))
    if status != _core.ST_OK:
        return needed
    os.pwrite(fd, extension + description, _core.HEADER_BYTES)  # its pages are allocated, so all of it is written
    return 0


def verify(fd: int) -> Verified:
    start = os.pread(fd, _core.EXTENT_OFFSET + _WORD.size, 0)
    if len(start) < _PACKED.size or not start.startswith(MAGIC):
        raise UnreadableError("it is not a shmstage segment")
    identity = Identity._make(_PACKED.unpack_from(start))
    if identity.version > _core.FORMAT_VERSION:
        raise UnreadableError("its format is newer than this release reads (upgrade shmstage)")
    if identity.version not in _FORMATS or identity.description_length > DESCRIPTION_LIMIT:
        raise UnreadableError(_DAMAGED)
    stored = _FORMATS[identity.version]
    heap_start = stored.heap_start(identity.description_length)
    # The extent was read before the file's size is, because a growing segment raises its size first.
    (extent,) = _WORD.unpack(start[_core.EXTENT_OFFSET :].ljust(_WORD.size, b"\0"))
    if os.fstat(fd).st_size < max(extent, heap_start + _core.FIRST_HEAP_BYTES):
        raise UnreadableError("it has been truncated")
    rest = os.pread(fd, stored.extension_bytes + identity.description_length, _core.HEADER_BYTES)
    extension, description = rest[: stored.extension_bytes], rest[stored.extension_bytes :]
    if (
        identity.checksum != stored.checksum(start, extension, description)
        or identity.heap_start != heap_start
        or identity.key_components > _core.COMPONENT_LIMIT
        or not heap_start < extent <= identity.range
    ):
        raise UnreadableError(_DAMAGED)
    (features,) = _WORD.unpack_from(extension) if extension else (0,)
    if features & ~_core.KNOWN_FEATURES:
        raise UnreadableError("it uses features that are newer than this release (upgrade shmstage)")
    return Verified(identity, features, description)
