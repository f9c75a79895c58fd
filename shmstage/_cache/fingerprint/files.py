"""The sizes and times of the files that a dataset lists, as part of its fingerprint."""

import contextlib
import hashlib
import itertools
import os
import re
import stat
from collections.abc import Iterable, Iterator
from typing import Any

from shmstage._containers.digest import strings_in

MOST_FOLDERS, MOST_WORDS = 8, 64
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
    stems, is_one_name = set(), len(texts) == 1 and type(texts[0]) is str
    for name in strings_in(texts):
        if is_one_name or _LOOKS_LIKE_A_FILE.fullmatch(name):
            yield name
            yield from (os.path.join(folder, name) for folder in folders if not name.startswith(("/", folder)))
        else:
            stems.add(name)
            yield ""
    for folder in folders if stems else ():
        with contextlib.suppress(OSError):
            yield from (f"{folder}/{name}" for name in sorted(os.listdir(folder)) if name.partition(".")[0] in stems)


def stamp(texts: list[Any], folders: list[str]) -> bytes:
    """A digest of the sizes and times of the files that these texts may name."""
    hashed = hashlib.sha256()
    for number, path in enumerate(_listed(texts, folders)):
        with contextlib.suppress(OSError, ValueError):  # most text is no file
            if path and stat.S_ISREG((file := os.stat(path)).st_mode):
                hashed.update(b"%d %d %d;" % (number, file.st_size, file.st_mtime_ns))
    return hashed.digest()
