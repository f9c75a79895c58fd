"""The sizes and times of the files that a dataset lists, as part of its fingerprint."""

import contextlib
import hashlib
import itertools
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator
from typing import Any

from shmstage._datasets.digest import strings_in
from shmstage._datasets.pipeline import Path

MOST_FOLDERS, MOST_WORDS = 8, 64
QUICK_SECONDS = 0.2  # for one attribute's files, if they are to be looked at in each epoch
_LOOKS_LIKE_A_FILE = re.compile(r"[^\n]{0,4000}\.\w{1,12}|[./~][^\n]{0,4000}|\S{0,4000}/\S{1,255}")


def folders_among(names: list[str], words: Iterable[str]) -> list[str]:
    """The names that are folders, and the folders within those that one of the names or words names."""
    parts = sorted({part for word in (*names, *words) if len(word) < 100 for part in word.split("/")} - {"", ".", ".."})
    folders = list(filter(os.path.isdir, dict.fromkeys(names)))
    for folder in itertools.islice(folders, MOST_FOLDERS):
        folders += filter(os.path.isdir, (os.path.join(folder, part) for part in parts[:MOST_WORDS]))
    return folders[:MOST_FOLDERS]


def _listed(texts: list[Any], folders: list[str]) -> Iterator[str]:
    """Each name as it is and within each folder, where it may lack its suffix. It gives "" for any other text."""
    stems = set()
    for name in strings_in(texts):
        if is_one_name(texts) or _LOOKS_LIKE_A_FILE.fullmatch(name):
            yield name
            yield from (os.path.join(folder, name) for folder in folders if not name.startswith(("/", folder)))
        else:
            stems.add(name)
            yield ""
    for folder in folders if stems else ():
        with contextlib.suppress(OSError):
            yield from (f"{folder}/{name}" for name in sorted(os.listdir(folder)) if name.partition(".")[0] in stems)


def is_one_name(texts: list[Any]) -> bool:
    return len(texts) == 1 and type(texts[0]) is str


def _stamp(paths: Iterable[str], deadline: float) -> bytes:
    """A digest of these files' sizes and times, or b"" if that takes until the deadline."""
    hashed = hashlib.sha256()
    for number, path in enumerate(paths):
        with contextlib.suppress(OSError, ValueError):  # most text is no file
            if path and stat.S_ISREG((file := os.stat(path)).st_mode):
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

    def stamp(self, path: Path, digest: bytes, names: list[Any], folders: list[str]) -> bytes:
        """A digest of the files that these names stand for. `digest` is that of the attribute which has them."""
        if path in self._slow and (self._slow[path][0] == digest or not self._is_shared):
            return self._slow[path][1]
        end = time.monotonic() + QUICK_SECONDS
        is_needed = self._is_shared or path in self._quick or is_one_name(names)
        stamp = _stamp(_listed(names, folders), float("inf") if is_needed else end)
        if path not in self._quick and not is_one_name(names) and time.monotonic() > end:
            self._slow[path] = digest, stamp
        else:
            self._quick.add(path)
        return stamp
