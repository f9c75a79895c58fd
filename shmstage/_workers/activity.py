"""The running loaders and executors of a process, as `shmstage top` sees them.

A process has one table, in a file without a name, so nothing is left when it is killed. `top` finds it in /proc.
"""

import contextlib
import glob
import mmap
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from shmstage._base.memory_file import create_memory_file

LABEL = "shmstage-activity"
ROWS, ROW_BYTES = 256, 128
# The numbers that begin a row. BEGAN is 0 in a free row, and WAITING_SINCE is 0 between waits.
BEGAN, PID, WORKERS, DONE, WAITED, WAITING_SINCE = range(6)
TITLE = slice(48, ROW_BYTES)

_free_rows: dict[int, list[memoryview]] = {}  # by pid, since a forked child needs a table of its own


def _new_table() -> list[memoryview]:
    try:
        with open(create_memory_file(LABEL), "r+b") as file:
            file.truncate(ROWS * ROW_BYTES)
            table = memoryview(mmap.mmap(file.fileno(), 0))
    except OSError:  # the job matters more than its display
        return []
    return [table[start : start + ROW_BYTES] for start in range(0, len(table), ROW_BYTES)]


class Activity:
    """One row of the table, whose owner updates `numbers`.

    If the table is full, the row is kept where nobody sees it.
    """

    def __init__(self, title: str, workers: int) -> None:
        self._pid = os.getpid()
        if self._pid not in _free_rows:
            _free_rows.clear()
            _free_rows.setdefault(self._pid, _new_table())
        self._free: list[memoryview] | None = _free_rows[self._pid]
        try:
            self._row = self._free.pop()
        except IndexError:
            self._row, self._free = memoryview(bytearray(ROW_BYTES)), None
        self._row[:] = (bytes(TITLE.start) + title.encode(errors="replace")).ljust(ROW_BYTES, b"\0")[:ROW_BYTES]
        self.numbers = numbers = self._row.cast("d")
        numbers[PID], numbers[WORKERS], numbers[BEGAN] = self._pid, workers, time.monotonic()

    def close(self) -> None:
        """Frees the row. Later updates go nowhere."""
        free, self._free = self._free, None
        if free is not None and self._pid == os.getpid():
            self.numbers = memoryview(bytearray(ROW_BYTES)).cast("d")
            self._row[:8] = bytes(8)
            free.append(self._row)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # by then modules may be gone
            self.close()


class Job(NamedTuple):
    """A loader's epoch, or an executor."""

    pid: int
    began: float  # by the monotonic clock
    title: str
    workers: int
    done: int  # batches or tasks
    waited: float  # seconds


def _jobs_in(descriptor: Path) -> Iterator[Job]:
    if os.readlink(descriptor) != f"/memfd:{LABEL} (deleted)" or descriptor.stat().st_uid != os.geteuid():
        return
    process, table, now = descriptor.parents[1], descriptor.read_bytes()[: ROWS * ROW_BYTES], time.monotonic()
    # In another PID namespace, the pid that a process knows as its own differs from the one that we see.
    own_pid = (process / "status").read_bytes().partition(b"\nNSpid:")[2].partition(b"\n")[0].split()[-1:]
    for start in range(0, len(table) - ROW_BYTES + 1, ROW_BYTES):
        row = table[start : start + ROW_BYTES]
        began, pid, workers, done, waited, since = memoryview(row)[: TITLE.start].cast("d")
        if began and pid == int(own_pid[0] if own_pid else process.name):  # or else it has only inherited the table
            title, waiting = row[TITLE].rstrip(b"\0").decode(errors="replace"), max(now - since, 0) if since else 0
            yield Job(int(process.name), began, title, int(workers), int(done), waited + waiting)


def running_jobs() -> list[Job]:
    """The loaders and executors in all of this user's processes."""
    found: list[Job] = []
    for descriptor in glob.iglob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):  # it has ended, or is another user's
            found += _jobs_in(Path(descriptor))
    return sorted(found)
