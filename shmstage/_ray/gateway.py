"""The two actors on a container's host. In neither does a call that is blocked delay another."""

import asyncio
import collections
import contextlib
import pickle
import warnings
from typing import Any

import cloudpickle
import ray

from shmstage import _core
from shmstage._base.errors import CancelledError, Error, PeerLostError
from shmstage._containers.internals import Internals
from shmstage._containers.lease import Lease
from shmstage._ray.message import Request, unwrap

Answer = tuple[Any, Exception | None]
"""A result, or an error. Raised, an error would arrive wrapped in one of Ray's."""


class _Receipts:
    """The receipts of the reads whose callers may yet give up. A read that is withdrawn is undone."""

    def __init__(self, container: Any) -> None:
        self._fresh = Internals(container).collect_receipts()
        self._kept: dict[str, dict[int, _core.Receipt]] = {}

    def file(self, request: Request) -> None:
        """Files the latest read's receipts under its request. Call it after each read, before another can run."""
        if self._fresh:
            self._kept.setdefault(request.session, {})[request.number] = self._fresh.pop()

    def confirm(self, session: str, numbers: list[int]) -> None:
        for number in numbers:
            self._kept.get(session, {}).pop(number, None)

    def undo(self, session: str, number: int) -> bool:
        if receipt := self._kept.get(session, {}).pop(number, None):
            receipt.undo()
        return bool(receipt)

    def forget(self, session: str) -> None:
        self._kept.pop(session, None)


class _Session:
    """One remote handle's calls, leases and producing() blocks, which end with its process. Each goes by its number."""

    def __init__(self) -> None:
        self.over = asyncio.Event()
        self.calls: dict[int, asyncio.Task[Any] | None] = {}
        self.withdrawn: set[int] = set()
        self.leases: dict[int, Lease] = {}
        self.producers: dict[int, _core.Participant] = {}

    def end(self, cause: str) -> None:
        for call in filter(None, self.calls.values()):
            call.cancel()
        while self.leases:
            self.leases.popitem()[1].abort()
        while self.producers:
            self.producers.popitem()[1].finish(cause.encode())
        self.over.set()


class Express:
    """The actor for inserts and reads that need not wait.

    Ray answers a plain actor's calls in half the time of an async one's.
    """

    def attach(self, pickled: bytes) -> None:
        self._container = pickle.loads(pickled)
        self._receipts = _Receipts(self._container)

    def call(self, *message: Any) -> Answer | None:
        request = unwrap(message)
        self._receipts.confirm(request.session, request.received)
        try:
            result = getattr(self._container, request.method)(*request.args, **request.kwargs | {"timeout": 0.0})
        except (Error, TypeError) as error:
            return None, error
        self._receipts.file(request)
        return None if result is None else (result, None)  # Ray sends a bare None fastest

    def confirm(self, session: str, numbers: list[int]) -> None:
        self._receipts.confirm(session, numbers)

    def withdraw(self, session: str, number: int) -> None:
        """Undoes a read whose caller has given up.

        A plain actor takes each caller's calls in order, so that call is over.
        """
        self._receipts.undo(session, number)

    def forget(self, session: str) -> None:
        self._receipts.forget(session)


class Gateway:
    """The actor for every call that Express does not take. It runs each as a coroutine."""

    def __init__(self) -> None:
        self._sessions: dict[str, _Session] = collections.defaultdict(_Session)

    async def attach(self, pickled: bytes) -> bytes:
        """Returns a pickle that works on this host for as long as the actor lives."""
        self._container = pickle.loads(pickled)
        self._receipts = _Receipts(self._container)
        warnings.filterwarnings("ignore", ".*its own handle has leased")  # this one handle serves many readers
        return bytes(cloudpickle.dumps(self._container))

    async def lifeline(self, session: str) -> None:
        await self._sessions[session].over.wait()

    async def watch(self, session: str, lifeline: list[Any], express: Any, who: str) -> None:
        """Ends a session when its caller dies. The caller owns the lifeline's pending result, so Ray fails it then."""
        state = self._sessions[session]
        with contextlib.suppress(ray.exceptions.RayError):
            await lifeline[0]
        state.end(f"{who} was lost before it had finished.\n")
        del self._sessions[session]
        self._receipts.forget(session)
        with contextlib.suppress(ray.exceptions.RayError):
            await express.forget.remote(session)

    async def leave(self, session: str) -> None:
        self._sessions[session].end("Its remote handle was detached before it had finished.\n")

    async def confirm(self, session: str, numbers: list[int]) -> None:
        self._receipts.confirm(session, numbers)

    async def withdraw(self, session: str, number: int) -> None:
        """Cancels or undoes a call whose caller has given up.

        That call may be over, be waiting, or be yet to arrive.
        """
        state = self._sessions[session]
        if lease := state.leases.pop(number, None):
            lease.abort()
        elif not self._receipts.undo(session, number):
            state.withdrawn.add(number)
            if call := state.calls.get(number):
                call.cancel()

    async def call(self, *message: Any) -> Answer:
        request = unwrap(message)
        state = self._sessions[request.session]
        self._receipts.confirm(request.session, request.received)
        state.calls[request.number] = asyncio.current_task()
        try:
            if request.number in state.withdrawn or state.over.is_set():
                raise CancelledError("this call has been withdrawn")
            return await self._serve(state, request), None
        except (Error, TypeError) as error:
            return None, error
        except asyncio.CancelledError:
            return None, CancelledError("this handle has been detached, or was taken for lost")
        finally:
            del state.calls[request.number]
            state.withdrawn.discard(request.number)

    async def _serve(self, state: _Session, request: Request) -> Any:
        *_, method, args, kwargs = request
        if method == "producing":
            state.producers[args[0]] = Internals(self._container).begin_producing(args[1])
            return None
        if method == "produced":
            if (producer := state.producers.pop(args[0], None)) is None:
                raise PeerLostError("this producer was taken for lost, and its readers have been told so")
            return producer.finish(args[1])
        if method in ("ack", "abort"):
            if (lease := state.leases.pop(args[0], None)) is None:
                raise PeerLostError("this reader was taken for lost, and its lease has been given back")
            return getattr(lease, method)()
        if not (async_method := getattr(self._container.aio, method, None)):
            return getattr(self._container, method)(*args, **kwargs)
        result = await async_method(*args, **kwargs)
        self._receipts.file(request)
        if not isinstance(result, Lease):
            return result
        state.leases[request.number] = result
        return request.number, result.element, result.attempt
