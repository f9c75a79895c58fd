"""`shmstage run --report`: what each loader of this process has done, on standard error at exit."""

import contextlib
import dataclasses
import itertools
import multiprocessing.util
import os
import re
import sys
import sysconfig
import textwrap
import traceback
import weakref
from typing import Any

import torch

from shmstage._base import torch_internals
from shmstage._base.arguments import printable
from shmstage._cache import run
from shmstage._loader.stats import LoaderStats

_LIBRARIES = (sysconfig.get_path("stdlib"), os.path.dirname(os.path.dirname(__file__)), *torch.__path__)
_INSTALLED = re.compile("/(site|dist)-packages/")


@dataclasses.dataclass
class _Entry:
    """The report on one loader, or on those that one line makes anew for each epoch.

    It does not keep a loader alive.
    """

    earlier_epochs: int = 0
    length: int = 0  # of an epoch in batches, or 0 if that is unknown
    stats: LoaderStats | None = None  # of the latest pass; None if shmstage has not served it
    earlier_hits: int = 0
    earlier_misses: int = 0

    def epochs_of_pass(self) -> int:
        """How many epochs the latest pass has begun. One over an endless sampler serves many."""
        return 0 if self.stats is None else max(-(-self.stats.batches // self.length) if self.length else 1, 1)

    def lines(self) -> list[str]:
        if self.stats is None:
            return ["Not served by shmstage: it has an iterator of its own, or workers that are not multiprocessing's."]
        hits = self.earlier_hits + self.stats.cache_hits
        reads = hits + self.earlier_misses + self.stats.cache_misses
        lines = [f"Served by shmstage. Epochs: {self.earlier_epochs + self.epochs_of_pass()}."]
        if reads:
            lines.append(f"Cache hit rate: {hits / reads:.0%} of {reads} reads.")
        last = (
            "epoch" if self.epochs_of_pass() == 1 else f"{self.epochs_of_pass()} epochs, which one iterator has served"
        )
        return [*lines, f"The last {last}:", *textwrap.indent(str(self.stats), "  ").splitlines()]


_Key = tuple[str, int | None, str, int]  # the last tells apart loaders that are otherwise alike, and exist together
_entries: dict[_Key, _Entry] = {}
_in_use: weakref.WeakValueDictionary[_Key, Any] = weakref.WeakValueDictionary()
_pid = 0


def _entry_of(loader: Any) -> _Entry:
    global _pid
    if _pid != os.getpid():
        _pid = os.getpid()
        _entries.clear()
        multiprocessing.util.Finalize(None, _print, exitpriority=-1)  # unlike atexit, it runs in a forked Process too
    if (key := vars(loader).get("_shmstage_reported")) is None:
        frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
        own = (f"{os.path.basename(file)}:{line}" for file, line in frames if not _is_a_librarys(file))
        place = next(own, "a library")
        dataset = loader.dataset
        length = len(dataset) if hasattr(dataset, "__len__") and not torch_internals.is_iterable(loader) else None
        keys = ((_name_of(dataset), length, place, number) for number in itertools.count())
        key = vars(loader)["_shmstage_reported"] = next(key for key in keys if key not in _in_use)
        _in_use[key] = loader
    return _entries.setdefault(key, _Entry())


def _is_a_librarys(file: str) -> bool:
    return file.startswith(_LIBRARIES) or bool(_INSTALLED.search(file))


def _name_of(dataset: Any) -> str:
    name = type(dataset).__name__
    return f"{name} of {_name_of(dataset.dataset)}" if name in ("Subset", "CachedDataset") else name


def served(loader: Any, stats: LoaderStats) -> None:
    """Notes that a loader has begun a pass through shmstage."""
    if run.options.report:
        entry = _entry_of(loader)
        if entry.stats:
            entry.earlier_hits += entry.stats.cache_hits
            entry.earlier_misses += entry.stats.cache_misses
        entry.earlier_epochs, entry.stats = entry.earlier_epochs + entry.epochs_of_pass(), stats
        with contextlib.suppress(TypeError, NotImplementedError):  # it has no length
            entry.length = 0 if torch_internals.is_iterable(loader) else len(loader)


def left_alone(loader: Any) -> None:
    if run.options.report:
        _entry_of(loader)


def _print() -> None:
    rank = f", rank {rank}" if (rank := os.environ.get("RANK") or os.environ.get("LOCAL_RANK")) else ""
    lines = []
    for (name, length, place, _), entry in _entries.items():
        lines.append(f"shmstage{rank}: the loader of {name}{f' ({length} samples)' * bool(length)} at {place}")
        lines += [f"  {line}" for line in entry.lines()]
    sys.stderr.write("".join(f"{printable(line)}\n" for line in lines))  # at once, so that ranks' lines do not mix
