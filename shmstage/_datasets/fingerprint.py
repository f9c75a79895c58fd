"""Which dataset a cache holds, and noticing when that changes."""

import os
import time
import types
from collections.abc import Callable, Iterator
from typing import Any

from shmstage._datasets import pipeline, scope
from shmstage._datasets.digest import Digester
from shmstage._datasets.files import ListedFiles
from shmstage._datasets.pipeline import Path

FILES = "__files__"  # ends the path of the part for the files that an attribute lists
GLOBALS = "__globals__"  # is followed by the name of a value that the code of a class, function or step reads
SHARE_OF_TIME = 0.05  # that looking for changes may take in the long run
BURST_SECONDS = 1.0  # that it may take at once


def _parts(dataset: Any) -> Iterator[tuple[Path, Any, bool]]:
    """Each setting, with a transform's steps in place of the transform, and whether it is such a step."""
    for path, value in pipeline.settings(dataset):
        if pipeline.is_transform(path, value):
            yield from (((*path, number), step, True) for number, step in enumerate(pipeline.steps_of(value)))
        else:
            yield path, value, False


class Fingerprint:
    """A digest of each of a dataset's settings and steps, and of the globals and files that they use.

    Args:
        files: What looks at the files. With `brief`, only at those that are an attribute by themselves, as a log is.
    """

    def __init__(self, dataset: Any, files: ListedFiles, *extra: Any, brief: bool = False) -> None:
        digest, parts = Digester(), list(_parts(dataset))
        for path, code, is_step in list(parts):
            if is_step or isinstance(code, type | types.FunctionType):
                parts += [((*path, GLOBALS, name), value, is_step) for name, value in scope.values_read_by(code)]
        named = [os.fspath(value) for _, value, _ in parts if isinstance(value, str | os.PathLike)]
        folders = [name for name in dict.fromkeys(named) if isinstance(name, str) and os.path.isdir(name)]
        self.parts: dict[Path, bytes] = {}
        for path, value, is_step in parts:
            digest.texts = []
            self.parts[path] = digest(value)
            if digest.texts and not is_step and not (brief and len(digest.texts) > 1):
                self.parts[(*path, FILES)] = files.stamp(path, self.parts[path], digest.texts, folders)
        self.parts["__len__",] = digest((len(dataset), extra))
        self.generators, self.is_partial = digest.generators, digest.is_partial

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"generators": []}

    def number(self, counts: Callable[[Path], bool], *extra: Any) -> int:
        """Of the parts that count. It has 61 bits, so that an index can be added."""
        parts = [repr((path, digest.hex())) for path, digest in self.parts.items() if counts(path)]
        return int.from_bytes(Digester()([sorted(parts), extra])[:8], "little") >> 3

    def differences(self, other: "Fingerprint") -> set[Path]:
        return {path for path in self.parts | other.parts if self.parts.get(path) != other.parts.get(path)}


def outline(dataset: Any) -> dict[Path, Any]:
    """What shows most changes at once, however large the dataset is: plain values, identities, and the transforms."""
    parts: dict[Path, Any] = {("__len__",): len(dataset)}
    for path, value, is_step in _parts(dataset):
        if is_step:
            parts[path] = Digester()(value)
        else:
            parts[path] = repr(value) if type(value) in (bool, int, float, str) else id(value)
    return parts


class EpochWatch:
    """Says when an epoch may have begun, which no loader tells a dataset: its length is asked, or an index repeats."""

    def __init__(self) -> None:
        self.is_suspected, self._seen = False, bytearray()
        self.is_put_off = False  # there was no time for a fingerprint when one was due
        self._credit, self._since = BURST_SECONDS, time.monotonic()

    def note(self, index: int, length: int) -> None:
        if index >= len(self._seen) or self._seen[index]:
            self.is_suspected, self._seen = self.is_suspected or bool(self._seen), bytearray(length)
        self._seen[index] = 1

    def has_time(self) -> bool:
        return self._credit + SHARE_OF_TIME * (time.monotonic() - self._since) > 0

    def has_looked(self, since: float) -> None:
        earned, now = SHARE_OF_TIME * (since - self._since), time.monotonic()
        self._credit = min(self._credit + earned, BURST_SECONDS) - (now - since)
        self.is_suspected, self.is_put_off, self._since = False, False, now
