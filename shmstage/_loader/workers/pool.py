"""A loader's workers as its own process sees them: sending tasks, taking results, and sending lost tasks again."""

import contextlib
from typing import Any, NamedTuple

from shmstage._containers import codec
from shmstage._containers.array_map import ArrayMap
from shmstage._containers.map import MapStagingArea
from shmstage._containers.objects import Queue
from shmstage._loader.batch import records
from shmstage._loader.order import randomness
from shmstage._loader.order.cursors import Task
from shmstage._loader.workers import worker
from shmstage._loader.workers.receiver import Pinning, PinningReceiver, Receiver, Result
from shmstage._workers.status import NO_TASK
from shmstage._workers.supervisor import Supervisor


class Assignment(NamedTuple):
    task: Task
    inbox: int  # the queue that it was sent to: its worker's, or 0 where all share one


def _with_own_indices(task: Task) -> Task:
    """The task with a copy of its indices.

    A sampler may change what it has yielded, and a task may have to be sent again.
    """
    if task.checksum is None or task.indices is None or type(task.indices) is int:
        return task
    return task._replace(indices=codec.unpack([array.copy() for array in codec.pack(task.indices)]))


def _stop(supervisor: Supervisor, cleanup: contextlib.ExitStack, results: ArrayMap) -> None:
    cleanup.close()
    supervisor.join()
    results.detach()  # again, or a batch that is kept would keep those that the workers were writing


class Pool:
    """A loader's workers. Tasks and results are keyed by a number that only grows, so none is taken for a later pass's.

    Args:
        take_turns: Each worker has a queue of its own. Otherwise any that is free takes the next task.
    """

    def __init__(
        self, job: worker.Job, context: Any, memory_limit: int | None, pinning: Pinning | None, *, take_turns: bool
    ) -> None:
        import multiprocessing.util

        self.job, self._take_turns = job, take_turns
        self._next_key = self._replaced = 0
        self._round: worker.Round = (0, job.dataset_epoch, None)
        self.pending: dict[int, Assignment] = {}  # by key, in order
        self._results = ArrayMap(memory_limit and max(memory_limit, records.NOTE_KEY_BYTES) + records.COSTS_BYTES)
        self._notes = MapStagingArea("uint8", (-1,))
        self._tasks = [Queue() for _ in range(job.num_workers if take_turns else 1)]
        channels = [worker.Channels(tasks, self._results, self._notes) for tasks in self._tasks]

        def arguments(number: int) -> tuple[worker.Channels]:
            return (channels[number % len(channels)],)

        self.supervisor = Supervisor(context, job.num_workers, worker.main, job, arguments, daemon=True, helpers=True)
        self._status = self.supervisor.status
        self._receiver = Receiver(self._results, self._notes, self._status)

        cleanup = contextlib.ExitStack()  # which runs from the last line below to the first
        after_unlinking = cleanup.enter_context(contextlib.ExitStack())
        for container in (*self._tasks, self._results, self._notes):
            cleanup.callback(container.unlink)
        for tasks in self._tasks:
            cleanup.enter_context(tasks.producing())
        # At exit this runs before multiprocessing sends its daemons SIGTERM, which a worker may outlast, and waits.
        self.stop = multiprocessing.util.Finalize(
            self, _stop, (self.supervisor, cleanup, self._results), exitpriority=0
        )
        try:
            for number in range(job.num_workers):
                self.supervisor.start(number)
            if job.may_be_replaced:
                self.supervisor.prepare_replacements()
            if pinning:  # after the forks, which are safer with no thread and no GPU in use
                self._receiver = PinningReceiver(self._results, self._notes, self._status, pinning, memory_limit)
                after_unlinking.callback(self._receiver.join)
        except BaseException:
            self.kill()
            raise

    def begin_round(self, dataset_epoch: int | None, pipe_seed: int | None) -> None:
        """Tells persistent workers that a further pass begins."""
        self._round = self._round[0] + 1, dataset_epoch, pipe_seed

    def submit(self, task: Task, worker_number: int) -> None:
        """Sends a task. `worker_number` is whose turn it is, where workers take turns."""
        key, self._next_key = self._next_key, self._next_key + 1
        self.pending[key] = Assignment(_with_own_indices(task), worker_number % len(self._tasks))
        self._send(key)

    def _send(self, key: int) -> None:
        task, inbox = self.pending[key]
        self._tasks[inbox].put((key, self._round, task.indices, task.seed, task.left_out, task.one_by_one))

    def take(self, in_order: bool, timeout: float) -> tuple[Assignment, Result] | None:
        result = self._receiver.take(next(iter(self.pending)) if in_order else None, timeout)
        if not result or result.key not in self.pending:  # done twice, or for an earlier pass
            return None
        assignment = self.pending.pop(result.key)
        self._status.least_wanted = next(iter(self.pending), self._next_key)
        return assignment, result

    def is_running(self) -> bool:
        return self.stop.still_active() and self.supervisor.is_ours()

    def kill(self) -> None:
        if self.is_running():
            self.supervisor.kill()
        self.stop()

    def forget_pass(self) -> None:
        if not self.is_running():
            return
        self.pending.clear()
        self._status.least_wanted = self._next_key
        if not self._take_turns:  # otherwise they load what they were sent, as torch's do
            self._tasks[0].clear()
        self._receiver.drop_unwanted()

    def task_of(self, number: int) -> Task | None:
        """The task that a worker has begun and not finished, or None."""
        key = self._status.tasks[number]
        return self.pending[key].task if key in self.pending and not self._receiver.has(key) else None

    def redo_one_by_one(self, key: int, left_out: tuple[int, ...]) -> None:
        """Has a task's samples loaded singly when it is sent again, except those at these positions."""
        task, inbox = self.pending[key]
        self.pending[key] = Assignment(task._replace(left_out=left_out, one_by_one=True), inbox)

    def awaited_worker(self) -> int:
        """The worker that has the oldest task, or is to take it."""
        key, tasks = next(iter(self.pending)), list(self._status.tasks)
        return tasks.index(key) if key in tasks else self.pending[key].inbox

    def replace(self, number: int) -> None:
        """Replaces a dead worker.

        It may have taken a task without saying so, so all of its queue that nobody has is sent anew.
        """
        inbox = number % len(self._tasks)
        self._status.tasks[number] = NO_TASK
        self._tasks[inbox].clear()
        begun = set(self._status.tasks)
        for key, assignment in self.pending.items():
            if assignment.inbox == inbox and key not in begun and not self._receiver.has(key):
                self._send(key)
        self._replaced += 1
        salt = None if self.job.seeded else randomness.mixed(self.job.salt or 0, self._replaced)
        # Start the replacement after requeueing. Started earlier, it could take a later task and fill the
        # memory limit while the lost batch, which the reader needs first, is still unassigned.
        self.supervisor.start(number, {"salt": salt, "stream_states": ()})
