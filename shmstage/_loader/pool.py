"""The workers as the caller's process sees them: handing out tasks, and replacing the dead."""

import contextlib
import dataclasses
import os
import threading
import time
from typing import Any, NamedTuple

from shmstage._containers import codec
from shmstage._containers.array_map import ArrayMap
from shmstage._containers.map import MapStagingArea
from shmstage._containers.objects import Queue
from shmstage._loader import randomness, records, worker
from shmstage._loader.board import NOT_STARTED, Board
from shmstage._loader.child import Child
from shmstage._loader.fetch import Task
from shmstage._loader.receiver import PinningReceiver, Receiver, Result
from shmstage._loader.settings import Settings
from shmstage._memory_file import create_memory_file


class Assignment(NamedTuple):
    task: Task
    inbox: int  # the queue that it was sent to: its worker's, or 0 where all share one


def _with_own_indices(task: Task) -> Task:
    """A sampler may change what it has yielded, and a task may have to be sent again."""
    if task.checksum is None or task.indices is None or type(task.indices) is int:
        return task
    return task._replace(indices=codec.unpack([array.copy() for array in codec.pack(task.indices)]))


def _stop(children: list[Child], cleanup: contextlib.ExitStack, results: ArrayMap) -> None:
    cleanup.close()
    deadline = time.monotonic() + worker.TIME_TO_EXIT
    for child in children:
        child.end(deadline)
    results.detach()  # again, or a batch that is kept would keep those that the workers were writing


class Pool:
    """Tasks and results are keyed by a number that only grows, so none is taken for a later epoch's."""

    def __init__(self, job: worker.Job, settings: Settings) -> None:
        import multiprocessing.util

        self.job, self._context = job, settings.multiprocessing_context or multiprocessing
        self._owner, self._takes_turns = os.getpid(), settings.workers_take_turns
        self._next_key = self._replaced = 0
        self._round: worker.Round = (0, job.dataset_epoch, None)
        self._tensor_file: Any = None
        self.pending: dict[int, Assignment] = {}  # by key, in order
        self.children: list[Child] = []

        limit = settings.options.memory_limit
        self._results = ArrayMap(memory_limit=limit and max(limit, records.NOTE_KEY_BYTES) + records.TIMES_BYTES)
        self._notes = MapStagingArea("uint8", (-1,))
        self._tasks = [Queue() for _ in range(job.num_workers if self._takes_turns else 1)]
        self._board = Board.create(job.num_workers)
        self._receiver = Receiver(self._results, self._notes, self._board)

        cleanup = contextlib.ExitStack()  # which runs from the last line below to the first
        after_unlinking = cleanup.enter_context(contextlib.ExitStack())
        for container in (*self._tasks, self._results, self._notes):
            cleanup.callback(container.unlink)
        for tasks in self._tasks:
            cleanup.enter_context(tasks.producing())
        # At exit this runs before multiprocessing sends its daemons SIGTERM, which a worker may outlast, and waits.
        self.stop = multiprocessing.util.Finalize(self, _stop, (self.children, cleanup, self._results), exitpriority=0)
        try:
            for number in range(job.num_workers):
                self.children.append(self._start(number, job))
        except BaseException:
            self.kill()
            raise
        if settings.pinning:  # after the forks, which are safer with no thread
            self._receiver = PinningReceiver(self._results, self._notes, self._board, settings.pinning, limit)
            after_unlinking.callback(self._receiver.join)

    def _start(self, number: int, job: worker.Job) -> Child:
        channels = worker.Channels(self._tasks[number % len(self._tasks)], self._results, self._notes)
        method = self._context.get_start_method()
        # The kernel can end a worker with us only if our main thread is its parent.
        is_child = threading.current_thread() is threading.main_thread() and method != "forkserver"
        arguments = number, channels, self._board, self._owner, is_child
        self._board.latest[number], self._board.loads[number] = NOT_STARTED, 0
        if method == "fork":
            return Child(self._context, worker.run, (lambda: job, *arguments))
        from shmstage._loader.parcel import Parcel, TensorFile

        if not self._tensor_file or self._tensor_file.is_outdated():
            self._tensor_file = TensorFile()
        with open(create_memory_file("shmstage-dataset"), "w+b") as file:
            return Child(self._context, worker.run, (Parcel(job, file, self._tensor_file), *arguments))

    def has_outdated_tensors(self) -> bool:
        return bool(self._tensor_file and self._tensor_file.is_outdated())

    def begin_round(self, dataset_epoch: int | None, pipe_seed: int | None) -> None:
        """For each epoch after the first."""
        self._round = self._round[0] + 1, dataset_epoch, pipe_seed

    def submit(self, task: Task, worker_number: int) -> None:
        """`worker_number` is whose turn it is, where workers take turns."""
        key, self._next_key = self._next_key, self._next_key + 1
        self.pending[key] = Assignment(_with_own_indices(task), worker_number % len(self._tasks))
        self._send(key)

    def _send(self, key: int) -> None:
        task, inbox = self.pending[key]
        self._tasks[inbox].put((key, self._round, task.indices, task.seed, task.left_out, task.one_by_one))

    def amend(self, key: int, task: Task) -> None:
        """For when it is sent again."""
        self.pending[key] = self.pending[key]._replace(task=task)

    def take(self, in_order: bool, timeout: float) -> tuple[Assignment, Result] | None:
        result = self._receiver.take(next(iter(self.pending)) if in_order else None, timeout)
        if not result or result.key not in self.pending:  # done twice, or for an earlier epoch
            return None
        assignment = self.pending.pop(result.key)
        self._board.least_wanted = next(iter(self.pending), self._next_key)
        return assignment, result

    def is_running(self) -> bool:
        """A forked child has a copy of the pool, but none of its workers."""
        return self.stop.still_active() and self._owner == os.getpid()

    def kill(self) -> None:
        if self.is_running():
            for child in self.children:
                child.kill()
        self.stop()

    def forget_epoch(self) -> None:
        if not self.is_running():
            return
        self.pending.clear()
        self._board.least_wanted = self._next_key
        if not self._takes_turns:  # otherwise they load what they were sent, as torch's do
            self._tasks[0].clear()
        self._receiver.drop_unwanted()

    def dead(self) -> list[int]:
        return [number for number, child in enumerate(self.children) if not child.is_alive()]

    def has_started(self, number: int) -> bool:
        return self._board.latest[number] != NOT_STARTED

    def task_of(self, number: int) -> Task | None:
        """What a worker had begun, and has not finished."""
        key = self._board.latest[number]
        return self.pending[key].task if key in self.pending and not self._receiver.has(key) else None

    def whereabouts(self, number: int) -> tuple[int, int]:
        """The key of a worker's latest task, and with max_errors the place in it of the sample that it is loading."""
        return self._board.latest[number], self._board.places[number]

    def load_of(self, number: int) -> int:
        """A number that tells the batch that a worker is loading from its others, or 0 if it is loading none."""
        return self._board.loads[number]

    def replace(self, number: int) -> None:
        """The dead one may have taken a task without saying so. So all of its queue that nobody has is sent anew."""
        inbox = number % len(self._tasks)
        self._board.latest[number] = NOT_STARTED
        self._tasks[inbox].clear()
        begun = set(self._board.latest)
        for key, assignment in self.pending.items():
            if assignment.inbox == inbox and key not in begun and not self._receiver.has(key):
                self._send(key)
        self._replaced += 1
        salt = None if self.job.seeded else randomness.mixed(self.job.salt or 0, self._replaced)
        # Start the replacement after requeueing. Started earlier, it could take a later task and fill the
        # memory limit while the lost batch, which the reader needs first, is still unassigned.
        replacement = self._start(number, dataclasses.replace(self.job, salt=salt, places=[]))
        dead, self.children[number] = self.children[number], replacement
        dead.end(deadline=0)
