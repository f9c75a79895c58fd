"""The two actors on a container's host. In neither does a call that is blocked delay another."""

import asyncio
import collections
import contextlib
import pickle
from typing import Any

import ray

from shmstage._containers.internals import Internals
from shmstage._errors import Error, PeerLostError
from shmstage._ray.parcel import unwrap

Answer = tuple[Any, Exception | None]
"""A result, or an error. Raised, an error would arrive wrapped in one of Ray's."""


class _Session:
    """One remote handle's calls and producing() blocks, which end with its process."""

    def __init__(self) -> None:
        self.over = asyncio.Event()
        self.calls: set[asyncio.Task[Any] | None] = set()
        self.producers: dict[int, Any] = {}


class Express:
    """Inserts and reads that need not wait. Ray answers a plain actor's calls in half the time of an async one's."""

    def attach(self, pickled: bytes) -> None:
        self._container = pickle.loads(pickled)

    def call(self, *parcel: Any) -> Answer | None:
        method, args, kwargs = unwrap(parcel)
        try:
            result = getattr(self._container, method)(*args, **kwargs | {"timeout": 0.0})
            return None if result is None else (result, None)  # Ray sends a bare None fastest
        except (Error, TypeError) as error:
            return None, error


class Gateway:
    """Every other call, as a coroutine."""

    def __init__(self) -> None:
        self._container: Any = None
        self._sessions: dict[str, _Session] = collections.defaultdict(_Session)

    async def attach(self, pickled: bytes) -> bytes:
        """Returns a pickle that works on this host for as long as the actor lives."""
        self._container = pickle.loads(pickled)
        return pickle.dumps(self._container)

    async def lifeline(self, session: str) -> None:
        await self._sessions[session].over.wait()

    async def watch(self, session: str, lifeline: list[Any], who: str) -> None:
        """The caller owns the lifeline's pending result, so Ray fails it if the caller or its node dies."""
        state = self._sessions[session]
        with contextlib.suppress(ray.exceptions.RayError):
            await lifeline[0]
        for call in filter(None, state.calls):
            call.cancel()
        for producer in state.producers.values():
            producer.finish(f"{who} was lost before it had finished.\n".encode())
        state.over.set()
        del self._sessions[session]

    async def leave(self, session: str) -> None:
        self._sessions[session].over.set()

    async def call(self, session: str, *parcel: Any) -> Answer:
        method, args, kwargs = unwrap(parcel)
        state, task = self._sessions[session], asyncio.current_task()
        state.calls.add(task)
        try:
            if method == "producing":
                state.producers[args[0]] = Internals(self._container).begin_producing()
                return None, None
            if method == "produced":
                if (producer := state.producers.pop(args[0], None)) is None:
                    raise PeerLostError("this producer was taken for lost, and its readers have been told so")
                return producer.finish(args[1]), None
            if twin := getattr(self._container.aio, method, None):
                return await twin(*args, **kwargs), None
            return getattr(self._container, method)(*args, **kwargs), None
        except (Error, TypeError) as error:
            return None, error
        finally:
            state.calls.discard(task)
