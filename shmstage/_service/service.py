"""Service: requests and replies between programs that start separately."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import os
import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from shmstage._base.arguments import Deadline, flag, integer, refuse, seconds
from shmstage._base.errors import InvalidArgumentError, ResourceExhaustedError
from shmstage._broker import handle, kinds
from shmstage._containers import aio
from shmstage._containers.base import Container
from shmstage._containers.internals import Internals
from shmstage._containers.options import Request
from shmstage._service import wire
from shmstage._service.server import Server

if TYPE_CHECKING:
    from concurrent.futures import Future

    from shmstage._service.client import DirectClient, FutureClient
    from shmstage._service.future import Reply

DEFAULT_BUFFERSIZE = 128


class _Default(int):
    """Tells a default from the same number when it is given."""


_UNSET = _Default(wire.DEFAULT_ATTEMPTS)


class _Clients:
    """One process's clients of a service, each made at its first use, as `concurrent.futures` is slow to import."""

    def __init__(self, requests: handle.Handle) -> None:
        self.pid, self._requests = os.getpid(), requests
        self.direct: DirectClient | None = None
        self.direct_is_free = threading.Lock()
        self.futures: FutureClient | None = None
        self._making = threading.Lock()

    def new_direct(self) -> DirectClient:
        from shmstage._service.client import DirectClient

        return DirectClient(self._requests)

    def make_futures(self) -> FutureClient:
        from shmstage._service.client import FutureClient

        with self._making:
            self.futures = self.futures or FutureClient(self._requests)
        return self.futures


class Service(Container, kind=kinds.SERVICE):
    """Requests and replies of any picklable objects, between any number of clients and servers.

    If a server dies, another gets its requests. Each is answered once, though its function may then run again. Clients
    and servers trust each other, as they unpickle.

    Args:
        shared_name: Other programs reach it by this name. It goes with the last of them.
        container: The namespace of that name.
        capacity: How many requests wait for a server before a further call blocks.
        memory_limit: The most bytes of such requests, and of one reply.
        max_attempts: A request fails with PeerLostError once it has cost so many servers. Any process may set it.
        mode: The permissions of its files.
    """

    __module__ = "shmstage"

    def __init__(
        self,
        shared_name: str = "",
        container: str = "",
        *,
        capacity: int | None = None,
        memory_limit: int | str | None = None,
        max_attempts: int = _UNSET,
        mode: int = 0o600,
    ) -> None:
        attempts = integer("max_attempts", max_attempts, least=1, most=1 << 20)
        options: dict[str, Any] = {"shared_name": shared_name, "container": container, "mode": mode}
        request = Request(kinds.SERVICE, capacity=capacity, memory_limit=memory_limit, temporary=True, **options)
        limits = request.limits()
        try:
            self._adopt(request.open())
        except InvalidArgumentError as error:
            self._adopt(dataclasses.replace(request, capacity=None, memory_limit=None).open())
            self._set_late_limits(limits["capacity"], limits["memory_limit"], error)
        if max_attempts is not _UNSET:
            self._core.role_word = attempts

    def _set_late_limits(self, capacity: int | None, memory_limit: int | None, mismatch: Exception) -> None:
        """Sets limits that the creator has left open, as a client does that starts before its server."""
        stored, count = self._handle.description, self._core.add_to_counter
        limits = (
            (wire.LATE_CAPACITY, stored.capacity, capacity),
            (wire.LATE_MEMORY_LIMIT, stored.memory_limit, memory_limit),
        )
        with Internals(self).turn(None):
            is_right = all(
                wanted is None or (has or count(which, 0) or wanted) == wanted for which, has, wanted in limits
            )
            for which, has, wanted in limits if is_right else ():
                count(which, 0 if has or not wanted else wanted - count(which, 0))
        if not is_right:
            self.detach()
            raise mismatch

    def _adopt(self, opened: handle.Handle) -> None:
        super()._adopt(opened)
        self._core.is_patient = True  # the next server may come at any time
        self._clients = _Clients(opened)

    def __getstate__(self) -> Any:
        return {name: value for name, value in vars(self).items() if name != "_clients"}

    def _own_clients(self) -> _Clients:
        if self._clients.pid != os.getpid():
            self._clients = _Clients(self._handle)
        return self._clients

    def _begin(self, request: Any) -> tuple[FutureClient, Reply, list[Any] | None]:
        clients = self._own_clients()
        client = clients.futures or clients.make_futures()
        return client, (future := client.new_future()), client.packed(future, request)

    def _submit(self, request: Any, timeout: float | None = None) -> tuple[FutureClient, Reply]:
        client, future, arrays = self._begin(request)
        try:
            if arrays:
                client.wait_for_room(arrays, timeout)
                client.send(future, arrays, timeout=timeout)
        except ResourceExhaustedError as error:
            client.fail(future, error) if future.key else future.settle(None, error)
        except BaseException:
            client.give_up(future)
            raise
        return client, future

    def call(self, request: Any, timeout: float | None = None) -> Any:
        """Send a request, and return its reply.

        If the server's function raised, raise that, with its traceback as the cause.

        Raises:
            DeadlineExceededError: No reply came in time. If no server had begun the request, none will.
            PeerLostError: The request has cost `max_attempts` servers.
            CancelledError: The service is closed.
        """
        clients = self._own_clients()
        if clients.direct_is_free.acquire(False):
            try:
                clients.direct = clients.direct or clients.new_direct()
                return clients.direct.call(request, timeout)
            finally:
                clients.direct_is_free.release()
        if clients.futures and clients.futures.collector is threading.current_thread():  # in a future's callback
            return clients.new_direct().call(request, timeout)
        deadline = Deadline(timeout)
        client, future = self._submit(request, timeout)
        try:
            return client.result_of(future, deadline.left())
        finally:
            client.give_up(future)

    def submit(self, request: Any) -> Future[Any]:
        """Send a request, waiting for room. The future can be cancelled until a server begins it."""
        return self._submit(request)[1]

    def map(
        self, requests: Iterable[Any], *, buffersize: int | None = None, ordered: bool = True
    ) -> Generator[Any, None, None]:
        """Yield the replies, in order or as they come. The first error ends it, and cancels what is under way.

        It reads `requests` only so far that `buffersize` of them, by default 128, are sent and not yet yielded.
        """
        most = DEFAULT_BUFFERSIZE if buffersize is None else integer("buffersize", buffersize, least=1)
        return self._map(iter(requests), most, flag("ordered", ordered))

    def _map(self, requests: Iterable[Any], most: int, ordered: bool) -> Generator[Any, None, None]:
        under_way: collections.OrderedDict[Reply, FutureClient] = collections.OrderedDict()
        done: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def next_reply() -> Any:
            future = next(iter(under_way)) if ordered else done.get()
            reply = future.result()
            del under_way[future]
            return reply

        def until_error() -> Iterator[Any]:
            try:
                for request in requests:  # noqa: UP028, as `yield from` would close the caller's generator
                    yield request
            except Exception as error:  # it comes after the replies to the earlier ones
                errors.append(error)

        errors: list[Exception] = []
        try:
            for request in until_error():
                client, future = self._submit(request)
                under_way[future] = client
                if not ordered:
                    future.add_done_callback(done.put)
                while len(under_way) >= most or (under_way and next(iter(under_way)).done()) or not done.empty():
                    yield next_reply()
            while under_way:
                yield next_reply()
            if errors:
                raise errors.pop()
        finally:
            for future, client in reversed(under_way.items()):
                client.give_up(future)

    def serve(self, function: Callable[[Any], Any], *, max_batch_size: int | None = None, max_wait: float = 0) -> None:
        """Answer requests in this thread, until the service is closed and all of them are answered.

        With `max_batch_size`, the function takes a list of requests and returns a list or an array of as many replies.
        An exception among them fails that call alone. A batch waits for at most `max_wait` seconds after its first
        request, and no longer once all clients that the server knows are waiting in it.
        """
        if not callable(function):
            raise refuse("function", function, "a function")
        import inspect

        if inspect.iscoroutinefunction(function):
            raise refuse("function", function, "a plain function, since nothing would await it")
        server, wait = Server(self._handle, function), seconds("max_wait", max_wait)
        if max_batch_size is None and wait:
            raise refuse("max_wait", max_wait, "0, unless there is a max_batch_size")
        most = None if max_batch_size is None else integer("max_batch_size", max_batch_size, least=1)
        with self.consuming():
            server.run(functools.partial(server.serve_batch, most, wait) if most else server.serve_one)

    def detach(self) -> None:
        """Give up this handle. Its calls raise CancelledError, and their requests are not begun."""
        super().detach()
        clients = self._own_clients()
        for client in filter(None, (clients.direct, clients.futures)):
            for replies in client.queues:
                replies.unlink()

    def unlink(self) -> None:
        """Destroy this service. Its calls and servers raise CancelledError in every process."""
        super().unlink()
        self.detach()

    @property
    def aio(self) -> AioService:
        """This object's blocking methods, as coroutines."""
        return AioService(self)


class AioService(aio.Aio):
    _container: Service

    async def call(self, request: Any, timeout: float | None = None) -> Any:
        """Send a request, and await its reply, as `Service.call` does. Cancelling it gives the request up."""
        import asyncio

        deadline, loop, is_done = Deadline(timeout), asyncio.get_running_loop(), asyncio.Event()
        client, future, arrays = self._container._begin(request)

        def wake(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has been closed
                loop.call_soon_threadsafe(is_done.set)

        try:
            if arrays:
                while not client.has_room(arrays):
                    client.wait_for_room(arrays, 0) if deadline.left() == 0 else await asyncio.sleep(0.005)
                await aio.call(self._container, client.send, future, arrays, timeout=timeout)
            future.add_done_callback(wake)
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(is_done.wait(), deadline.left())
            return client.result_of(future, 0)
        finally:
            client.give_up(future)
