"""Which dataset a cache holds, and noticing when that changes."""

import time
from collections.abc import Container, Iterator
from typing import Any

from shmstage._datasets import pipeline
from shmstage._datasets.digest import Digester
from shmstage._datasets.pipeline import Path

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
    """A digest of each of a dataset's settings, and of each step of its transforms."""

    def __init__(self, dataset: Any, *extra: Any) -> None:
        digest = Digester()
        self.parts = {path: digest(value) for path, value, _ in _parts(dataset)}
        self.parts["__len__",] = digest((len(dataset), extra))
        self.generators = digest.generators

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"generators": []}

    def number(self, without: Container[Path] = ()) -> int:
        """61 bits, so that an index can be added."""
        parts = [repr(part) for part in self.parts.items() if part[0] not in without]
        return int.from_bytes(Digester()(sorted(parts))[:8], "little") >> 3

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
        self.is_suspected, self._since = False, now
