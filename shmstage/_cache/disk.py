"""A cache's tier on disk, which outlives the job. docs/format.md describes the folder.

Each entry is one file, which is renamed into place and has a checksum that ties it to its key. So whatever a kill, a
power cut or another job leaves is either right or is not found, and readers need no lock.
"""

import contextlib
import errno
import json
import math
import os
import shutil
import stat
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from shmstage._base.arguments import refuse
from shmstage._base.errors import InvalidArgumentError
from shmstage._cache import disk_space
from shmstage._cache.disk_space import FORMAT_1_NAME, GROUP_NAME, USER_NAME
from shmstage._containers.internals import Arrays

CHECKSUM_BYTES, LONGEST_LINE = 16, 1 << 20


def _checksum(arrays: Sequence[Any]) -> str:
    hashed = xxhash.xxh3_128()
    for array in arrays:
        hashed.update(_bytes_of(array))
    return hashed.hexdigest()


def _bytes_of(array: Any) -> Any:
    return array.reshape(-1).view(np.uint8)


def _read(file: Any, key: bytes, size: int) -> Arrays | None:
    if file.read(CHECKSUM_BYTES) != xxhash.xxh3_128_digest(key + (line := file.readline(LONGEST_LINE))):
        return None
    checksum, layout = json.loads(line)
    if any(np.dtype(dtype).hasobject for dtype, _ in layout):
        return None
    if sum(np.dtype(dtype).itemsize * math.prod(shape) for dtype, shape in layout) != size - file.tell():
        return None
    arrays = tuple(np.empty(shape, dtype) for dtype, shape in layout)
    is_whole = all(file.readinto(_bytes_of(array)) == array.nbytes for array in arrays)
    return arrays if is_whole and _checksum(arrays) == checksum else None


def checked_path(name: str, path: Any) -> str:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise refuse(name, path, "a folder")
    return os.path.abspath(os.path.expanduser(os.fsdecode(path)))


class Disk:
    """One group's entries in a folder. It writes only this user's, and reads those of the users that it trusts.

    Args:
        limit: The most bytes in the folder. 0 is no limit, and None leaves a fifth of the file system free.
        holds_pickles: Reading an entry runs code, so other users are trusted only on a read-only volume.
    """

    def __init__(self, folder: str, limit: int | None, group: str, *, holds_pickles: bool) -> None:
        self.folder, self._group = folder, group
        try:
            os.makedirs(folder, 0o700, exist_ok=True)
            mode, users = os.stat(folder).st_mode, list(filter(USER_NAME.fullmatch, os.listdir(folder)))
            is_read_only = bool(os.statvfs(folder).f_flag & os.ST_RDONLY)
        except (OSError, ValueError) as error:
            raise refuse("path", folder, f"a folder that can be read or made ({error})") from None
        if (is_open := bool(mode & stat.S_IWOTH)) and holds_pickles:
            raise InvalidArgumentError(
                f"the cache's folder {folder!r} is open to all users, and reading this cache unpickles it. "
                "Give a path that does not exist yet, such as one within that folder."
            )
        self._mode = 0o700 if is_open else 0o700 | mode & 0o055  # whoever can read the folder can read its entries
        self._own = f"{folder}/v2-{os.geteuid()}"
        self._trusts_all = not is_open and (is_read_only or not holds_pickles)
        self._owners = {0, os.geteuid()}
        self._space: disk_space.Space | None = None
        self._readable = [self._own, *(path for user in sorted(users) if (path := f"{folder}/{user}") != self._own)]
        try:
            self._make_folders()
            self._space = disk_space.Space(folder, self._own, limit, group)
            self._owners.add(self._space.owner)  # which under NFS's root_squash is not this process's user
        except OSError as error:
            if not self._has_anything_to_read():
                raise InvalidArgumentError(
                    f"the cache's folder {folder!r} has nothing for this user, and cannot be written: "
                    f"{error.strerror}. Give another path, or mend that."
                ) from None
        self._readable = [path for path in self._readable if self._is_usable(path)]
        if self._space and self._own not in self._readable:
            raise InvalidArgumentError(f"{self._own!r} is not this user's alone. Remove it, or give another path.")

    @property
    def start(self) -> tuple[float, float] | None:
        """When this job began, by the file system's clock and by its own. Its spawned workers are given that."""
        return (self._space.started_at, self._space.opened_at) if self._space else None

    @start.setter
    def start(self, start: tuple[float, float]) -> None:
        if self._space:
            self._space.started_at, self._space.opened_at = start

    def _make_folders(self) -> None:
        os.makedirs(self.folder, 0o700, exist_ok=True)
        for path in (self._own, f"{self._own}/{self._group}"):
            with contextlib.suppress(FileExistsError):
                os.mkdir(path, self._mode)

    def _has_anything_to_read(self) -> bool:
        return any(map(self._is_usable, self._readable)) or any(map(FORMAT_1_NAME.fullmatch, os.listdir(self.folder)))

    def _is_usable(self, path: str) -> bool:
        return os.access(path, os.X_OK) and self.trusts(os.stat(path))

    def trusts(self, file: os.stat_result) -> bool:
        return (self._trusts_all or file.st_uid in self._owners) and not file.st_mode & stat.S_IWOTH

    def open(self, path: str) -> Any:
        """Opens a file of the cache for reading, or raises OSError if it is not to be trusted."""
        file = open(path, "rb", opener=lambda path, flags: os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK))  # noqa: SIM115
        if not stat.S_ISREG((status := os.fstat(file.fileno())).st_mode) or not self.trusts(status):
            file.close()
            raise PermissionError(path)
        if self._space and status.st_mtime < self._space.started_at:
            with contextlib.suppress(OSError):  # it is another user's
                os.utime(file.fileno())  # which marks it as in use
        return file

    def get(self, key: bytes) -> Arrays | None:
        for user in self._readable:
            with contextlib.suppress(OSError), self.open(f"{user}/{self._group}/{key.hex()}") as file:
                if arrays := _read(file, key, os.fstat(file.fileno()).st_size):
                    return arrays
        return None

    def begin(self) -> "Destination | None":
        """Where an entry is to go whose computing begins now. None if nothing can be written."""
        with contextlib.suppress(OSError):
            if self._space:
                if not os.path.isdir(path := f"{self._own}/{self._group}"):
                    self._make_folders()
                return Destination(os.open(path, os.O_RDONLY | os.O_DIRECTORY), self._space, self._mode & 0o644)
        return None

    def clear(self, *, all_groups: bool) -> None:
        """Removes this user's entries. Each group's folder is first renamed, so that no writer can add to it."""
        if not self._space:
            raise InvalidArgumentError(f"the cache's folder {self.folder!r} is read-only, so it cannot be cleared.")
        with contextlib.suppress(FileNotFoundError):
            for group in filter(GROUP_NAME.fullmatch, os.listdir(self._own)) if all_groups else [self._group]:
                with contextlib.suppress(FileNotFoundError):
                    os.rename(f"{self._own}/{group}", removed := f"{self._own}/{os.urandom(16).hex()}")
                    shutil.rmtree(removed, ignore_errors=True)
            for file in self._space.files_of_format_1() if all_groups else ():
                os.unlink(file)
        self.recount()
        self._readable = [self._own]

    def recount(self) -> None:
        """Notes that files have been removed."""
        if self._space:
            self._space.recount()


class Destination:
    """A group's folder, held open. If the group is cleared meanwhile, what is written here is never found."""

    def __init__(self, fd: int, space: disk_space.Space, mode: int) -> None:
        self._fd, self._space, self._mode = fd, space, mode
        weakref.finalize(self, os.close, fd)

    def put(self, key: bytes, arrays: Sequence[Any]) -> bool:
        """Writes an entry if there is room, and returns whether it has."""
        draft = f"{key.hex()}.{os.urandom(8).hex()}"
        about = sum(array.nbytes for array in arrays) + 128 + 64 * len(arrays)

        def open_draft(flags: int) -> Any:
            return open(os.open(draft, os.O_WRONLY | flags, self._mode, dir_fd=self._fd), "wb")

        def create() -> None:
            with open_draft(os.O_CREAT | os.O_EXCL) as file:
                file.truncate(about)

        try:
            if not self._space.take(about, create):
                return False
            arrays = [np.asarray(array, order="C") for array in arrays]
            layout = [(array.dtype.str, array.shape) for array in arrays]
            line = f"{json.dumps([_checksum(arrays), layout])}\n".encode()
            with open_draft(0) as file:
                file.writelines([xxhash.xxh3_128_digest(key + line), line, *map(_bytes_of, arrays)])
                file.truncate()
            os.rename(draft, key.hex(), src_dir_fd=self._fd, dst_dir_fd=self._fd)
        except OSError as error:
            with contextlib.suppress(OSError):
                os.unlink(draft, dir_fd=self._fd)
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                self._space.give_back(error)
            return False
        return True
