"""A pool's worker: it leases a task, runs it, puts the reply, and only then acknowledges the lease."""

import contextlib
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from shmstage._base.errors import CancelledError, DeadlineExceededError, OutOfRangeError
from shmstage._broker import runs
from shmstage._containers import array_memory, codec
from shmstage._containers.array_map import ArrayMap
from shmstage._containers.lease import Lease
from shmstage._pool import messages
from shmstage._service.wire import ReplyQueue
from shmstage._workers import lifeline
from shmstage._workers.failures import Failure
from shmstage._workers.status import Status

IDLE_SECONDS = 0.3  # with no task, after which a worker sleeps until the pool is busy again
LARGE_BYTES, BACKLOG_BYTES = 64 << 10, 8 << 20  # of a reply, and of such replies that the pool has yet to read
PAUSES, PAUSE_SECONDS = 100, 0.0002
STARTING, READY, INITIALIZER_RAISED = range(3)  # a worker's step


class Job(NamedTuple):
    initializer: Callable[..., object] | None = None
    initargs: tuple[Any, ...] = ()
    max_tasks: int | None = None
    max_attempts: int = 1
    caught: type[BaseException] = BaseException  # what a task may raise as its result. Anything else ends its worker.
    by_value: bool = False  # functions and classes are pickled as cloudpickle does


class Channels(NamedTuple):
    tasks: ArrayMap
    replies: ReplyQueue
    shared: ArrayMap | None  # the large arguments
    busy: socket.socket  # can be read while the pool has tasks, or is ending


class _Interruptible:
    """Calls functions. As in the standard executor, Ctrl-C fails the running one, and does nothing between them."""

    def __init__(self) -> None:
        self._is_in_task = False
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._interrupt)

    def _interrupt(self, number: int, frame: object) -> None:
        if self._is_in_task:
            self._is_in_task = False
            raise KeyboardInterrupt

    def __call__(self, function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        self._is_in_task = True
        try:
            return function(*arguments, **keywords)
        finally:
            self._is_in_task = False


class _Worker:
    def __init__(self, number: int, status: Status, job: Job, channels: Channels, call: _Interruptible) -> None:
        self._number, self._status, self._job, self._channels, self._call = number, status, job, channels, call
        self._pickler = messages.by_value(messages.ReplyPickler) if job.by_value else messages.ReplyPickler
        self._dumps, self._trailer = messages.dumps_with(self._pickler), np.empty(2, np.int64)

    def run(self) -> None:
        tasks, left, pid = self._channels.tasks, self._job.max_tasks or float("inf"), os.getpid()
        while left > 0:
            try:
                lease = tasks._core.lease_key(None, None, IDLE_SECONDS, Lease, tasks._handle)
            except DeadlineExceededError:
                lifeline.ready([self._channels.busy.fileno()], None)
                continue
            key, arrays = lease.element
            if lease.attempt > self._job.max_attempts:
                self.reply(key, messages.LOST, lease.attempt - 1)
            else:
                try:
                    self._serve(key, arrays, pid)
                except BaseException:  # which ends this worker, or a child that the task has forked
                    if os.getpid() == pid:
                        lease.abort()
                    raise
                left -= 1
            lease.ack()
            del lease, arrays
            if self._status.doomed[self._number] == key:  # so that the kill cannot hit the next task
                os._exit(1)
        array_memory.wait_for_receivers()
        self.reply(0, messages.LOOK, None)

    def _serve(self, key: int, arrays: Any, pid: int) -> None:
        status, number = self._status, self._number
        status.tasks[number] = status.timed[number] = key
        try:
            result = self._call(*self._unpacked(arrays))
        except self._job.caught as error:
            if os.getpid() != pid:  # the task has forked, and this is its child
                raise
            return self._fail(key, messages.RAISED, error)
        if os.getpid() != pid:
            sys.exit()
        if runs.writers:  # a task that returns has ended well, whatever becomes of this worker
            runs.end_all()
        try:
            self.reply(key, messages.RETURNED, result)
        except self._job.caught as error:
            self._fail(key, messages.UNSENT, error)

    def _unpacked(self, arrays: Any) -> Any:
        *arrays, places = arrays
        if shared := self._channels.shared if len(places) else None:
            for place, key in places.tolist():
                (arrays[place],) = shared._core.peek_key(key, None, False, 0.0)
        return codec.unpack(arrays)

    def _fail(self, key: int, outcome: int, error: BaseException) -> None:
        self.reply(key, outcome, Failure.of(error, f"process {os.getpid()}", self._dumps))

    def reply(self, key: int, outcome: int, value: Any) -> None:
        arrays = codec.pack(value, self._pickler)
        self._trailer[0], self._trailer[1] = key, outcome
        arrays.append(self._trailer)
        self._status.timed[self._number] = 0  # only now, since pickling runs the user's code too
        if len(arrays) > 2 or arrays[0].nbytes > LARGE_BYTES:
            self._let_the_pool_catch_up(sum(array.nbytes for array in arrays))
        self._channels.replies._core.put(arrays, None)

    def _let_the_pool_catch_up(self, nbytes: int) -> None:
        """Waits briefly while large replies are unread, since more would take fresh pages, which are slow."""
        if nbytes <= LARGE_BYTES:
            return
        for _ in range(PAUSES):
            if (self._channels.replies._core.shown(False)[0] - 1) * nbytes < BACKLOG_BYTES:
                return
            time.sleep(PAUSE_SECONDS)


def main(number: int, status: Status, open_job: Callable[[], Job], change: None, channels: Channels) -> None:
    call = _Interruptible()
    try:
        job = open_job()
        if job.initializer:
            call(job.initializer, job.initargs, {})
    except BaseException:
        logging.getLogger("concurrent.futures").critical("Exception in initializer:", exc_info=True)
        status.steps[number] = INITIALIZER_RAISED
        return
    status.steps[number] = READY
    with contextlib.suppress(OutOfRangeError, CancelledError):  # the pool has ended
        _Worker(number, status, job, channels, call).run()
