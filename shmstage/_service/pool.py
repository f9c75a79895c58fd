"""An executor's workers and tasks. It is apart from the executor, so that dropping that one ends the workers."""

import collections
import logging
import multiprocessing.connection
import operator
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from typing import Any, NamedTuple

from shmstage._base.errors import PeerLostError
from shmstage._broker import files
from shmstage._broker.info import Snapshot
from shmstage._containers.internals import Internals
from shmstage._service import wire
from shmstage._service.client import FutureClient
from shmstage._service.future import Reply
from shmstage._service.server import Server
from shmstage._service.service import Service
from shmstage._workers import activity, inside
from shmstage._workers.status import Status
from shmstage._workers.supervisor import CHECK_SECONDS, Death, Supervisor

AHEAD_BYTES = 16 << 20  # of tasks in shared memory, beyond two for each worker. Later ones wait unpickled.
TASK_BYTES = 1024  # that any task counts for
MOST_FAILED_STARTS = 5  # in a row, for each worker
_NBYTES = operator.attrgetter("nbytes")
STARTING, READY, INITIALIZER_RAISED = range(3)  # a worker's step


class WorkerDied(PeerLostError, BrokenProcessPool):
    """A task's worker has died. It is a BrokenProcessPool, as in `concurrent.futures`, but this pool goes on."""


class Job(NamedTuple):
    initializer: Callable[..., object] | None
    initargs: tuple[Any, ...]
    max_tasks: int | None


class _Runner:
    """Runs tasks in a worker.

    As in the standard class, Ctrl-C fails the running task, and does nothing between tasks.
    """

    def __init__(self) -> None:
        self._is_in_task = False
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._interrupt)

    def _interrupt(self, number: int, frame: object) -> None:
        if self._is_in_task:
            self._is_in_task = False
            raise KeyboardInterrupt

    def __call__(self, task: Any) -> Any:
        function, arguments, keywords = task
        self._is_in_task = True
        try:
            return function(*arguments, **keywords)
        finally:
            self._is_in_task = False


def _work(
    number: int, status: Status, open_job: Callable[[], Job], service: Service, replies: wire.ReplyQueue, address: bytes
) -> None:
    owner, run = Internals(replies), _Runner()
    inside.end_with_owner(lambda: not owner.is_role_taken())
    try:
        job = open_job()
        if job.initializer:
            run((job.initializer, job.initargs, {}))
    except BaseException:
        logging.getLogger("concurrent.futures").critical("Exception in initializer:", exc_info=True)
        status.steps[number] = INITIALIZER_RAISED
        return
    status.steps[number] = READY
    server = Server(service._handle, run, BaseException, lambda key: status.tasks.__setitem__(number, key))
    server.add_client(address, replies)
    server.run(server.serve_one, job.max_tasks or float("inf"))


class Pool(FutureClient):
    """The one client of a private Service, whose servers it starts and replaces.

    Attributes:
        is_closing: It takes no more tasks, and ends once it has done those that it has.
        broken: Why it has ended early, or None.
    """

    def __init__(self, context: Any, count: int, job: Job, max_attempts: int) -> None:
        self._service = Service(max_attempts=max_attempts)
        super().__init__(self._service._handle)
        self.supervisor = Supervisor(context, count, helpers=False)
        self._count, self._job, self._is_forked = count, job, context.get_start_method() == "fork"
        self._backlog: collections.OrderedDict[Reply, Any] = collections.OrderedDict()
        self._sent_bytes, self._freed = 0, collections.deque[int]()  # the sizes of tasks that have ended since
        self._deaths: collections.OrderedDict[int, Death] = collections.OrderedDict()  # by the key of their task
        self._failed_starts = 0
        self.is_closing = False
        self.broken: str | None = None
        self._manager: threading.Thread | None = None

    def submit(self, task: Any) -> Reply:
        future = Reply(self)
        with self.lock:
            if self.broken:
                raise BrokenProcessPool(self.broken)
            if self.is_closing:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if len(self.supervisor.children) < self._count:
                self._add_workers()
            if self._backlog or not self._has_room():
                self._backlog[future] = task
            elif error := self._send(future, task):
                future.settle(None, error)
        if self._backlog:
            self._feed()
        return future

    def _add_workers(self) -> None:
        """Starts workers.

        Forks come at once, before this pool has threads. Other workers are slow to start, so they come on demand.
        """
        children = self.supervisor.children
        try:
            while len(children) < self._count and (self._is_forked or len(children) <= len(self.pending)):
                self._start(len(children))
                if not self._is_forked:
                    break
        finally:
            if children and not self._manager:
                self._manager = threading.Thread(target=self._manage, name="shmstage-executor", daemon=True)
                self._manager.start()

    def _start(self, number: int) -> None:
        self.supervisor.status.steps[number] = STARTING
        self.supervisor.start(number, _work, self._job, self._service, self.replies, self.replies.address.tobytes())

    def _has_room(self) -> bool:
        while self._freed:
            self._sent_bytes -= self._freed.popleft()
        return self._sent_bytes < AHEAD_BYTES or len(self.pending) < 2 * self._count

    def _send(self, future: Reply, task: Any) -> Exception | None:
        """Sends a task, or returns the error that its future is to fail with."""
        try:
            arrays = wire.pack(task, self.replies.address)
            future.nbytes = TASK_BYTES + sum(map(_NBYTES, arrays))
            self._sent_bytes += future.nbytes
            self.send(future, arrays)
        except Exception as error:
            self._take(future.key)
            return error
        except BaseException:
            self.give_up(future)
            raise
        return None

    def _feed(self) -> None:
        """Sends from the backlog as far as there is room."""
        failed = []
        with self.lock:
            while self._backlog and self._has_room():
                future, task = self._backlog.popitem(last=False)
                if error := self._send(future, task):
                    failed.append((future, error))
            if self.is_closing and not self._backlog and self.supervisor.children:
                self._service.close()
        for future, error in failed:
            future.settle(None, error)

    def _take(self, key: int) -> Reply | None:
        if future := self.pending.pop(key, None):
            self._freed.append(future.nbytes)
        return future

    def _deliver(self, reply: Any) -> None:
        super()._deliver(reply)
        if self._backlog and (len(self.pending) < 2 * self._count or not self.replies.size()):
            self._feed()

    def _is_needed(self) -> bool:
        return True  # until its queue is unlinked

    def _watch_for_servers(self) -> None:
        """Does nothing, as the manager thread watches the workers."""

    def _check(self) -> None:
        super()._check()
        if self._backlog:
            self._feed()

    def withdraw(self, future: Reply) -> bool:
        with self.lock:
            if self._backlog.pop(future, None):
                if self.is_closing and not self._backlog:
                    self._feed()
                return True
            return super().withdraw(future)

    def _lost(self, key: int, attempts: int) -> BaseException:
        for _ in files.pauses(2 * CHECK_SECONDS):  # in which the manager notices
            if death := self._deaths.pop(key, None):
                break
        outcome = f"(pid {death.pid}) {death.cause}" if death else "died"
        again = f", as had {attempts - 1} before it" * (attempts > 1)
        return WorkerDied(
            f"this task's worker {outcome}{again}. It has been replaced, and other tasks go on. To run such a task "
            "again, raise the executor's max_attempts.",
            death.pid if death else None,
        )

    def _manage(self) -> None:
        shown = activity.Activity("executor", self._count)
        try:
            while not self.broken and self._replace_the_dead():
                seen = Snapshot.of(self._service._core)
                shown.numbers[activity.DONE] = seen.total_out - seen.leased
                shown.numbers[activity.WAITED] = seen.consumer_blocked_seconds() / self._count
                alive = [child.process.sentinel for child in self.supervisor.children if child.is_alive()]
                if len(alive) == len(self.supervisor.children) or self.is_closing:
                    multiprocessing.connection.wait(alive, CHECK_SECONDS)
            while self.pending and self.collector and not self.broken:  # whose replies are on their way
                time.sleep(0.0005)
        except BaseException as error:
            self.abort(f"a worker could not be replaced ({error!r})")
        shown.close()
        self._end()

    def _replace_the_dead(self) -> bool:
        """Replaces dead workers. It returns False once all have ended, and no task is left for another."""
        supervisor, steps = self.supervisor, self.supervisor.status.steps
        if not (dead := supervisor.dead()):
            return True
        for death in map(supervisor.death_of, dead):
            self._deaths[supervisor.status.tasks[death.number]] = death
            if len(self._deaths) > 4 * self._count:
                self._deaths.popitem(last=False)
        info = self._service.stats()  # which takes back their tasks
        if info.closed and not info.size:
            if len(dead) == len(supervisor.children):
                return False
            if not info.leased:
                return True
        for death in map(supervisor.death_of, dead):
            self._failed_starts = 0 if steps[death.number] == READY else self._failed_starts + 1
            if steps[death.number] == INITIALIZER_RAISED:
                self.abort("a worker's initializer has raised, and the worker has printed that")
            elif death.failed_to_start:
                self.abort(
                    "a worker failed as it started, and has printed why. Under spawn and forkserver it imports the "
                    'main module, whose work must stand under `if __name__ == "__main__":`'
                )
            elif self._failed_starts >= MOST_FAILED_STARTS * self._count:
                self.abort(f"workers keep dying as they start. The last one {death.cause}")
            with self.lock:
                if not self.broken:
                    self._start(death.number)
        return True

    def abort(self, cause: str, signal_number: int = signal.SIGKILL) -> None:
        """Ends the workers, and fails every task."""
        if not self.supervisor.is_ours():
            return
        with self.lock:
            self.broken = self.broken or f"The process pool is not usable anymore: {cause}."
            waiting, self._backlog = self._backlog, collections.OrderedDict()
            for child in self.supervisor.children:
                child.kill(signal_number)
        self.fail_all(BrokenProcessPool(self.broken))
        for future in waiting:
            future.settle(None, BrokenProcessPool(self.broken))

    def _end(self) -> None:
        collector = self.collector
        self.supervisor.join()
        with self.lock:
            self.supervisor.children.clear()
            self.replies.unlink()
            self._service.unlink()
        if collector:
            collector.join()

    def cancel_all(self) -> None:
        if not self.supervisor.is_ours():
            return
        with self.lock:
            futures = [*self.pending.copy().values(), *self._backlog]
        for future in reversed(futures):
            future.cancel()

    def close(self) -> None:
        """Has the pool take no more tasks. It never waits, and does nothing in a forked child."""
        if self.supervisor.is_ours():
            with self.lock:
                was_open, self.is_closing = not self.is_closing, True
                if was_open and not self._manager:
                    self._end()
            if was_open and self._manager:
                self._feed()

    def join(self) -> None:
        """Waits until every task is done and every worker has ended. A future's callback cannot wait for that."""
        is_inside = threading.current_thread() in (self._manager, self.collector)
        if self._manager and self.supervisor.is_ours() and not is_inside:
            self._manager.join()
