"""A cache's samples in a folder, where they outlive the job. docs/format.md describes the files.

Nothing is locked or synced. A record is appended and then entered in an index, and a checksum ties it to its dataset
and its sample. So whatever a crash or another job leaves is either right or is not found.
"""

import contextlib
import json
import math
import os
import re
import stat
import struct
import time
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from shmstage._base.arguments import refuse
from shmstage._base.errors import InvalidArgumentError
from shmstage._containers.internals import Arrays

VERSION = 1
SPARED_SHARE, MOST_SPARED = 1 / 16, 8 << 30  # of the disk, for checkpoints and logs
LARGEST_RECORD = (2 << 30) - 4096  # what Linux reads or writes in one call
_PLACE = struct.Struct("<QQI")  # a record's offset, length and checksum
_ENTRY_BYTES = _PLACE.size + 4  # with the checksum of that
_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{16}-[0-9a-f]{8}\.v\d+\.(index|samples)")


def _untrusted(path: str, cause: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"the cache's {path!r} {cause}. Reading a cache unpickles it, so only its owner may write to it. "
        "Give a path of your own that does not exist yet."
    )


def _record(arrays: Arrays) -> bytes:
    layout = json.dumps([(array.dtype.str, array.shape) for array in arrays]).encode()
    return b"".join([layout, b"\n", *(array.tobytes() for array in arrays)])


def _arrays(record: bytes) -> Arrays:
    offset, arrays = record.index(b"\n") + 1, []
    for dtype, shape in json.loads(record[:offset]):
        arrays.append(np.frombuffer(record, dtype, math.prod(shape), offset).reshape(shape).copy())
        offset += arrays[-1].nbytes
    return tuple(arrays)


def _is_in_page_cache(fd: int, offset: int) -> bool:
    with contextlib.suppress(OSError):
        return bool(os.preadv(fd, [bytearray(1)], offset, os.RWF_NOWAIT))
    return False


class DiskStore:
    """A cache's samples on disk.

    It keeps no file open, so it can be forked and pickled, and sees at once what others remove.
    """

    has_waited = False  # the latest sample came from the device, and not from the kernel's memory

    def __init__(self, path: Any, version: str) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise refuse("path", path, "a folder")
        self.folder = os.path.abspath(os.path.expanduser(os.fsdecode(path)))
        try:
            os.makedirs(self.folder, 0o700, exist_ok=True)
            folder = os.stat(self.folder)
        except (OSError, ValueError) as error:
            raise refuse("path", path, f"a folder that exists or can be made ({error})") from None
        if folder.st_uid not in (0, os.geteuid()):
            raise _untrusted(self.folder, f"belongs to user {folder.st_uid}")
        if folder.st_mode & stat.S_IWOTH and not folder.st_mode & stat.S_ISVTX:
            raise _untrusted(self.folder, "is open to all users")
        self._version = zlib.crc32(ascii(version).encode())
        self._opened_at, self._name, self._is_full = time.time(), "", False

    def select(self, settings: int, number: int) -> None:
        """Chooses the dataset whose samples are meant.

        It removes those that earlier jobs kept of that dataset's former data.
        """
        if (name := f"{settings:016x}-{number:016x}-{self._version:08x}.v{VERSION}") == self._name:
            return
        self._name, self._is_full = name, False
        for file in self._files():
            with contextlib.suppress(OSError):
                is_former = file.name.startswith(name[:17]) and not file.name.startswith(name[:42])
                if is_former and file.stat().st_mtime < self._opened_at:
                    os.unlink(file)

    def remove(self, number: int | None = None) -> None:
        """Removes the samples of one dataset, or of all."""
        for file in self._files():
            if number is None or file.name[17:33] == f"{number:016x}":
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(file)
        self._is_full = False

    def _files(self) -> list[os.DirEntry[str]]:
        with contextlib.suppress(OSError), os.scandir(self.folder) as entries:
            return [entry for entry in entries if _NAME.fullmatch(entry.name)]
        return []

    @contextlib.contextmanager
    def _open(self, suffix: str, flags: int) -> Iterator[int]:
        path = f"{self.folder}/{self._name}.{suffix}"
        fd = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
        try:
            if (file := os.fstat(fd)).st_uid != os.geteuid():
                raise _untrusted(path, f"belongs to user {file.st_uid}")
            if file.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                raise _untrusted(path, "can be written by other users")
            yield fd
        finally:
            os.close(fd)

    def _checksum(self, index: int, data: bytes) -> int:
        return zlib.crc32(data, zlib.crc32(f"{self._name} {index}".encode()))

    def _entry(self, index: int, place: bytes) -> bytes:
        return place + self._checksum(index, place).to_bytes(4, "little")

    def location_of(self, index: int) -> tuple[int, ...] | None:
        """The offset, length and checksum of a sample's record, if the index has it."""
        with contextlib.suppress(OSError), self._open("index", os.O_RDONLY) as fd:
            entry = os.pread(fd, _ENTRY_BYTES, index * _ENTRY_BYTES)
            if len(entry) == _ENTRY_BYTES and entry == self._entry(index, entry[: _PLACE.size]):
                return _PLACE.unpack_from(entry)
        return None

    def get(self, index: int) -> Arrays | None:
        if place := self.location_of(index):
            offset, length, checksum = place
            with contextlib.suppress(OSError), self._open("samples", os.O_RDONLY) as fd:
                self.has_waited = not _is_in_page_cache(fd, offset + length - 1)
                record = os.pread(fd, length, offset)
                if record and self._checksum(index, record) == checksum:
                    return _arrays(record)
        return None

    def keep(self, index: int, arrays: Arrays) -> None:
        """Writes a sample, unless another job has done so meanwhile or the disk has refused a write."""
        if self._is_full or self.get(index) or len(record := _record(arrays)) > LARGEST_RECORD:
            return
        try:
            os.makedirs(self.folder, 0o700, exist_ok=True)
            self._is_full = not self._leaves_enough(len(record)) or not self._append(index, record)
        except OSError:
            self._is_full = True

    def _leaves_enough(self, nbytes: int) -> bool:
        disk = os.statvfs(self.folder)
        spared = min(SPARED_SHARE * disk.f_blocks * disk.f_frsize, MOST_SPARED)
        return not disk.f_blocks or disk.f_bavail * disk.f_frsize - nbytes >= spared

    def _append(self, index: int, record: bytes) -> bool:
        with self._open("samples", os.O_WRONLY | os.O_CREAT | os.O_APPEND) as fd:
            if os.write(fd, record) < len(record):
                return False
            offset = os.lseek(fd, 0, os.SEEK_CUR) - len(record)
        entry = self._entry(index, _PLACE.pack(offset, len(record), self._checksum(index, record)))
        with self._open("index", os.O_WRONLY | os.O_CREAT) as fd:
            return os.pwrite(fd, entry, index * _ENTRY_BYTES) == _ENTRY_BYTES
