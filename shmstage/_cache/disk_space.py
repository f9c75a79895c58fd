"""Keeping a cache's folder within its limit: counting its bytes, knowing the running jobs, and evicting.

Bytes are counted before they are written, so after a kill the count is too high, until the next eviction recounts.
"""

import contextlib
import dataclasses
import fcntl
import math
import os
import re
import struct
import time
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from shmstage._base.arguments import show_bytes
from shmstage._base.errors import warn_caller
from shmstage._broker import files

DECODED = "decoded"  # the group of all decoded files. Any other is one dataset's or function's.
USER_NAME, GROUP_NAME = re.compile(r"v2-\d+"), re.compile(rf"{DECODED}|[0-9a-f]{{32}}")
FORMAT_1_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{16}-[0-9a-f]{8}\.v1\.(index|samples)")
FREE_SHARE = 1 / 5  # of the file system, by default; and of the cache, after a write has been refused
EVICTED_SHARE = 1 / 10  # of the cache, at once, since each eviction looks at every file
RETRY_SECONDS = 600  # after an eviction that could free nothing
PATIENCE, SHUNNING_SECONDS = 2.0, 30  # for the count's lock, whose holder may be stopped or evicting
BLOCK = 4096
_USAGE = struct.Struct("<qdd")


@dataclasses.dataclass
class Usage:
    """What one user's jobs know together. It is stored in the file `usage`, with a checksum."""

    nbytes: int = -1  # -1 if it is to be counted
    full_at: float = 0.0  # when an eviction last failed to make room
    refused_at: float = 0.0  # when the file system last refused a write

    @classmethod
    def read(cls, fd: int) -> "Usage":
        data = os.pread(fd, _USAGE.size + 4, 0)
        return cls(*_USAGE.unpack_from(data)) if len(data) > _USAGE.size and data == _sealed(data[:-4]) else cls()

    def write(self, fd: int) -> None:
        os.pwrite(fd, _sealed(_USAGE.pack(self.nbytes, self.full_at, self.refused_at)), 0)


def _sealed(data: bytes) -> bytes:
    return data + zlib.crc32(data).to_bytes(4, "little")


class _File(NamedTuple):
    is_in_use: bool  # by a running job
    used_at: float
    nbytes: int
    path: str


def _blocks(nbytes: int) -> int:
    return nbytes + -nbytes % BLOCK


def _try_lock(fd: int) -> bool:
    """Locks a file unless another has. Where the file system has no locks, everybody gets it."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _listing(folder: str) -> Iterator[os.DirEntry[str]]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        yield from entries


class Space:
    """One job's view of the room in a folder. The job counts as running while this object or a forked copy exists.

    Attributes:
        started_at: By the file system's clock.
        owner: Of the files that this job makes.
    """

    def __init__(self, folder: str, own: str, limit: int | None, group: str) -> None:
        self._folder, self._own, self._limit, self._group = folder, own, limit, group
        self.opened_at, self._shunned_until = time.time(), 0.0
        self._running_jobs()  # which removes the files of those that have ended
        while True:
            fd = os.open(path := f"{own}/job-{group}-{os.urandom(8).hex()}", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            if _try_lock(fd) and files.is_named(fd, path):  # or another job has taken it for an ended one's
                break
            os.close(fd)
        weakref.finalize(self, os.close, fd)
        self.started_at, self.owner = os.fstat(fd).st_mtime, os.fstat(fd).st_uid

    def _running_jobs(self) -> list[tuple[str, float]]:
        """The group and the start of each."""
        running = []
        for job in (entry for entry in _listing(self._own) if entry.name.startswith("job-")):
            with contextlib.suppress(OSError), open(job, "r+b") as file:
                if _try_lock(file.fileno()):
                    os.unlink(job)
                else:
                    running.append((job.name.split("-")[1], job.stat().st_mtime))
        return running

    def files_of_format_1(self) -> list[os.DirEntry[str]]:
        named = (entry for entry in _listing(self._folder) if FORMAT_1_NAME.fullmatch(entry.name))
        return [entry for entry in named if entry.stat(follow_symlinks=False).st_uid == self.owner]

    def _files(self) -> list[_File]:
        """This user's files, in the order in which they are to go."""
        jobs, found = [*self._running_jobs(), (self._group, self.started_at)], []

        def add(entries: Iterator[os.DirEntry[str]], in_use_since: float) -> None:
            for entry in entries:
                with contextlib.suppress(OSError):
                    used_at, size = (status := entry.stat(follow_symlinks=False)).st_mtime, status.st_size
                    found.append(_File(used_at >= in_use_since, used_at, _blocks(size), entry.path))

        add(iter(self.files_of_format_1()), min(start for _, start in jobs))
        for group in (entry for entry in _listing(self._own) if GROUP_NAME.fullmatch(entry.name)):
            starts = [start if name == DECODED else 0 for name, start in jobs if name == group.name]
            add(_listing(group.path), min(starts, default=math.inf))
            if not starts:
                with contextlib.suppress(OSError):  # it is not empty
                    os.rmdir(group)
        return sorted(found)

    def _evict(self, usage: Usage, nbytes: float, *, even_in_use: bool = False) -> None:
        """Removes about so many bytes, and recounts."""
        found = self._files()
        usage.nbytes = sum(file.nbytes for file in found)
        goal = usage.nbytes - nbytes
        for file in found:
            if usage.nbytes <= goal or (file.is_in_use and not even_in_use):
                break
            with contextlib.suppress(OSError):
                os.unlink(file.path)
                usage.nbytes -= file.nbytes

    @contextlib.contextmanager
    def _usage(self, then: Callable[[], object] = object) -> Iterator[Usage]:
        """Locks this user's Usage for the block, stores it, and calls `then`. It raises OSError if it cannot."""
        if time.monotonic() < self._shunned_until:
            raise TimeoutError
        fd = os.open(f"{self._own}/usage", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o644)
        try:
            if not any(_try_lock(fd) for _ in files.pauses(PATIENCE)):
                self._shunned_until = time.monotonic() + SHUNNING_SECONDS
                raise TimeoutError
            if (usage := Usage.read(fd)).nbytes < 0:
                self._evict(usage, 0)
            yield usage
            usage.write(fd)
            then()
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(fd, fcntl.LOCK_UN)  # a child that was forked meanwhile has the descriptor too
            os.close(fd)

    def _excess(self, used: int, nbytes: int) -> float:
        """By how much the folder would be over its limit with so many more bytes."""
        if self._limit is None:
            disk = os.statvfs(self._folder)
            return nbytes + (FREE_SHARE * disk.f_blocks - disk.f_bavail) * disk.f_frsize if disk.f_blocks else 0
        for user in _listing(self._folder):
            if USER_NAME.fullmatch(user.name) and user.path != self._own:
                with contextlib.suppress(OSError), open(f"{user.path}/usage", "rb") as file:
                    used += max(Usage.read(file.fileno()).nbytes, 0)
        return used + nbytes - self._limit if self._limit else 0

    def take(self, nbytes: int, create: Callable[[], object]) -> bool:
        """Makes room for a file and counts it, or returns False. `create` gives it its size, for any recount to see."""
        if 0 < (self._limit or 0) < (nbytes := _blocks(nbytes)):
            return False
        has_room = False
        with self._usage(lambda: has_room and create()) as usage:
            if usage.refused_at >= self.opened_at:
                return False
            if (excess := self._excess(usage.nbytes, nbytes)) > 0:
                if usage.full_at >= max(self.opened_at, time.time() - RETRY_SECONDS):
                    return False
                is_in_vain = self._limit is None and excess > usage.nbytes  # other data has filled the disk
                self._evict(usage, 0 if is_in_vain else excess + EVICTED_SHARE * usage.nbytes)
            if has_room := excess <= 0 or self._excess(usage.nbytes, nbytes) <= 0:
                usage.nbytes += nbytes
            else:
                usage.full_at = time.time()
        if not has_room and not usage.nbytes and self._limit is None:
            warn_caller(
                f"the cache keeps nothing in {self._folder!r}, since less than a fifth of that file system is free. "
                "Free some, or pass disk_limit= (--cache-disk-limit)."
            )
        return has_room

    def give_back(self, cause: OSError) -> None:
        """Stops the running jobs' writing, and frees some room, which the program may need for its checkpoints."""
        with contextlib.suppress(OSError), self._usage() as usage:
            if usage.refused_at < self.opened_at:
                usage.refused_at = time.time()
                self._evict(usage, FREE_SHARE * usage.nbytes, even_in_use=True)
                warn_caller(
                    f"the cache in {self._folder!r} stops growing: {cause.strerror}. It has given back a fifth, and "
                    f"keeps {show_bytes(usage.nbytes)}. Pass a disk_limit= (--cache-disk-limit) that fits."
                )

    def recount(self) -> None:
        """Has the next writer count the files, and forget that room has run out. It waits for no lock."""
        self._shunned_until = 0.0
        with contextlib.suppress(OSError):
            os.unlink(f"{self._own}/usage")
