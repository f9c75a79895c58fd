"""A worker process: it takes tasks, and collates each batch straight into the map of results."""

import contextlib
import dataclasses
import functools
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from shmstage._containers.map import MapStagingArea
from shmstage._containers.objects import Queue
from shmstage._containers.reservation import Reservation
from shmstage._errors import DeadlineExceededError, Error, InvalidArgumentError, NotFoundError
from shmstage._loader import randomness, records
from shmstage._loader.failures import Failure
from shmstage._loader.fetch import Exhausted, Fetcher
from shmstage._loader.records import Outcome
from shmstage._process import die_with

PARENT_CHECK_SECONDS = 0.3
TIME_TO_EXIT = 5.0  # to finish the batch in hand, as in torch
NO_TASK = -1


@dataclasses.dataclass(frozen=True)
class WorkerInfo:
    id: int
    num_workers: int
    seed: int
    dataset: Any


_info: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """In a loader's worker: its id, the number of workers, its seed and its dataset. Elsewhere None."""
    return _info


@dataclasses.dataclass(frozen=True)
class Job:
    """What every worker is given."""

    fetcher: Fetcher
    num_workers: int
    base_seed: int
    worker_init_fn: Callable[[int], object] | None
    with_torch: bool


@dataclasses.dataclass(frozen=True)
class Channels:
    """They unpickle as None in a worker that is spawned too late to find them."""

    tasks: Queue
    results: MapStagingArea

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_channels, (pickle.dumps((self.tasks, self.results)),)


def _load_channels(pickled: bytes) -> Channels | None:
    try:
        return Channels(*pickle.loads(pickled))
    except NotFoundError:
        return None


def _end_with_parent(tasks: Queue) -> None:
    """The parent is the producer of tasks. A worker that is stuck in its dataset must notice its death too."""
    try:
        while not tasks.stats().producers_lost:
            time.sleep(PARENT_CHECK_SECONDS)
    except Error:  # the loader is stopping
        time.sleep(TIME_TO_EXIT)
    os._exit(1)


def _introduce_to_torch(info: WorkerInfo) -> None:
    import torch
    from torch.utils.data._utils import collate, worker

    torch.set_num_threads(1)
    worker._worker_info = worker.WorkerInfo(**vars(info))
    # In a worker, torch's own stacks into /dev/shm, which a user's collate_fn would then need.
    if collate.default_collate_fn_map[torch.Tensor] is collate.collate_tensor_fn:
        collate.default_collate_fn_map[torch.Tensor] = lambda batch, collate_fn_map: torch.stack(batch)


class _Worker:
    def __init__(self, job: Job, number: int, results: MapStagingArea, board: Any) -> None:
        global _info
        self._fetcher, self._number, self._results, self._board = job.fetcher, number, results, board
        self._epoch = -1
        self._failed_start: Failure | None = None
        _info = WorkerInfo(number, job.num_workers, job.base_seed + number, job.fetcher.dataset)
        if job.with_torch or "torch" in sys.modules:
            _introduce_to_torch(_info)
        randomness.seed_globals(_info.seed)
        try:
            if job.worker_init_fn:
                job.worker_init_fn(number)
        except Exception as error:
            self._failed_start = self._failure(error)

    def _failure(self, error: Exception) -> Failure:
        return Failure.of(error, f"loader worker process {self._number} (pid {os.getpid()})")

    def _reserve(self, key: int, shape: tuple[int]) -> Reservation:
        """After a death two workers may have one task. The second stands by, in case the first dies too."""
        while True:
            with contextlib.suppress(InvalidArgumentError):
                return self._results.reserve(key, shape)
            time.sleep(0.01)

    def serve(self, key: int, epoch: int, indices: Any, seed: int | None) -> None:
        self._board[1 + self._number] = key
        if epoch != self._epoch:
            self._epoch = epoch
            self._fetcher.restart()
        if seed is not None:
            randomness.seed_globals(seed)
        reserve = functools.partial(self._reserve, key)
        outcome, value = Outcome.FAILURE, self._failed_start
        try:
            if not value:
                records.write(reserve, Outcome.BATCH, self._fetcher.fetch(indices))
        except Exhausted:
            outcome, value = Outcome.EXHAUSTED, None
        except Exception as error:
            value = self._failure(error)
        if value or outcome is Outcome.EXHAUSTED:
            records.write(reserve, outcome, value)
        if key < self._board[0]:  # nobody will come for it
            with contextlib.suppress(DeadlineExceededError):
                self._results.get(key, timeout=0)


def run(job: Job, number: int, channels: Channels | None, board: Any, parent: int | None) -> None:
    """`board` holds the least key that is still wanted, and then the key of each worker's latest task."""
    if channels is None:
        return
    if parent:
        die_with(parent)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, args=(channels.tasks,), daemon=True).start()
    worker = _Worker(job, number, channels.results, board)
    with contextlib.suppress(Error):  # the loader is stopping, or has died
        while True:
            worker.serve(*channels.tasks.get())
