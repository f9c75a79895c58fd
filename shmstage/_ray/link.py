"""Calls to a container's actors. Each is waited for, so one element per caller is in flight."""

import asyncio
import contextlib
import os
import socket
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import ray

from shmstage._arguments import seconds
from shmstage._errors import CancelledError, DeadlineExceededError, PeerLostError
from shmstage._ray.parcel import wrap

TIME_TO_CANCEL = 5.0
CALLS_AFTER_A_WAIT = 16  # go straight to the gateway, as they will probably wait too
_ALL_OR_NOTHING = frozenset(("put", "enqueue", "_give", "get", "dequeue", "_take"))


class Actors(NamedTuple):
    gateway: Any
    express: Any


def _writable(value: Any) -> Any:
    """Ray hands out read-only views of its object store."""
    if isinstance(value, np.ndarray):
        return value if value.flags.writeable else value.copy()
    if type(value) is dict:
        return {key: _writable(item) for key, item in value.items()}
    return tuple(map(_writable, value)) if type(value) is tuple else value


def _leave(actor: Any, session: str) -> None:
    if ray.is_initialized():
        with contextlib.suppress(Exception):  # it is another cluster by now
            actor.leave.remote(session)


class Link:
    def __init__(self, actors: Actors, label: str) -> None:
        self._actors, self._label, self._session = actors, label, os.urandom(16).hex()
        self._skip_express = 0
        actor = actors.gateway
        self._lifeline = actor.lifeline.remote(self._session)
        actor.watch.remote(self._session, [self._lifeline], f"Process {os.getpid()} on {socket.gethostname()}")
        self.leave = weakref.finalize(self, _leave, actor, self._session)
        self.leave.atexit = False

    @contextlib.contextmanager
    def _sent(self, actor: Any, *arguments: Any) -> Iterator[Any]:
        if not self.leave.alive:
            raise self._detached()
        reply = actor.call.remote(*arguments)
        try:
            yield reply
        except ray.exceptions.RayError as error:
            if not self.leave.alive:
                raise self._detached() from None
            raise PeerLostError(
                f"{self._label}: its actor or its node is lost, and this call may or may not have taken effect. "
                "It has not been retried. On the container's host, expose it again."
            ) from error
        except (KeyboardInterrupt, asyncio.CancelledError):
            ray.cancel(reply)
            ray.wait([reply], timeout=TIME_TO_CANCEL, fetch_local=False)
            raise

    def _detached(self) -> CancelledError:
        return CancelledError(f"{self._label}: this handle has been detached")

    def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        parcel = wrap((method, args, kwargs))
        self._skip_express -= 1
        if method in _ALL_OR_NOTHING and self._skip_express < 0:
            if kwargs.get("timeout") is not None:
                seconds("timeout", kwargs["timeout"])
            with self._sent(self._actors.express, *parcel) as reply:
                answer = ray.get(reply) or (None, None)
            if not isinstance(answer[1], DeadlineExceededError):  # which changed nothing, so it may be sent again
                return _result(*answer)
            self._skip_express = CALLS_AFTER_A_WAIT
        with self._sent(self._actors.gateway, self._session, *parcel) as reply:
            answer = ray.get(reply)
        return _result(*answer)

    async def acall(self, method: str, *args: Any, **kwargs: Any) -> Any:
        with self._sent(self._actors.gateway, self._session, *wrap((method, args, kwargs))) as reply:
            answer = await reply
        return _result(*answer)


def _result(value: Any, error: Exception | None) -> Any:
    if error:
        raise error
    return _writable(value)
