"""A worker process: it takes tasks, and collates each batch straight into the map of results."""

import contextlib
import dataclasses
import functools
import itertools
import os
import pickle
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shmstage._adapters import work
from shmstage._base import torch_internals
from shmstage._base.errors import (
    DeadlineExceededError,
    DuplicateKeyError,
    Error,
    NotFoundError,
    ResourceExhaustedError,
    add_note,
)
from shmstage._base.process import reuse_freed_memory
from shmstage._containers.array_map import ArrayMap
from shmstage._containers.map import MapStagingArea
from shmstage._containers.objects import Queue
from shmstage._containers.reservation import Reservation
from shmstage._loader.batch import records
from shmstage._loader.batch.fetch import NO_SAMPLE, EmptyBatch, Exhausted, Fetcher, Tolerance
from shmstage._loader.batch.records import NOTHING_TO_NOTE, Note
from shmstage._loader.batch.stream import Stream
from shmstage._loader.integrations import augmenters, datapipes, hugging_face
from shmstage._loader.order import randomness
from shmstage._loader.order.cursors import StreamState
from shmstage._loader.stats import Costs, Meter
from shmstage._workers.failures import Failure, summary_of
from shmstage._workers.status import Status

Round = tuple[int, int | None, int | None]
"""What all tasks of a pass share: a count of this pool's passes, the dataset's epoch, and a pipe's new seed."""


@dataclasses.dataclass(frozen=True)
class WorkerInfo:
    id: int
    num_workers: int
    seed: int
    dataset: Any


_info: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """In a loader's worker, return its id, the number of workers, its seed and its dataset. Elsewhere return None."""
    return _info


@dataclasses.dataclass(frozen=True)
class Job:
    """What every worker is given."""

    fetcher: Fetcher
    worker_init_fn: Callable[[int], object] | None
    num_workers: int
    stream: bool  # the dataset is iterable
    resumable: bool  # the loader has a state_dict
    tensors: bool
    with_torch: bool  # the parent has imported torch
    seeded: bool  # the loader has seed=
    max_errors: int
    may_be_replaced: bool
    base_seed: int
    salt: int | None  # set if workers have drawn from this base seed before, so that these must draw otherwise
    dataset_epoch: int | None  # what the dataset has been told so far
    pipe_seed: int | None
    pipe_ranks: tuple[int, int] | None
    stream_states: tuple[StreamState | None, ...]  # where each worker's stream resumes


@dataclasses.dataclass(frozen=True)
class Channels:
    """A worker's containers. They unpickle as None in a worker that is spawned too late to find them."""

    tasks: Queue
    results: ArrayMap
    notes: MapStagingArea

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_channels, (pickle.dumps((self.tasks, self.results, self.notes)),)


def _load_channels(pickled: bytes) -> Channels | None:
    try:
        return Channels(*pickle.loads(pickled))
    except NotFoundError:
        return None


class _Work:
    """The dataset's side of a worker. Making one prepares this process as torch prepares its workers."""

    def __init__(self, job: Job, number: int) -> None:
        global _info
        self.max_errors, self.collate = job.max_errors, job.fetcher.collate
        self._round, self._dataset_epoch = -1, job.dataset_epoch
        self._resumed_state = job.stream_states[number] if job.stream_states else None
        # A stream may have seeded itself from the base seed, and must resume as it was. So its salt changes only the
        # global generators.
        base_seed = job.base_seed if job.salt is None or job.stream else randomness.mixed(job.base_seed, job.salt)
        dataset = job.fetcher.dataset
        if job.with_torch or torch_internals.is_loaded():
            torch_internals.become_worker(
                number=number, num_workers=job.num_workers, seed=base_seed + number, dataset=dataset
            )
        if job.stream and not job.tensors:
            os.environ.update(WORKER=str(number), NUM_WORKERS=str(job.num_workers))  # webdataset shards by these
            dataset = hugging_face.share_of_worker(dataset, number, job.num_workers)
        _info = WorkerInfo(number, job.num_workers, base_seed + number, dataset)
        if job.seeded:
            randomness.seed_for_dataset(base_seed + number)
            randomness.seed_gpus_yet_to_start(base_seed + number)
        else:
            randomness.seed_as_torch_worker(base_seed, number)
        datapipes.apply_seed(dataset, job.pipe_seed)
        datapipes.apply_sharding(dataset, job.pipe_ranks, number, job.num_workers)
        if job.worker_init_fn:
            job.worker_init_fn(number)
        if job.salt is not None:
            randomness.branch_off(randomness.mixed(job.salt, number))
        seeders = augmenters.seeders_of(dataset) if job.seeded else ()  # only now, as worker_init_fn may set them
        self._fetcher = dataclasses.replace(job.fetcher, dataset=dataset, seeders=seeders)
        self._fetcher.reading.keep_hooks()
        work.take()  # what the parent had done
        self._stream = Stream(self._fetcher, resumable=job.resumable, in_worker=True) if job.stream else None

    def load(self, of_round: Round, indices: Any, seed: int | None, tolerance: Tolerance | None) -> Any:
        if of_round[0] != self._round:
            self._begin(of_round)
        if seed is not None:
            self._fetcher.seed(seed)
            randomness.seed_gpus_yet_to_start(seed)
        return self._stream.fetch() if self._stream else self._fetcher.fetch(indices, tolerance)

    def is_resuming(self) -> bool:
        return self._resumed_state is not None

    def _begin(self, of_round: Round) -> None:
        self._round, dataset_epoch, pipe_seed = of_round
        if dataset_epoch != self._dataset_epoch:
            self._dataset_epoch = dataset_epoch
            self._fetcher.dataset.set_epoch(dataset_epoch)
        datapipes.apply_seed(self._fetcher.dataset, pipe_seed)
        if self._stream:
            state, self._resumed_state = self._resumed_state, None
            self._stream.begin(state)

    def note(self) -> Note:
        """What the loader is to be told along with the latest batch."""
        stream, done = self._stream, work.take()
        if not stream or not (stream.has_new_state or stream.warning):
            return Note(work=done) if done else NOTHING_TO_NOTE
        warning, stream.warning = stream.warning, None
        return Note(stream_state=stream.state if stream.has_new_state else None, warning=warning, work=done)


class _Worker:
    """The loader's side of a worker: every task gets one result, whatever goes wrong."""

    def __init__(self, open_job: Callable[[], Job], number: int, channels: Channels, status: Status) -> None:
        self._number, self._channels, self._status = number, channels, status
        self._work: _Work | Failure
        self._loads = itertools.count(1)
        try:
            self._work = _Work(_opened(open_job), number)
        except Exception as error:
            self._work = self._failure(error)

    def _failure(self, error: Exception) -> Failure:
        return Failure.of(error, f"loader worker process {self._number} (pid {os.getpid()})")

    def _reserve(self, key: int, sources: Sequence[Any]) -> Reservation:
        """Reserves room for a task's result.

        After a death two workers may have one task, and the second stands by in case the first dies.
        """
        while True:
            try:
                return self._channels.results.reserve_like(key, sources)
            except DuplicateKeyError:
                time.sleep(0.01)
            except ResourceExhaustedError:
                limit = self._channels.results.stats().memory_limit
                if limit and records.nbytes(sources) > limit - records.COSTS_BYTES:
                    raise ResourceExhaustedError(
                        f"a batch of {records.nbytes(sources)} bytes can never fit the loader's memory_limit. "
                        "Raise that, or lower batch_size."
                    ) from None
                raise

    def _leave(self, note: Note) -> int:
        if note is NOTHING_TO_NOTE:
            return 0
        key = 1 + (int.from_bytes(os.urandom(8), "little") >> 12)  # not the task's, which another worker may have too
        self._channels.notes.put(key, np.frombuffer(pickle.dumps(note), np.uint8))
        return key

    def _load(
        self, work: _Work, of_round: Round, indices: Any, seed: int | None, tolerance: Tolerance | None
    ) -> tuple[Any, Note]:
        try:
            batch, note = work.load(of_round, indices, seed, tolerance), work.note()
        except Exhausted:
            batch, note = None, work.note()._replace(exhausted=True)
        except EmptyBatch:
            batch, note = None, Note(is_empty=True)
        except Exception as error:
            batch, note = None, work.note()._replace(failure=self._failure(error))
        if tolerance and tolerance.errors:
            errors = tolerance.errors
            note = note._replace(
                left_out=tuple((index, self._failure(each), summary_of(each)) for index, each in errors)
            )
        return batch, note

    def _restart_clock(self) -> None:
        self._status.timed[self._number] = next(self._loads)

    def serve(
        self, key: int, of_round: Round, indices: Any, seed: int | None, left_out: tuple[int, ...], one_by_one: bool
    ) -> None:
        status, number = self._status, self._number
        status.steps[number], status.tasks[number] = NO_SAMPLE, key
        if isinstance(work := self._work, Failure):
            batch, note, costs = None, Note(failure=work), Costs()
        else:
            announce = functools.partial(status.steps.__setitem__, number)
            limit = work.max_errors
            tolerance = Tolerance(limit, announce, left_out, one_by_one, self._restart_clock) if limit else None
            if not work.is_resuming():  # which may replay any number of batches
                self._restart_clock()
            work.collate.seconds, meter = 0.0, Meter()
            # Even if its epoch has been given up: torch's workers load these too, and later draws depend on that.
            batch, note = self._load(work, of_round, indices, seed, tolerance)
            status.steps[number], status.timed[number] = NO_SAMPLE, 0
            costs = meter.costs(work.collate.seconds)
        if key < self._status.least_wanted:
            return
        reserve = functools.partial(self._reserve, key)
        if not note.replaces_batch:
            try:
                records.write(reserve, self._leave(note), batch, costs)
            except Exception as error:
                note = note._replace(failure=self._failure(error))
        if note.replaces_batch:
            records.write_without_batch(reserve, self._leave(note), costs)
        if key < self._status.least_wanted:
            with contextlib.suppress(DeadlineExceededError):
                self._channels.results.get(key, timeout=0)


def _opened(open_job: Callable[[], Job]) -> Job:
    try:
        return open_job()
    except Exception as error:
        add_note(
            error,
            "The worker could not unpickle the dataset, collate_fn or worker_init_fn. Under spawn and forkserver they "
            'must come from a module that it can import. Move them to one, or pass multiprocessing_context="fork".',
        )
        raise


def main(number: int, status: Status, open_job: Callable[[], Job], changes: Any, channels: Channels | None) -> None:
    """`changes` has the fields of the job that differ for a replacement."""
    if channels is None:
        return
    reuse_freed_memory()
    worker = _Worker(lambda: dataclasses.replace(open_job(), **changes or {}), number, channels, status)
    with contextlib.suppress(Error):  # the loader is stopping, or has died
        while True:
            worker.serve(*channels.tasks.get())
