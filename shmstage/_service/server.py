"""A server's loop: it leases requests, calls its function, and puts each reply into its client's queue."""

import contextlib
import operator
import os
import resource
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from shmstage._base.errors import (
    CancelledError,
    DeadlineExceededError,
    Error,
    InvalidArgumentError,
    OutOfRangeError,
    ResourceExhaustedError,
    warn_caller,
)
from shmstage._broker import abandoned
from shmstage._broker.handle import Handle
from shmstage._broker.info import Snapshot
from shmstage._containers import codec
from shmstage._containers.internals import Internals, RoleWord
from shmstage._containers.lease import Lease
from shmstage._service import wire
from shmstage._workers.failures import Failure

CLEANUP_SECONDS = 0.5  # how often it lets go of the queues of clients that have gone
CHECKED_CLIENTS = 200  # each time
MOST_SECOND_QUEUES = 2  # that it keeps open, as each takes much address space
WATCHED_BYTES = 64 << 10  # of a reply, from which it looks at what its client has left unread
_NBYTES = operator.attrgetter("nbytes")


class _Client(Internals):
    given_up_to = RoleWord()  # of a client that makes one call at a time: the key of the last that it has given up
    second: bytes = b""  # the address of its second queue, if it has one
    is_direct = False  # it makes one call at a time
    is_known = False  # it has been in a batch

    def crowding_bytes(self) -> int:
        """The bytes of its unread replies, if those are more than their file system has free; or else 0."""
        store, unread = os.fstatvfs(self._core.fd), Snapshot.of(self._core, brief=True).nbytes
        return unread if store.f_blocks and unread > store.f_bavail * store.f_frsize else 0


class _Job(NamedTuple):
    lease: Lease
    key: int
    client: _Client
    request: Any


class Server:
    """Leases a service's requests, calls a function on them, and sends the replies.

    An Exception of the function is a reply. Anything else ends the server, and its requests go back.
    """

    def __init__(self, requests: Handle, function: Callable[[Any], Any]) -> None:
        self._requests, self._core, self._function = requests, requests.core, function
        self._clients: dict[bytes, _Client] = {}  # by address, oldest first
        self._second_queues: dict[bytes, _Client] = {}
        self._unchecked: list[bytes] = []  # the clients that are next to be asked whether they are still there
        self._open: list[Lease] = []
        self._trailer, self._cleanup_at = np.empty(2, np.int64), 0.0

    def run(self, step: Callable[[], None]) -> None:
        """Repeats the step until the service is closed and drained."""
        try:
            while True:
                if (now := time.monotonic()) >= self._cleanup_at:
                    self._clean_up(now)
                step()
                self._open.clear()
        except OutOfRangeError:
            pass
        finally:
            for lease in self._open:
                with contextlib.suppress(Error):  # it has been settled
                    lease.abort()
            self._clients.clear()
            self._second_queues.clear()

    def serve_one(self) -> None:
        if not (job := self._next(CLEANUP_SECONDS)):
            return
        try:
            reply = self._function(job.request)
        except Exception as error:
            self._fail(job, error)
        else:
            self._answer(job, reply)

    def serve_batch(self, most: int, max_wait: float) -> None:
        """Answers one batch of requests.

        One that has come back is served alone, so that it takes no others with it a second time.
        """
        batch: list[_Job] = []
        wait, due = CLEANUP_SECONDS, None
        while len(batch) < most:
            try:
                job = self._next(wait)
            except OutOfRangeError:
                if not batch:
                    raise
                break
            if job and job.lease.attempt > 1:
                self._call_with([job])
            elif job:
                batch.append(job)
            if not batch:
                return
            due = due or time.monotonic() + max_wait
            wait = max(due - time.monotonic(), 0.0)
            size, _, is_closed = self._core.shown(False)
            if not size and (is_closed or not wait or self._has_everyone(batch)):
                break
        if max_wait:  # their clients have had time to give up
            batch = [job for job in batch if self._keep_if_wanted(job)]
        if batch:
            self._call_with(batch)

    def _has_everyone(self, batch: list[_Job]) -> bool:
        """Whether each client that this server has answered so far waits in this batch, and so will send no more."""
        return len(batch) >= len(self._clients) and all(job.client.is_direct and job.client.is_known for job in batch)

    def _keep_if_wanted(self, job: _Job) -> bool:
        if not (is_wanted := self._core.key_state(job.key, None) is not None and job.client.is_role_taken()):
            job.lease.ack()
        return is_wanted

    def _call_with(self, batch: list[_Job]) -> None:
        for job in batch:
            job.client.is_known = True
        try:
            replies = _checked(self._function([job.request for job in batch]), len(batch))
        except Exception as error:
            for job in batch:
                self._fail(job, error)
        else:
            for job, reply in zip(batch, replies, strict=True):
                self._fail(job, reply) if isinstance(reply, Exception) else self._answer(job, reply)

    def _next(self, timeout: float) -> _Job | None:
        """Leases the next request.

        It returns None if none has come in time, or if the one that came is done with already.
        """
        try:
            lease = self._core.lease_key(None, None, timeout, Lease, self._requests)
        except DeadlineExceededError:
            return None
        self._open.append(lease)
        key, arrays = lease.element
        address = arrays[-1].tobytes()
        client = self._clients.get(address) or self._connect(address)
        if not client or not client.is_role_taken() or key <= client.given_up_to:
            lease.ack()
            return None
        if (attempt := lease.attempt) > 1 and attempt > wire.max_attempts(self._requests):
            self._answer(_Job(lease, key, client, None), attempt - 1, wire.LOST)
            return None
        try:
            return _Job(lease, key, client, codec.unpack(arrays[:-1]))
        except Exception as error:
            self._fail(_Job(lease, key, client, None), error)
            return None

    def _open_queue(self, address: bytes) -> _Client | None:
        """Attaches to a queue of replies. If descriptors or address space run out, it lets go of half of the others."""
        while True:
            try:
                replies = wire.open_replies(self._requests, address)
                return _Client(replies) if replies else None
            except ResourceExhaustedError:
                if not self._clients and not self._second_queues:
                    raise  # another server may have the means
                self._second_queues.clear()
                self._clients = dict(list(self._clients.items())[len(self._clients) // 2 + 1 :])

    def _connect(self, address: bytes) -> _Client | None:
        if len(self._clients) >= _most_clients(len(self._clients) + 1):
            del self._clients[next(iter(self._clients))]
        try:
            if client := self._open_queue(address):
                client.second, client.is_direct = address[wire.ADDRESS_BYTES : -1], address[-1] == 1
                self._clients[address] = client
        except ResourceExhaustedError:
            raise
        except Error as error:
            warn_caller(f"{self._requests.description.label}: a request is dropped, as it cannot be answered: {error}")
        return self._clients.get(address)

    def _clean_up(self, now: float) -> None:
        """Lets go of clients that have gone. It asks only so many at a time, however many there are."""
        self._cleanup_at, self._unchecked = now + CLEANUP_SECONDS, self._unchecked or list(self._clients)
        for _ in range(min(len(self._unchecked), CHECKED_CLIENTS)):
            if (client := self._clients.get(address := self._unchecked.pop())) and not client.is_role_taken():
                del self._clients[address]
        self._second_queues.clear()
        if self._requests.address and not self._unchecked:  # a client may have been killed before any server knew of it
            with contextlib.suppress(Error):
                abandoned.remove_some(self._requests.address)

    def _fail(self, job: _Job, error: BaseException) -> None:
        self._answer(job, Failure.of(error, f"process {os.getpid()}"), wire.RAISED)

    def _answer(self, job: _Job, value: Any, outcome: int = wire.RETURNED, *, is_last_try: bool = False) -> None:
        problem = None
        try:
            if self._core.key_state(job.key, None):  # or else its client has given up
                self._trailer[0], self._trailer[1] = job.key, outcome
                arrays = wire.pack(value, self._trailer)
                if not is_last_try:
                    self._require_fit(job.client, sum(map(_NBYTES, arrays)) - self._trailer.nbytes, outcome)
                self._put(job.client, arrays)
        except CancelledError:  # its client has detached, unless the service itself has been unlinked
            self._core.shown(False)
        except Exception as error:
            if is_last_try and not isinstance(
                error, ResourceExhaustedError
            ):  # if it is, the client finds its request gone
                raise
            problem = None if is_last_try else error
        if problem:
            problem.__suppress_context__ = True  # which may be the error that was too large
            return self._answer(job, Failure.of(problem, f"process {os.getpid()}"), wire.RAISED, is_last_try=True)
        job.lease.ack()

    def _put(self, client: _Client, arrays: list[Any]) -> None:
        try:
            client.put(arrays, None)
        except ResourceExhaustedError:
            if not client.second:
                raise
            if second := self._second_queues.get(client.second) or self._open_queue(client.second):
                if client.second not in self._second_queues and len(self._second_queues) >= MOST_SECOND_QUEUES:
                    self._second_queues.clear()
                self._second_queues[client.second] = second
                second.put(arrays, None)
                with contextlib.suppress(ResourceExhaustedError):  # then the client has other replies to wake it
                    client.put([np.array([0, wire.IN_SECOND_QUEUE])], None)

    def _require_fit(self, client: _Client, nbytes: int, outcome: int) -> None:
        if outcome != wire.RETURNED and nbytes < WATCHED_BYTES:  # an ordinary error passes even a tiny limit
            return
        stored = self._requests.description
        if 0 < (limit := stored.memory_limit or self._core.add_to_counter(wire.LATE_MEMORY_LIMIT, 0)) < nbytes:
            raise ResourceExhaustedError(
                f"{stored.label}: a reply of {nbytes} bytes is above the memory_limit of {limit} bytes. Raise the "
                "limit, or return less."
            )
        if nbytes >= WATCHED_BYTES and not client.is_direct and (unread := client.crowding_bytes()):
            raise ResourceExhaustedError(
                f"{stored.label}: this client has left {unread} bytes of replies unread, which is more than shared "
                "memory has free for others. Keep it running, or send fewer requests at once."
            )


def _most_clients(wanted: int) -> int:
    """How many clients' queues may be open: half of the limit on descriptors, which is raised if it can be."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < 2 * wanted and soft < hard:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft := min(2 * soft, hard), hard))
    return max(soft // 2, 1)


def _checked(replies: Any, count: int) -> Sequence[Any]:
    """Checks that a batch's function gave one reply for each request. An array or a tensor stands for its rows."""
    is_ordered = isinstance(replies, list) or (hasattr(replies, "__dlpack__") and replies.ndim > 0)
    if not is_ordered or len(replies) != count:
        given = f"{len(replies)} replies" if is_ordered else f"a {type(replies).__name__}"
        raise InvalidArgumentError(
            f"the server's function returned {given} for {count} requests. With max_batch_size it takes a list, and "
            "must return a list or an array with one reply for each request. For columns, return list(zip(*columns))."
        )
    return list(replies)
