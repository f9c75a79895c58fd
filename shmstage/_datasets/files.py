"""The sizes and times of the files that a dataset lists, as part of its fingerprint."""

import contextlib
import hashlib
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator

from shmstage._datasets.pipeline import Path

QUICK_SECONDS = 0.2  # for one attribute's files, if they are to be looked at in each epoch
_LOOKS_LIKE_A_FILE = re.compile(r"[^\n]{0,4000}\.\w{1,12}|[./~][^\n]{0,4000}|\S{0,4000}/\S{1,255}")


def _listed(names: list[str], folders: list[str]) -> Iterator[str]:
    """Each name as it is and within each folder, where it may lack its suffix."""
    stems = set()
    for name in names:
        if len(names) == 1 or _LOOKS_LIKE_A_FILE.fullmatch(name):
            yield name
            yield from (os.path.join(folder, name) for folder in folders if not name.startswith(("/", folder)))
        else:
            stems.add(name)
    for folder in folders if stems else ():
        with contextlib.suppress(OSError):
            yield from (f"{folder}/{name}" for name in sorted(os.listdir(folder)) if name.partition(".")[0] in stems)


def _stamp(paths: Iterable[str], deadline: float) -> bytes:
    """Empty if that takes until the deadline."""
    hashed = hashlib.sha256()
    for number, path in enumerate(paths):
        with contextlib.suppress(OSError, ValueError):  # most text is no file
            if stat.S_ISREG((file := os.stat(path)).st_mode):
                hashed.update(b"%d %d %d;" % (number, file.st_size, file.st_mtime_ns))
        if time.monotonic() > deadline:
            return b""
    return hashed.digest()


class ListedFiles:
    """Looks at an attribute's files in each fingerprint if that is quick, and otherwise only when it has changed.

    Args:
        is_shared: Other jobs may have filled the cache. If not, files that are slow to look at are left out.
    """

    def __init__(self, *, is_shared: bool) -> None:
        self._is_shared = is_shared
        self._quick: set[Path] = set()
        self._slow: dict[Path, tuple[bytes, bytes]] = {}  # the attribute's digest, and its files' stamp

    def forget(self) -> None:
        self._slow.clear()

    def stamp(self, path: Path, digest: bytes, names: list[str], folders: list[str]) -> bytes:
        """A digest of the files that these names stand for. `digest` is that of the attribute which has them."""
        if path in self._slow and (self._slow[path][0] == digest or not self._is_shared):
            return self._slow[path][1]
        end = time.monotonic() + QUICK_SECONDS
        is_needed = self._is_shared or path in self._quick or len(names) == 1
        stamp = _stamp(_listed(names, folders), float("inf") if is_needed else end)
        if path not in self._quick and len(names) > 1 and time.monotonic() > end:
            self._slow[path] = digest, stamp
        else:
            self._quick.add(path)
        return stamp
