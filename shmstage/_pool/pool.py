"""The pool's state and its thread. It is apart from the classes that users hold, so that dropping one ends it."""

from __future__ import annotations

import collections
import contextlib
import enum
import itertools
import logging
import multiprocessing.util
import operator
import os
import signal
import socket
import threading
import time
import weakref
from concurrent.futures.process import BrokenProcessPool
from typing import Any, Protocol

import numpy as np

from shmstage._base.arguments import MEMORY_BYTES
from shmstage._base.errors import DeadlineExceededError, Error, PeerLostError
from shmstage._broker.info import Snapshot
from shmstage._containers import codec
from shmstage._containers.array_map import ArrayMap
from shmstage._pool import messages, worker
from shmstage._service.wire import ReplyQueue
from shmstage._workers import activity, lifeline
from shmstage._workers.supervisor import CHECK_SECONDS, Death, Supervisor

MOST_WORKERS = 2000  # each takes one of a container's 2,048 slots
MOST_FAILED_STARTS = 5  # in a row, for each worker
MOST_STAGED_BYTES = min(1 << 30, MEMORY_BYTES // 16)  # of unfinished tasks, above which `submit` waits
PATIENCE = 10.0  # seconds that it waits with no task ending, since the tasks may be waiting for it
BUSY_SECONDS, SOON_SECONDS = CHECK_SECONDS / 2, 0.001  # between looks at the workers: usually, and if one is to end
LOCK_PATIENCE = 1.0  # for a future's methods, which must not hang behind a stopped process
_NBYTES = operator.attrgetter("nbytes")
_LOOK = [np.empty(0, np.uint8), np.array([0, messages.LOOK])]


class State(enum.Enum):
    NEW = enum.auto()  # it has no workers yet
    RUNNING = enum.auto()
    DRAINING = enum.auto()  # it takes no more tasks
    BROKEN = enum.auto()  # it has failed its tasks, and is ending its workers
    ENDED = enum.auto()


class WorkerDied(PeerLostError, BrokenProcessPool):
    """A task's worker has died. It is a BrokenProcessPool, as in `concurrent.futures`, but this pool goes on."""


class Task(Protocol):
    """Whatever waits for one call. The pool's thread calls `settle` or `settle_as_cancelled`, once."""

    key: int
    nbytes: int
    kept: Any  # the call and its arguments, which may hold the only handle of something

    def settle(self, result: Any, error: BaseException | None, is_unsent: bool = False) -> None: ...
    def settle_as_cancelled(self) -> None: ...


class Pool:
    """Workers and their tasks.

    Attributes:
        is_closing: It has been asked to take no more tasks, and to end once it has done those that it has.
        broken: Why it is to end early, or None.
        is_terminated: The program has ended it, and wants no more callbacks.
    """

    def __init__(
        self,
        context: Any,
        count: int,
        job: worker.Job,
        timeout: float | None,
        *,
        daemon: bool = False,
        pickler: type[codec.Pickler] = messages.TaskPickler,
    ) -> None:
        self.count, self._context, self._job, self._timeout, self._daemon = count, context, job, timeout, daemon
        self._pickler = pickler
        self.owner, self.state = os.getpid(), State.NEW
        self.supervisor: Supervisor | None = None
        self.shared: messages.SharedArguments | None = None
        self.pending: dict[int, Task] = {}  # by key. Only the thread takes out one whose `submit` has returned.
        self._keys, self._sent_bytes, self._freed_bytes = itertools.count(1), 0, 0
        self._being_sent: set[int] = set()  # keys that are in `pending`, and perhaps not yet in the map
        self._stalled_at = -1  # the freed bytes when `submit` last ran out of patience
        # Requests to the thread.
        self.is_closing = self.is_terminated = self._is_idle = False
        self.broken: str | None = None
        self._signal = signal.SIGKILL
        self._withdrawn: collections.deque[Task] = collections.deque()  # or about to be
        self._to_kill: dict[Task, BaseException] = {}
        self._waiting_for_room: collections.deque[tuple[int, int, threading.Event]] = collections.deque()
        # The start and the end.
        self._starting, self._is_started = threading.RLock(), False
        self.thread: threading.Thread | None = None
        self._thread_runs, self._ended = threading.Lock(), threading.Event()
        # The thread's own.
        self._deaths: collections.OrderedDict[int, Death] = collections.OrderedDict()  # by the key of their last task
        self._in_doubt: list[Task] = []  # unfinished tasks that someone has tried to withdraw
        self._failed_starts, self._look_until = 0, 0.0

    # What any thread may call.

    def start(self, *, all_workers: bool = False) -> None:
        """Starts workers. Forks come at once, before the thread. Others are slow to start, so they come on demand."""
        with self._starting:
            if self.is_closing or self.broken:
                return
            try:
                supervisor = self.supervisor or self._open()
                wanted = self.count if supervisor.is_forking or all_workers else min(len(self.pending) or 1, self.count)
                while (number := len(supervisor.children)) < wanted:
                    supervisor.start(number)
                supervisor.prepare_replacements()
                self._is_started = wanted == self.count
            finally:
                self._start_thread()

    def _open(self) -> Supervisor:
        self._tasks, self._replies = ArrayMap(None), ReplyQueue.private()
        self._tasks._core.is_patient = self._replies._core.is_patient = True
        self.shared = messages.SharedArguments() if self._job.by_value else None
        (self._bell, self._ear), (self._busy, busy) = lifeline.private_pair(), socket.socketpair()
        self._channels = channels = worker.Channels(
            self._tasks, self._replies, self.shared.arrays if self.shared else None, busy
        )
        self._busy.send(b"!")
        _finish_at_exit(self)
        self.supervisor = Supervisor(
            self._context, self.count, worker.main, self._job, lambda _: (channels,), daemon=self._daemon
        )
        return self.supervisor

    def _start_thread(self) -> None:
        if self.supervisor and not self.thread:
            threading.Thread(target=self._run, args=(self.supervisor,), name="shmstage-pool", daemon=True).start()

    def _wake(self) -> None:
        with contextlib.suppress(OSError, Error):  # it has been rung, or has ended
            if self._is_idle:
                self._bell.send(b"!", socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
            else:
                self._replies._core.put(_LOOK, 0.0)

    def _require_open(self) -> None:
        if self.broken:
            raise BrokenProcessPool(self.broken)
        if self.is_closing:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def submit(self, task: Task, call: tuple[Any, Any, Any], hashed: messages.Hashed | None = None) -> None:
        """Pickles a call and sends it. If it cannot be sent, that is the task's error."""
        if not self._is_started:
            self.start()
        self._require_open()
        if self._sent_bytes - self._freed_bytes > MOST_STAGED_BYTES and threading.current_thread() is not self.thread:
            self._wait_for_bytes()
        try:
            arrays = codec.pack(call, self._pickler)
            places, stored = messages.NOTHING, None
            if self.shared:
                places, stored = self.shared.set_apart(arrays, {} if hashed is None else hashed)
        except Exception as error:
            return task.settle(None, error)
        task.key, task.kept, task.nbytes = next(self._keys), (call, stored), sum(map(_NBYTES, arrays))
        arrays.append(places)
        try:
            self._sent_bytes += task.nbytes
            self._being_sent.add(task.key)
            self.pending[task.key] = task
            self._require_open()  # again, as the thread first reads the requests and then `pending`
            self._tasks._core.put_key(task.key, arrays, None, None)
            if self._is_idle:
                self._wake()
        except BaseException as error:
            is_ours = self._take(task.key)
            self._wake()
            if not isinstance(error, Error):
                raise
            if is_ours:
                self._require_open()
                task.settle(None, error)
        finally:
            self._being_sent.discard(task.key)
        if not self._is_started:
            self.start()

    def _wait_for_bytes(self) -> None:
        if self._stalled_at != self._freed_bytes:
            self.wait_for_room(1 << 62, MOST_STAGED_BYTES, PATIENCE)
            if not self._has_room(1 << 62, MOST_STAGED_BYTES):
                self._stalled_at = self._freed_bytes

    def _take(self, key: int) -> Task | None:
        if task := self.pending.pop(key, None):
            self._freed_bytes += task.nbytes
            task.kept = None
        return task

    def _has_room(self, tasks: int, nbytes: int) -> bool:
        count, staged = len(self.pending), self._sent_bytes - self._freed_bytes
        return count < 2 * self.count or (count < tasks and staged < nbytes) or bool(self.broken)

    def wait_for_room(self, tasks: int, nbytes: int, patience: float | None = None) -> None:
        """If so many tasks or bytes are unfinished, waits until half are, or until none has ended for `patience`."""
        if not self._has_room(tasks, nbytes):
            self._waiting_for_room.append((tasks // 2, nbytes // 2, room := threading.Event()))
            seen = None
            while not self._has_room(tasks // 2, nbytes // 2) and (patience is None or seen != self._freed_bytes):
                seen = self._freed_bytes
                if room.wait(patience or PATIENCE):
                    break

    def withdraw(self, task: Task) -> bool:
        """Takes a task back unless a worker has begun it, and returns whether it has. The thread then ends it."""
        if self.owner != os.getpid() or self.pending.get(task.key) is not task:
            return False
        self._withdrawn.append(task)
        with contextlib.suppress(Error):
            return self._tasks._core.withdraw(task.key, LOCK_PATIENCE)
        return False

    def has_begun(self, task: Task) -> bool:
        with contextlib.suppress(Error):
            is_pending = self.pending.get(task.key) is task
            return is_pending and ((state := self._tasks._core.key_state(task.key, LOCK_PATIENCE)) is None or state[0])
        return False

    def kill(self, task: Task, error: BaseException) -> None:
        """Has a task fail with this error, and its worker replaced, unless its result comes first."""
        self._to_kill.setdefault(task, error)
        if threading.current_thread() is not self.thread:
            return self._wake()
        while self.supervisor and task.key in self.pending and not self.broken:  # in a callback
            self._look(self.supervisor)
            self._deliver_for(SOON_SECONDS)

    def close(self) -> None:
        """Has the pool take no more tasks. It does nothing in a forked child."""
        if self.owner == os.getpid():
            self.is_closing = True
            self._rouse()

    def abort(self, cause: str, signal_number: signal.Signals = signal.SIGKILL) -> None:
        """Ends the workers, and fails every task."""
        if self.owner == os.getpid():
            self._signal = signal_number
            self.broken = self.broken or f"The process pool is not usable anymore: {cause}."
            if self.supervisor and self.state is not State.ENDED:
                self.supervisor.kill(signal_number)
            self._rouse()

    def _rouse(self) -> None:
        if self.supervisor:
            self._start_thread()  # in case Ctrl-C came before that
            self._wake()

    def join(self) -> None:
        """Waits until every task is done and every worker has ended. A callback cannot wait for that."""
        if self.owner == os.getpid() and threading.current_thread() is not self.thread:
            with self._starting:
                self._rouse()
            if self.supervisor or self.thread:
                self._ended.wait()
            if self.thread:
                self.thread.join()

    # The thread.

    def _run(self, supervisor: Supervisor) -> None:
        if not self._thread_runs.acquire(False):
            return
        self.thread, self.state = threading.current_thread(), State.RUNNING
        self._shown = activity.Activity("executor", self.count)
        try:
            self._serve(supervisor)
        except BaseException as error:
            self.abort(str(error).rstrip(".") if isinstance(error, Error) else f"its thread has failed ({error!r})")
        try:
            self._end(supervisor)
        finally:
            self.state = State.ENDED
            self._shown.close()
            self._ended.set()

    def _serve(self, supervisor: Supervisor) -> None:
        active_at = time.monotonic()
        while not self.broken:
            if self.is_closing:
                self.state = State.DRAINING
                if not self.pending:
                    return
            now = time.monotonic()
            if (
                self._deliver_for(SOON_SECONDS if self._to_kill or now < self._look_until else BUSY_SECONDS)
                or self.pending
            ):
                active_at = now
            elif now - active_at > worker.IDLE_SECONDS:
                self._sleep(supervisor)
                active_at = time.monotonic()
            with contextlib.suppress(DeadlineExceededError):  # a stopped process has the lock
                self._look(supervisor)

    def _sleep(self, supervisor: Supervisor) -> None:
        """Lets the workers sleep too, until there is a task, a request or a death."""
        self._is_idle = True  # a submitter first adds to `pending` and then reads this, so one sees the other
        if not (self.pending or self.is_closing or self.broken):
            self._shown.numbers[activity.WAITING_SINCE] = time.monotonic()
            self._channels.busy.recv(1)
            supervisor.dead(None, self._ear.fileno())
            self._busy.send(b"!")
            self._shown.numbers[activity.WAITING_SINCE] = 0
        self._is_idle = False
        while lifeline.ready([self._ear.fileno()], 0):
            self._ear.recv(1)

    def _deliver_for(self, seconds: float) -> bool:
        """Settles tasks as their replies come, and returns whether any has."""
        get, end, has_come = self._replies._core.get, time.monotonic() + seconds, False
        with contextlib.suppress(DeadlineExceededError):
            while (left := end - time.monotonic()) > 0 and (self.pending or not self.is_closing) and not self.broken:
                if not self._deliver(get(True, left)):
                    break
                has_come = True
                if self._waiting_for_room:
                    self._offer_room()
        return has_come

    def _deliver(self, reply: Any) -> bool:
        """Settles the task of a reply. It returns False if the thread is to look around instead."""
        key, outcome = reply[-1].tolist()
        if outcome == messages.LOOK:
            if len(reply[0]):  # from a worker that has done its last task
                self._look_until = time.monotonic() + 1
            return False
        if (task := self.pending.get(key)) is None:
            return True
        result = error = None
        try:
            value = codec.unpack(reply[:-1])
            if outcome == messages.RETURNED:
                result = value
            else:
                error = self._lost(key, value) if outcome == messages.LOST else value.as_raised()
        except BaseException as raised:
            error = raised
        self._settle(task, result, error, outcome == messages.UNSENT)
        return True

    def _settle(self, task: Task, *outcome: Any) -> None:
        if self._take(task.key):
            try:
                task.settle(*outcome) if outcome else task.settle_as_cancelled()
            except BaseException:
                logging.getLogger("concurrent.futures").exception("exception calling callback for %r", task)

    def _offer_room(self) -> None:
        while self._waiting_for_room and self._has_room(*self._waiting_for_room[0][:2]):
            self._waiting_for_room.popleft()[2].set()

    def _lost(self, key: int, attempts: int) -> BaseException:
        end = time.monotonic() + CHECK_SECONDS
        while self.supervisor and key not in self._deaths and time.monotonic() < end:
            self._replace_the_dead(self.supervisor, SOON_SECONDS)
        # A worker that died before it could name its task is the latest.
        death = self._deaths.get(key) or next(reversed(self._deaths.values()), None)
        outcome = f"(pid {death.pid}) {death.cause}" if death else "died"
        again = f", as had {attempts - 1} before it" * (attempts > 1)
        return WorkerDied(
            f"this task's worker {outcome}{again}. It has been replaced, and other tasks go on. To run such a task "
            "again, raise max_attempts.",
            death.pid if death else None,
        )

    def _look(self, supervisor: Supervisor) -> None:
        """Sees to the requests, the time limit and the workers."""
        for _, key in supervisor.overdue(time.monotonic(), self._timeout):
            if task := self.pending.get(key):
                text = f"this task took longer than task_timeout={self._timeout:g} s. Its worker has been replaced."
                self._end_task(supervisor, task, DeadlineExceededError(text))
        for task, error in self._to_kill.copy().items():
            if self._end_task(supervisor, task, error):
                self._to_kill.pop(task, None)
        while self._withdrawn:
            self._in_doubt.append(self._withdrawn.popleft())
        for doubted in self._in_doubt.copy():
            self._end_if_withdrawn(doubted)
        self._in_doubt = [doubted for doubted in self._in_doubt if doubted.key in self.pending]
        self._replace_the_dead(supervisor, 0)
        self._offer_room()
        if not self.pending:
            self._freed_bytes = self._sent_bytes  # in case Ctrl-C came between the two
        seen = Snapshot.of(self._tasks._core)
        self._shown.numbers[activity.DONE] = seen.total_out - seen.leased
        self._shown.numbers[activity.WAITED] = seen.consumer_blocked_seconds() / self.count

    def _end_if_withdrawn(self, task: Task) -> None:
        """Ends a task as cancelled if it has left the map with no reply. A reply is put before its task goes."""
        is_sent = task.key in self.pending and task.key not in self._being_sent
        if is_sent and self._tasks._core.key_state(task.key, CHECK_SECONDS) is None and not self._has_reply(task):
            self._settle(task)

    def _has_reply(self, task: Task) -> bool:
        """Delivers the replies that have come, and returns whether this task's was among them."""
        for _ in range(self._replies.size()):
            if self._replies.size():  # a callback may have taken the rest
                self._deliver(self._replies._core.get(True, CHECK_SECONDS))
        return task.key not in self.pending

    def _end_task(self, supervisor: Supervisor, task: Task, error: BaseException) -> bool:
        """Kills a task's worker. It returns False if no worker is running that task just now."""
        status = supervisor.status
        for number, child in enumerate(supervisor.children if task.key in self.pending else ()):
            if status.timed[number] == task.key:
                # A worker first clears `timed` and then reads `doomed`, so it does not go on to another task.
                status.doomed[number] = task.key
                self._tasks._core.add_to_counter(0, 0)  # a memory barrier
                if status.timed[number] == task.key:
                    self._tasks._core.discard(task.key, None, False)
                    child.kill()
                    self._look_until = time.monotonic() + 1
                    self._settle(task, None, error)
        if task.key in self.pending and self._tasks._core.withdraw(task.key, CHECK_SECONDS):  # its worker had died
            self._settle(task, None, error)
        return task.key not in self.pending

    def _replace_the_dead(self, supervisor: Supervisor, timeout: float) -> None:
        steps = supervisor.status.steps
        for number in supervisor.dead(timeout):
            if self.broken or (self.is_closing and not self.pending):
                return
            death, self._look_until = supervisor.death_of(number), 0.0
            self._deaths.pop(supervisor.status.tasks[number], None)
            self._deaths[supervisor.status.tasks[number]] = death
            if len(self._deaths) > 4 * self.count:
                self._deaths.popitem(last=False)
            self._tasks._core.shown(True)  # which takes back its task
            self._failed_starts = 0 if steps[number] == worker.READY else self._failed_starts + 1
            if steps[number] == worker.INITIALIZER_RAISED:
                self.abort("a worker's initializer has raised, and the worker has printed that")
            elif death.failed_to_start:
                self.abort(
                    "a worker failed as it started, and has printed why. Under spawn and forkserver it imports the "
                    'main module, whose work must stand under `if __name__ == "__main__":`'
                )
            elif self._failed_starts >= MOST_FAILED_STARTS * self.count:
                self.abort(f"workers keep dying as they start. The last one {death.cause}")
            else:
                steps[number] = worker.STARTING
                with self._starting:
                    supervisor.start(number)

    def _end(self, supervisor: Supervisor) -> None:
        """Ends the workers. After a close they may take as long as they like, as for a thread that a task has left."""
        with self._starting, contextlib.suppress(Error):
            self._tasks.clear(timeout=LOCK_PATIENCE)  # tasks that were answered by a worker that then died
            self._tasks.close(timeout=LOCK_PATIENCE)
        for child in supervisor.children:
            while not self.broken and not child.has_ended(CHECK_SECONDS):
                pass
        if self.broken:
            self.state = State.BROKEN
            supervisor.kill(self._signal)
            withdrawn = {task.key for task in (*self._withdrawn.copy(), *self._in_doubt)} - set(supervisor.status.tasks)
            for task in list(self.pending.values()):
                self._settle(task, *(() if task.key in withdrawn else (None, BrokenProcessPool(self.broken))))
        self._offer_room()
        supervisor.join()
        for container in filter(None, (self._tasks, self._replies, self._channels.shared)):
            container.unlink()
        for end in (self._bell, self._ear, self._busy, self._channels.busy):
            end.close()
        self._withdrawn.clear()
        self._in_doubt.clear()
        self._to_kill.clear()
        self.supervisor = None


_pools: weakref.WeakSet[Pool] = weakref.WeakSet()
is_exiting, _hooked_in = False, 0


def _finish_all() -> None:
    global is_exiting
    is_exiting, pools = True, [pool for pool in _pools if not pool._daemon]
    for pool in pools:
        pool.close()
    for pool in pools:
        pool.join()


def _finish_at_exit(pool: Pool) -> None:
    """Has a pool finish its tasks at exit, before atexit handlers run and multiprocessing joins its children."""
    global _hooked_in
    _pools.add(pool)
    if _hooked_in != os.getpid():
        _hooked_in = os.getpid()
        multiprocessing.util.Finalize(None, _finish_all, exitpriority=100)


threading._register_atexit(_finish_all)  # type: ignore[attr-defined]
