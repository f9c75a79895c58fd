"""A number for a dataset as it is now, which differs whenever the samples that a cache would keep do."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from shmstage._base import generators
from shmstage._base.generators import Generators
from shmstage._datasets import checks
from shmstage._datasets.digest import Digester
from shmstage._datasets.files import ListedFiles
from shmstage._datasets.fingerprint import FILES, GLOBALS, EpochWatch, Fingerprint, Glance
from shmstage._datasets.pipeline import Path
from shmstage._datasets.split import Split, sample_of

MOST_GLANCED = 400  # attributes, for each read
WATCHED_LOADS = 2  # a process's first loads, which show the attributes that loading itself changes


class Identity:
    """Says which dataset this is, by a digest of its fingerprint and of what is kept of sample 0, which each process
    loads.

    Attributes:
        number: Valid once `look` has been called.
        settings: The same without the files and the sample. A dataset keeps it when only its data is replaced.
        has_changed: The dataset is not as it was when it was wrapped.
        touched: The parts that a load has been seen to change, such as a file that is opened late.
    """

    def __init__(self, dataset: Any, *, freeze: bool, is_shared: bool) -> None:
        self.dataset, self._freeze, self._files = dataset, freeze, ListedFiles(is_shared=is_shared)
        self.fingerprint = self._basis = self._take_fingerprint()  # the latest, and the one that the number is of
        self.number = self.settings = 0
        self.has_changed, self.watch = False, EpochWatch()
        self.touched: set[Path] = set()
        self._volatile: set[Path] = set()  # those that loads go on changing, so that no change to them counts
        self._left_out: set[Path] = set()  # of the basis
        self._sample_0: bytes | None = None
        self._starts: dict[Path, int] = {}  # of each transform, the first step that draws for sample 0
        self._seen_to_draw: dict[Path, int] = {}  # the same for any sample
        self._generators: list[Any] | None = None if freeze else generators.of_this_process()
        self._glance: Glance | None = None
        self._length = self._unglanced = 0
        self._watched_loads = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_generators": None, "_glance": None, "watch": EpochWatch()}

    def _take_fingerprint(self, *, brief: bool = False) -> Fingerprint:
        return Fingerprint(self.dataset, self._files, self._freeze, brief=self.fingerprint if brief else None)

    def forget_files(self) -> None:
        """Has the next look go to all of the files and to sample 0 again."""
        self._files.forget()
        self._sample_0 = None

    def should_look(self, reads: int) -> bool:
        """Whether to take the fingerprint again before so many reads.

        A dataset of very many parts is glanced at only now and then.
        """
        self._unglanced += reads
        if self._glance and self._unglanced * MOST_GLANCED >= len(self._glance):
            self._unglanced = 0
            if self._glance.sees_change() or len(self.dataset) != self._length:
                return True
        return self.watch.is_suspected and self.watch.has_time()

    def still_holds(self) -> bool:
        """Whether the identity holds after a load.

        What was assigned meanwhile is that load's doing, and shared memory another process's.
        """
        if not self._glance or len(self._glance) > MOST_GLANCED:
            return True
        if self._glance.sees_shared_change():
            return False
        if self._glance.sees_change():
            after = self._take_fingerprint(brief=True)
            self._note_load(after, after.differences(self.fingerprint) & after.parts.keys())
        return True

    def look(self) -> Split:
        """Takes the dataset's fingerprint as it is now, and returns its split."""
        began, now = time.monotonic(), self._take_fingerprint()
        if self._generators is None:
            self._generators = [] if self._freeze else generators.of_this_process()
        watched = Generators([*self._generators, *now.generators])
        changes = now.differences(self.fingerprint) - self._volatile
        self.fingerprint = now
        if changes or self._sample_0 is None:
            untouched = changes - self.touched
            self._load_sample_0(watched)
            self._volatile |= untouched & self.touched  # other processes' loads did that, as to a shared counter
            if not all(map(self._may_change, changes)):
                self._basis, self._left_out, self._seen_to_draw = now, set(self._volatile), {}
                self.has_changed = True
            self.number = self._basis.number(self._counts, self._sample_0)
            self.settings = self._basis.number(lambda path: self._counts(path) and FILES not in path)
        lowest = {path: min(start, self._seen_to_draw.get(path, start)) for path, start in self._starts.items()}
        split = Split(self.dataset, watched, self._seen_to_draw | lowest)
        self._seen_to_draw = split.starts
        self._glance, self._length = Glance(self.dataset, self._may_change), len(self.dataset)
        self.watch.has_looked(began)
        return split

    def _load_sample_0(self, watched: Generators) -> None:
        split, self._sample_0 = Split(self.dataset, watched, {}), b""
        if checks.COMPARED and len(self.dataset):
            trial = checks.Trial(split)
            with self.noting_changes_by_loading(counts=False):
                with contextlib.suppress(Exception):  # whoever reads that sample gets the error
                    loaded = sample_of(self.dataset, 0) if self._freeze else split.load(0)
                    self._sample_0 = b"" if self._freeze else Digester()(checks.as_if_kept(loaded))
                trial.undo()
        self._starts = split.starts

    def _is_run_anew(self, path: Path) -> bool:
        path = path[: path.index(GLOBALS)] if GLOBALS in path else path
        return bool(path) and isinstance(step := path[-1], int) and step >= self._starts.get(path[:-1], step + 1)

    def _counts(self, path: Path) -> bool:
        outlives_jobs = FILES in path or GLOBALS in path  # such as a log or a counter of loads
        is_a_log = outlives_jobs and path in self.touched and not self.has_changed
        return not (self._is_run_anew(path) or is_a_log or path in self._left_out)

    def _may_change(self, path: Path) -> bool:
        """Whether what is kept outlasts a change here. A step that draws may note what it did, as MONAI's do."""
        draws = bool(path) and self._seen_to_draw.get(path[:-1]) == path[-1] and path[:-1] not in self._starts
        return draws or self._is_run_anew(path) or path in self._volatile

    @contextlib.contextmanager
    def noting_changes_by_loading(self, *, counts: bool = True) -> Iterator[None]:
        """Notes the attributes that the block changes, so that a change to them does not empty the cache."""
        before = self._take_fingerprint(brief=True) if self._watched_loads < WATCHED_LOADS else None
        yield
        if before:
            after = self._take_fingerprint(brief=True)
            changes = after.differences(before)
            self._watched_loads += counts and changes <= self.touched  # one more shows whether it goes on
            self._note_load(after, changes)

    def _note_load(self, after: Fingerprint, changes: set[Path]) -> None:
        self._volatile |= changes & self.touched
        self.touched |= changes
        self.fingerprint = self.fingerprint.updated(after, changes)
        if self._glance and (changes & self._volatile or not self._glance.sees_shared_change()):
            self._glance = Glance(self.dataset, self._may_change)
