"""Finding a framework's objects on the call stack, so that none is imported or patched."""

import dataclasses
import operator
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from shmstage._base.errors import InvalidArgumentError


class Caller(NamedTuple):
    """What the framework that calls `iter()` or `state_dict()` is doing. The defaults are a plain loop's."""

    epoch: int | None = None  # the one that it trains on this loader, if it counts them
    epoch_is_over: bool = False  # it ends an epoch by counting batches, and never asks for the one that would tell us
    is_cycling: bool = False  # it starts the loader again within an epoch
    counts_passes: bool = False  # it tells the sampler how many passes this process has made, as their epoch


class Sharder(NamedTuple):
    """A framework that is about to share out the calling sampler's indices among several ranks."""

    framework: str
    ranks: int
    deals_batches: bool  # each rank gets whole batches in turn


@dataclasses.dataclass(frozen=True)
class Framework:
    """A package, under any of its names. Its private names are looked up through this, which says if one is missing."""

    name: str
    packages: tuple[str, ...]

    def frames(self) -> Iterator[tuple[str, FrameType]]:
        """This package's frames in this thread, innermost first, each with the package's name."""
        loaded = [package for package in self.packages if package in sys.modules]
        frame = sys._getframe(1) if loaded else None
        while frame:
            for package in loaded:
                if f"{frame.f_globals.get('__name__')}.".startswith(f"{package}."):
                    yield package, frame
            frame = frame.f_back

    def running(self, path: str, method: str | None = None) -> Iterator[Any]:
        """The instances of the class at this path whose methods, or whose one method, are running."""
        for package, frame in self.frames():
            kind = self.read(sys.modules[package], path)
            if method:
                self.read(kind, method)
            if method in (None, frame.f_code.co_name) and isinstance(found := frame.f_locals.get("self"), kind):
                yield found

    def read(self, owner: Any, path: str) -> Any:
        try:
            return operator.attrgetter(path)(owner)
        except AttributeError:
            raise InvalidArgumentError(
                f"this release of {self.name} has no {path}, by which shmstage's loader keeps its order and resumes "
                "there. Upgrade shmstage, or install a release that its `frameworks` extra allows."
            ) from None
