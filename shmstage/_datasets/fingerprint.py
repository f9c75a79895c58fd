"""Which dataset a cache holds, and noticing when that changes."""

import contextlib
import copy
import operator
import pathlib
import time
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from shmstage._base.caching import reads
from shmstage._datasets import pipeline, scope
from shmstage._datasets.digest import Digester, strings_in
from shmstage._datasets.files import ListedFiles, folders_among, is_one_name
from shmstage._datasets.pipeline import Path

FILES = "__files__"  # ends the path of the part for the files that an attribute lists
GLOBALS = "__globals__"  # is followed by the name of a value that the code of a class, function or step reads
SLOW_SECONDS = 0.02  # for one part
SHARE_OF_TIME = 0.05  # that looking for changes may take in the long run
BURST_SECONDS = 1.0  # that it may take at once


def _parts(dataset: Any) -> Iterator[tuple[Path, Any, bool]]:
    """A dataset's settings, with a transform's steps in place of the transform, and whether each is a step."""
    for path, value in pipeline.settings(dataset):
        if pipeline.is_transform(path, value):
            yield from (((*path, number), step, True) for number, step in enumerate(pipeline.steps_of(value)))
        else:
            yield path, value, False


def _variables(dataset: Any) -> Iterator[tuple[Path, scope.Variable, bool]]:
    """The globals and class attributes that a dataset's code reads, each with whether that code is a step's."""
    for path, code, is_step in _parts(dataset):
        if is_step or isinstance(code, type | types.FunctionType):
            yield from (((*path, GLOBALS, each.name), each, is_step) for each in scope.variables_of(code))


class Fingerprint:
    """A digest of each of a dataset's settings and steps, and of the globals and files that they use.

    Args:
        files: What looks at the files.
        brief: An earlier one. This one then leaves out the parts that were slow in that, and lists of files.

    Attributes:
        seconds: That it took, without the files.
    """

    def __init__(self, dataset: Any, files: ListedFiles, *extra: Any, brief: "Fingerprint | None" = None) -> None:
        digest, parts = Digester(), list(_parts(dataset))
        parts += [(path, variable.value, is_step) for path, variable, is_step in _variables(dataset)]
        named = [str(value) for _, value, _ in parts if isinstance(value, str | pathlib.PurePath)]
        codes = [
            value[0] for _, value, _ in parts if type(value) is tuple and value and type(value[0]) is types.CodeType
        ]
        folders = folders_among(named, strings_in(code.co_consts for code in codes))
        self.parts: dict[Path, bytes] = {}
        self._slow: set[Path] = set()
        self.seconds = 0.0
        for path, value, is_step in parts:
            if brief and path in brief._slow:
                continue
            digest.texts, began = [], time.thread_time()
            self.parts[path] = digest(value)
            self.seconds += (seconds := time.thread_time() - began)
            if seconds > SLOW_SECONDS:
                self._slow.add(path)
            if digest.texts and not is_step and (not brief or is_one_name(digest.texts)):
                self.parts[(*path, FILES)] = files.stamp(path, self.parts[path], digest.texts, folders)
        self.parts["__len__",] = digest((len(dataset), extra))
        self.generators, self.is_partial = digest.generators, digest.is_partial

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"generators": []}

    def number(self, counts: Callable[[Path], bool], *extra: Any) -> int:
        """The digest of the parts that count, as a number. It has 61 bits, so that an index can be added."""
        parts = [repr((path, digest.hex())) for path, digest in self.parts.items() if counts(path)]
        return int.from_bytes(Digester()([sorted(parts), extra])[:8], "little") >> 3

    def updated(self, later: "Fingerprint", paths: set[Path]) -> "Fingerprint":
        """A copy of this fingerprint, with these parts as the later one has them."""
        clone, kept = copy.copy(self), {path: part for path, part in self.parts.items() if path not in paths}
        clone.parts = kept | {path: later.parts[path] for path in paths & later.parts.keys()}
        return clone

    def differences(self, other: "Fingerprint") -> set[Path]:
        return {path for path in self.parts | other.parts if self.parts.get(path) != other.parts.get(path)}


def _shared_bytes(value: Any) -> Callable[[], bytes] | None:
    """A reader of a number or a small array that may be changed in place, also by another process; or None."""
    value = value.get_obj() if type(value).__module__ == "multiprocessing.sharedctypes" else value
    if type(value).__name__ == "Tensor" and value.is_cpu and value.is_shared() and not value.requires_grad:
        value = value.numpy()
    with contextlib.suppress(TypeError, ValueError, BufferError):
        if not (view := memoryview(value)).readonly and view.nbytes <= 1024:
            return view.tobytes
    return None


class Glance:
    """Notices most changes in microseconds, however large the dataset is: whatever has been assigned to.

    Args:
        may_change: Says which parts to leave out.
    """

    def __init__(self, dataset: Any, may_change: Callable[[Path], bool]) -> None:
        places: list[tuple[Mapping[str, Any], str]] = []
        for path, holder in pipeline.holders(dataset):
            attributes = getattr(holder, "__dict__", {})
            places += [(attributes, name) for name in attributes if not may_change((*path, name))]
        for path, step, is_step in _parts(dataset):
            if is_step and not may_change(path):
                places += [(attributes, name) for attributes in [getattr(step, "__dict__", {})] for name in attributes]
        variables = (each for path, each, _ in _variables(dataset) if not may_change(path))
        places += [(each.namespace, each.key) for each in variables if each.namespace]
        self._getters, self._keys = [namespace.get for namespace, _ in places], [key for _, key in places]
        self._values = [namespace[key] for namespace, key in places]
        self._readers = list(filter(None, map(_shared_bytes, self._values)))
        self._bytes = [read() for read in self._readers]

    def __len__(self) -> int:
        return len(self._keys)

    def sees_change(self) -> bool:
        values = [get(key) for get, key in zip(self._getters, self._keys, strict=True)]
        return any(map(operator.is_not, values, self._values)) or self.sees_shared_change()

    def sees_shared_change(self) -> bool:
        return self._bytes != [read() for read in self._readers]


class EpochWatch:
    """Guesses when an epoch begins, which torch's loader does not say: the length is asked or an index repeats."""

    def __init__(self) -> None:
        self.is_suspected, self._seen = False, bytearray()
        self._epochs = reads.epochs
        self._credit, self._since = BURST_SECONDS, time.monotonic()

    def note(self, index: int, length: int) -> None:
        if self._epochs != reads.epochs:
            self.is_suspected, self._seen, self._epochs = True, bytearray(length), reads.epochs
        if index >= len(self._seen) or self._seen[index]:
            self.is_suspected, self._seen = self.is_suspected or bool(self._seen), bytearray(length)
        self._seen[index] = 1

    def has_time(self) -> bool:
        return self._credit + SHARE_OF_TIME * (time.monotonic() - self._since) > 0

    def has_looked(self, since: float) -> None:
        earned, now = SHARE_OF_TIME * (since - self._since), time.monotonic()
        self._credit = min(self._credit + earned, BURST_SECONDS) - (now - since)
        self.is_suspected, self._since = False, now
