"""A server's loop: it leases requests, calls its function, and puts each reply into its client's queue."""

import contextlib
import os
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
from shmstage._containers import codec
from shmstage._containers.internals import Internals, RoleWord
from shmstage._containers.lease import Lease
from shmstage._service import wire
from shmstage._workers.failures import Failure

CLEANUP_SECONDS = 0.5  # how often it lets go of the queues of clients that have gone
MOST_CLIENTS = 64  # whose queues it keeps open, as each takes descriptors


class _Client(Internals):
    given_up_to = RoleWord()  # of a client that makes one call at a time: the key of the last that it has given up


class _Job(NamedTuple):
    lease: Lease
    key: int
    client: _Client
    request: Any


class Server:
    """Leases a service's requests, calls a function on them, and sends the replies.

    Args:
        caught: What its function may raise as a reply. Anything else ends the server, and its requests go back.
        on_lease: Is told each request's key.
    """

    def __init__(
        self,
        requests: Handle,
        function: Callable[[Any], Any],
        caught: type[BaseException] = Exception,
        on_lease: Callable[[int], None] | None = None,
    ) -> None:
        self._requests, self._core = requests, requests.core
        self._function, self._caught, self._on_lease = function, caught, on_lease
        self._memory_limit = requests.description.memory_limit
        self._clients: dict[bytes, _Client] = {}  # by address, oldest first
        self._open: list[Lease] = []
        self._trailer, self._cleanup_at = np.empty(2, np.int64), 0.0

    def add_client(self, address: bytes, replies: wire.ReplyQueue) -> None:
        self._clients[address] = _Client(replies)

    def run(self, step: Callable[[], bool], most: float = float("inf")) -> None:
        """Repeats the step until the service is closed and drained, or so many steps have called the function."""
        try:
            while most > 0:
                if (now := time.monotonic()) >= self._cleanup_at:
                    self._clean_up(now)
                most -= step()
                self._open.clear()
        except OutOfRangeError:
            pass
        finally:
            for lease in self._open:
                with contextlib.suppress(Error):  # it has been settled
                    lease.abort()
            self._clients.clear()

    def serve_one(self) -> bool:
        if not (job := self._next(CLEANUP_SECONDS)):
            return False
        try:
            reply = self._function(job.request)
        except self._caught as error:
            self._fail(job, error)
        else:
            self._answer(job, reply)
        return True

    def serve_batch(self, most: int, max_wait: float) -> bool:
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
                return False
            due = due or time.monotonic() + max_wait
            wait = max(due - time.monotonic(), 0.0)
            size, _, is_closed = self._core.shown(False)
            if not size and (is_closed or not wait):
                break
        if max_wait:  # their clients have had time to give up
            batch = [job for job in batch if self._keep_if_wanted(job)]
        if batch:
            self._call_with(batch)
        return True

    def _keep_if_wanted(self, job: _Job) -> bool:
        if not (is_wanted := self._core.key_state(job.key, None) is not None and job.client.is_role_taken()):
            job.lease.ack()
        return is_wanted

    def _call_with(self, batch: list[_Job]) -> None:
        try:
            replies = _checked(self._function([job.request for job in batch]), len(batch))
        except self._caught as error:
            for job in batch:
                self._fail(job, error)
        else:
            for job, reply in zip(batch, replies, strict=True):
                self._answer(job, reply)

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
        if self._on_lease:
            self._on_lease(key)
        try:
            return _Job(lease, key, client, codec.unpack(arrays[:-1]))
        except self._caught as error:
            self._fail(_Job(lease, key, client, None), error)
            return None

    def _connect(self, address: bytes) -> _Client | None:
        if len(self._clients) >= MOST_CLIENTS:
            del self._clients[next(iter(self._clients))]
        try:
            if replies := wire.open_replies(self._requests, address):
                self.add_client(address, replies)
        except ResourceExhaustedError:  # another server may have the means
            raise
        except Error as error:
            warn_caller(f"{self._requests.description.label}: a request is dropped, as it cannot be answered: {error}")
        return self._clients.get(address)

    def _clean_up(self, now: float) -> None:
        self._cleanup_at = now + CLEANUP_SECONDS
        self._clients = {address: client for address, client in self._clients.items() if client.is_role_taken()}
        if self._requests.address:  # a client may have been killed before any server knew of it
            with contextlib.suppress(Error):
                abandoned.remove_some(self._requests.address)

    def _fail(self, job: _Job, error: BaseException) -> None:
        self._answer(job, Failure.of(error, f"process {os.getpid()}"), wire.RAISED)

    def _answer(self, job: _Job, value: Any, outcome: int = wire.RETURNED) -> None:
        try:
            if self._core.key_state(job.key, None):  # or else its client has given up
                self._trailer[0], self._trailer[1] = job.key, outcome
                arrays = wire.pack(value, self._trailer)
                if self._memory_limit and outcome == wire.RETURNED:
                    self._require_fit(arrays)
                try:  # noqa: SIM105, as contextlib is slow for this path
                    job.client.put(arrays, None)
                except CancelledError:  # its client has detached
                    pass
        except self._caught as error:
            if outcome == wire.RETURNED:
                return self._fail(job, error)
            if not isinstance(error, ResourceExhaustedError):  # if it is, the client finds its request gone
                raise
        job.lease.ack()

    def _require_fit(self, arrays: list[Any]) -> None:
        if (nbytes := sum(array.nbytes for array in arrays[:-1])) > self._memory_limit:
            raise ResourceExhaustedError(
                f"{self._requests.description.label}: a reply of {nbytes} bytes is above the memory_limit of "
                f"{self._memory_limit} bytes. Raise the limit, or return less."
            )


def _checked(replies: Any, count: int) -> Sequence[Any]:
    """Checks that a batch's function gave one reply for each request. An array or a tensor stands for its rows."""
    is_ordered = isinstance(replies, list | tuple) or (hasattr(replies, "__dlpack__") and replies.ndim > 0)
    if not is_ordered or len(replies) != count:
        given = f"{len(replies)} replies" if is_ordered else f"a {type(replies).__name__}"
        raise InvalidArgumentError(
            f"the server's function returned {given} for {count} requests. With max_batch_size it takes a list, and "
            "must return a list with one reply for each request."
        )
    return list(replies)
