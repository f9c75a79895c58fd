"""Fingerprints, which keep apart the results of different datasets and functions under one name or path.

Each is taken once, and only for what a user has frozen or memoized. The keys of stored entries come from them, and
format 1 names its files by `Fingerprint.number`, so any change here must leave the stored samples readable.
"""

import pathlib
import types
from collections.abc import Callable, Iterator
from typing import Any

from shmstage._cache.fingerprint import files, scope
from shmstage._cache.fingerprint.parts import Path, parts_of
from shmstage._containers.digest import Digester, strings_in

FILES = "__files__"  # ends the path of the part for the files that an attribute lists
GLOBALS = "__globals__"  # is followed by the name of a value that the code of a class, function or step reads


def _with_variables(dataset: Any) -> Iterator[tuple[Path, Any, bool]]:
    """A dataset's parts, and then the globals and class attributes that their code reads."""
    yield from (parts := list(parts_of(dataset)))
    for path, code, is_step in parts:
        if is_step or isinstance(code, type | types.FunctionType):
            yield from (((*path, GLOBALS, name), value, is_step) for name, value in scope.variables_of(code))


def _rest(digest: Digester) -> bytes:
    """A digest of the variables that any code reads which this digester has met, and of its large arrays in full."""
    # `digest.code` grows meanwhile.
    variables = [digest([code, *scope.variables_of(code), *scope.more_of(code)]) for code in digest.code]
    return Digester()([sorted(variables), digest.whole_large_arrays()])


def of_function(function: Callable[..., Any]) -> bytes:
    """A digest of a function's code and closure, and of the globals that it reads."""
    digest = Digester()
    return digest(function) + _rest(digest)


class Fingerprint:
    """A digest of each of a dataset's attributes and steps, and of the globals and files that they use."""

    def __init__(self, dataset: Any, *, freeze: bool = True) -> None:
        self._digester = digest = Digester()
        parts = list(_with_variables(dataset))
        named = [str(value) for _, value, _ in parts if isinstance(value, str | pathlib.PurePath)]
        codes = [value[0] for _, value, _ in parts if type(value) is tuple and value]
        words = strings_in(code.co_consts for code in codes if type(code) is types.CodeType)
        folders = files.folders_among(named, words)
        self.parts: dict[Path, bytes] = {}
        for path, value, is_step in parts:
            digest.texts = []
            self.parts[path] = digest(value)
            if digest.texts and not is_step and freeze:
                self.parts[(*path, FILES)] = files.stamp(digest.texts, folders)
        self.parts["__len__",] = digest((len(dataset), (freeze,)))

    def number(self, counts: Callable[[Path], bool], *extra: Any) -> int:
        """The digest of the parts that count, in 61 bits, as release 0.3 took it."""
        parts = [repr((path, digest.hex())) for path, digest in self.parts.items() if counts(path)]
        return int.from_bytes(Digester()([sorted(parts), extra])[:8], "little") >> 3

    def digest(self) -> bytes:
        return Digester()([sorted(map(repr, self.parts.items())), _rest(self._digester)])
