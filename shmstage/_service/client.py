"""A client's side: sending requests, and waiting for replies in the caller's thread or in one that settles futures."""

import collections
import contextlib
import logging
import resource
import threading
import time
from concurrent import futures
from typing import Any

import numpy as np

from shmstage import _core
from shmstage._base.arguments import Deadline
from shmstage._base.errors import CancelledError, DeadlineExceededError, Error, ResourceExhaustedError, warn_caller
from shmstage._broker import files
from shmstage._broker.handle import Handle
from shmstage._broker.info import Snapshot
from shmstage._containers import codec
from shmstage._containers.internals import Arrays, Internals
from shmstage._service import wire
from shmstage._service.future import Reply

CHECK_SECONDS = 0.2  # how often a client that waits looks at what has become of its requests
NO_SERVER_SECONDS = 10.0
LOCK_PATIENCE = 1.0  # for a future's methods, which must not hang behind a stopped process


def timed_out(requests: Handle) -> DeadlineExceededError:
    servers = len((seen := Snapshot.of(requests.core)).of_kind(_core.TICKET_CONSUMER))
    return DeadlineExceededError(
        f"{requests.description.label}: timed out waiting for a reply. It has {servers} servers, "
        f"with {seen.leased} requests in hand and {seen.size} waiting."
    )


class _Client:
    """One sender of requests. It has a queue of replies, which one thread at a time reads."""

    def __init__(self, requests: Handle, *, is_direct: bool = True) -> None:
        self._requests, self._core = requests, requests.core
        is_limited = resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
        self.queues = [wire.ReplyQueue(requests, size) for size in [wire.SMALL_RANGE] * is_limited + [0]]
        self.replies, self._second = self.queues[0], self.queues[1] if is_limited else None
        self.address = np.frombuffer(
            b"".join([*(queue.address for queue in self.queues), bytes([is_direct])]), np.uint8
        )
        self._inbox = self.replies._core
        Internals(self.replies).take_role()
        self._served_at, self._has_warned = time.monotonic(), False
        self._given_up, self._discarding = collections.deque[int](), threading.Lock()

    def _has_replies(self) -> bool:
        return any(queue.size() for queue in self.queues)

    def has_room(self, arrays: list[Any]) -> bool:
        """Whether a request is within the limits that were set after the service's creation, and not in the engine."""
        count = self._core.add_to_counter
        capacity, most = count(wire.LATE_CAPACITY, 0), count(wire.LATE_MEMORY_LIMIT, 0)
        if not capacity and not most:
            return True
        seen, nbytes = Snapshot.of(self._core), sum(array.nbytes for array in arrays)
        if 0 < most < nbytes:
            raise ResourceExhaustedError(
                f"{self._requests.description.label}: a request of {nbytes} bytes can never fit its memory_limit."
            )
        return not 0 < capacity <= seen.size and not 0 < most < seen.nbytes + nbytes

    def wait_for_room(self, arrays: list[Any], timeout: float | None) -> None:
        if not self.has_room(arrays) and not any(self.has_room(arrays) for _ in files.pauses(timeout)):
            raise timed_out(self._requests)

    def _result(self, key: int, reply: Arrays, outcome: int) -> tuple[Any, BaseException | None]:
        """What the function has returned, or what the call is to raise."""
        try:
            value = codec.unpack(reply[:-1])
        except (Exception, SystemExit) as error:
            return None, error
        if outcome == wire.RETURNED:
            return value, None
        return None, value.as_raised() if outcome == wire.RAISED else self._lost(key, value)

    def _lost(self, key: int, attempts: int) -> BaseException:
        return wire.lost(self._requests, attempts)

    def _failure(self, key: int, state: tuple[bool, int] | None) -> BaseException | None:
        """Why a request that has been sent will never be answered, if that is so. `state` is its key's."""
        if state is None and not self._has_replies():  # a reply is put before its request goes
            return CancelledError(
                f"{self._requests.description.label}: this request has been dropped, by clear() or by a server that "
                "had no access to its client or no memory for a reply."
            )
        is_spent = state and not state[0] and state[1] >= wire.max_attempts(self._requests)
        if state and is_spent and not self._has_replies() and self._core.withdraw(key, None):
            return self._lost(key, state[1])
        return None

    def _watch_for_servers(self) -> None:
        """Warns if there is no server. It is called now and then while requests are waiting."""
        if self._has_warned or (now := time.monotonic()) < self._served_at + NO_SERVER_SECONDS:
            return
        self._served_at = now
        if not Snapshot.of(self._core).of_kind(_core.TICKET_CONSUMER):
            self._has_warned = True
            warn_caller(
                f"{self._requests.description.label}: a call has waited {NO_SERVER_SECONDS:g} s, and there is no "
                "server. Call serve() on a Service with the same shared_name. The call goes on waiting."
            )

    def _give_up(self, key: int) -> None:
        """Withdraws a request, or has its reply dropped if a server has begun it.

        Behind a stopped process, a thread sees to that.
        """
        if not self._given_up:
            try:
                self._core.discard(key, 0.0, False)
                return
            except CancelledError:
                return
            except DeadlineExceededError:
                pass
        self._given_up.append(key)
        if self._discarding.acquire(False):
            threading.Thread(target=self._discard_later, name="shmstage-cancel", daemon=True).start()

    def _discard_later(self) -> None:
        while True:
            while self._given_up:
                with contextlib.suppress(CancelledError):
                    self._core.discard(self._given_up[0], None, False)
                self._given_up.popleft()
            self._discarding.release()
            if not self._given_up or not self._discarding.acquire(False):
                return

    def _next_reply(self, timeout: float) -> Arrays:
        try:
            queue = self._second._core if self._second and self._second.size() else self._inbox
            reply: Arrays = queue.get(True, timeout)
        except CancelledError:
            self._core.shown(False)  # whose error names the service
            raise
        return reply


class DirectClient(_Client):
    """Makes one call at a time, and waits for its reply in the caller's thread."""

    def call(self, request: Any, timeout: float | None) -> Any:
        deadline, core = Deadline(timeout), self._core
        arrays, key = wire.pack(request, self.address), core.add_to_counter(wire.KEY_COUNTER, 1)
        self._served_at = time.monotonic()
        try:
            self._send(key, arrays, deadline)
            result, error = self._await(key, deadline)
        except BaseException:
            self._inbox.role_word = key  # which servers see at once, whoever has the lock
            self._give_up(key)
            with contextlib.suppress(Error):
                for queue in self.queues:
                    queue.clear(timeout=0.0)
            raise
        try:
            if error is not None:
                raise error
            return result
        finally:
            error = None  # or its traceback would keep this frame, and the frame the error

    def _send(self, key: int, arrays: list[Any], deadline: Deadline) -> None:
        self.wait_for_room(arrays, deadline.left())
        while True:
            left = deadline.left()
            try:
                return self._core.put_key(key, arrays, None, NO_SERVER_SECONDS if left is None else left)
            except DeadlineExceededError:
                if left is not None:
                    raise
                self._watch_for_servers()

    def _await(self, key: int, deadline: Deadline) -> tuple[Any, BaseException | None]:
        while True:
            left = deadline.left()
            try:
                reply = self._next_reply(CHECK_SECONDS if left is None else min(left, CHECK_SECONDS))
            except DeadlineExceededError:
                if deadline.left() == 0:
                    raise timed_out(self._requests) from None
            else:
                answered, outcome = reply[-1].tolist()
                if answered == key:
                    return self._result(key, reply, outcome)
                continue
            with contextlib.suppress(DeadlineExceededError):  # a stopped process has the lock
                if error := self._failure(key, self._core.key_state(key, CHECK_SECONDS)):
                    return None, error
            self._watch_for_servers()


class FutureClient(_Client):
    """A client with any number of requests under way. Whoever takes a future out of `pending` settles it."""

    def __init__(self, requests: Handle) -> None:
        super().__init__(requests, is_direct=False)
        self.pending: dict[int, Reply] = {}  # by key
        self.lock = threading.RLock()
        self.collector: threading.Thread | None = None

    def new_future(self) -> Reply:
        return Reply(self)

    def result_of(self, future: Reply, timeout: float | None) -> Any:
        """Waits for a future's result.

        Unlike the future's own method, it tells its timeout from one that the function has raised.
        """
        try:
            future.exception(timeout)
        except futures.TimeoutError:
            raise timed_out(self._requests) from None
        return future.result()

    def fail(self, future: Reply, error: BaseException) -> None:
        if self.pending.pop(future.key, None):
            self._give_up(future.key)
            future.settle(None, error)

    def packed(self, future: Reply, request: Any) -> list[Any] | None:
        """The arrays of a request, or None if it cannot be pickled, and then the future has that error."""
        try:
            return wire.pack(request, self.address)
        except Exception as error:
            future.settle(None, error)
            return None

    def send(self, future: Reply, arrays: list[Any], *, timeout: Any = None) -> None:
        """Sends a request.

        An event loop calls this again until there is room. After any other error, call `give_up`.
        """
        if not future.key:
            future.key = self._core.add_to_counter(wire.KEY_COUNTER, 1)
            self.pending[future.key] = future
            if not self.collector:
                self._start_collector()
        self._core.put_key(future.key, arrays, None, timeout)
        future.is_sent = True

    def _start_collector(self) -> None:
        with self.lock:
            if not self.collector:
                self._served_at = time.monotonic()
                collector = threading.Thread(target=self._collect, name="shmstage-replies", daemon=True)
                collector.start()
                self.collector = collector

    def withdraw(self, future: Reply) -> bool:
        """Takes a request back unless a server has begun it, and returns whether it has."""
        with self.lock, contextlib.suppress(Error):
            return (
                future.is_sent
                and self._core.withdraw(future.key, LOCK_PATIENCE)
                and self.pending.pop(future.key, None) is future
            )
        return False

    def give_up(self, future: Reply) -> None:
        """Cancels a request, even if a server has begun it."""
        if self.pending.pop(future.key, None):
            self._give_up(future.key)
            future.settle_as_cancelled()

    def has_begun(self, future: Reply) -> bool:
        with contextlib.suppress(Error):
            return future.is_sent and ((state := self._core.key_state(future.key, LOCK_PATIENCE)) is None or state[0])
        return False

    def _collect(self) -> None:
        try:
            while self._is_needed():
                self._served_at = self._served_at if self.pending else time.monotonic()
                check_at = time.monotonic() + CHECK_SECONDS
                with contextlib.suppress(DeadlineExceededError):
                    while (left := check_at - time.monotonic()) > 0:
                        self._deliver(self._next_reply(left))
                with contextlib.suppress(DeadlineExceededError):  # a stopped process has the lock
                    self._check()
        except BaseException as error:  # mostly because the service has been unlinked or detached
            with self.lock:
                self.collector = None
            self.fail_all(error)

    def _is_needed(self) -> bool:
        """Whether the collecting thread must go on.

        A sender first adds to `pending` and then looks at `collector`, so one sees the other.
        """
        if self.pending:
            return True
        with self.lock:
            collector, self.collector = self.collector, None
            self.collector = collector if self.pending else None
            return self.collector is not None

    def _deliver(self, reply: Arrays) -> None:
        key, outcome = reply[-1].tolist()
        if future := self.pending.pop(key, None):
            result, error = self._result(key, reply, outcome)
            try:
                future.settle(result, error)
            except BaseException:  # the future has logged any other
                logging.getLogger("concurrent.futures").exception("exception calling callback for %r", future)

    def _check(self) -> None:
        """Fails the requests that will never be answered.

        Servers take the oldest first, so it stops at one that none has had yet.
        """
        self._core.shown(False)  # which takes back the leases of the dead
        for future in () if self._has_replies() else self.pending.copy().values():  # replies come first
            with self.lock:
                if not future.is_sent or future.key not in self.pending:
                    continue
                state = self._core.key_state(future.key, CHECK_SECONDS)
                is_failed = (error := self._failure(future.key, state)) and self.pending.pop(future.key, None)
            if is_failed:
                future.settle(None, error)
            if state == (False, 0):
                break
        if self.pending:
            self._watch_for_servers()

    def fail_all(self, error: BaseException) -> None:
        for future in self.pending.copy().values():
            self.fail(future, error)
