"""Calls to a container's actors. Each is waited for, so one element per caller is in flight."""

import asyncio
import collections
import contextlib
import itertools
import os
import socket
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import ray

from shmstage._base.arguments import seconds
from shmstage._base.errors import CancelledError, DeadlineExceededError, PeerLostError
from shmstage._ray.message import Request, wrap

TIME_TO_CANCEL = 5.0
CALLS_AFTER_A_WAIT = 16  # go straight to the gateway, as they will probably wait too
_ALL_OR_NOTHING = frozenset(("put", "enqueue", "_give", "get", "dequeue", "_take"))
_REMOVING = frozenset(("get", "dequeue", "dequeue_many", "dequeue_up_to", "_take"))
MOST_UNCONFIRMED = 8  # reads. An actor keeps what each took until it hears that the answer has arrived.


class Actors(NamedTuple):
    gateway: Any
    express: Any


def made_writable(value: Any) -> Any:
    """The value with copies in place of read-only arrays, which Ray hands out as views of its object store."""
    if isinstance(value, np.ndarray):
        return value if value.flags.writeable else value.copy()
    if type(value) is dict:
        return {key: made_writable(item) for key, item in value.items()}
    return type(value)(map(made_writable, value)) if type(value) in (list, tuple) else value


def _send(method: Any, *arguments: Any) -> Any:
    """Calls an actor without waiting, for finalizers. Those may run when the cluster has gone, or is another by now."""
    with contextlib.suppress(Exception):
        return method.remote(*arguments) if ray.is_initialized() else None


class Link:
    def __init__(self, actors: Actors, label: str) -> None:
        self._actors, self.label, self._session = actors, label, os.urandom(16).hex()
        self._skip_express = 0
        self._numbers = itertools.count()
        self._unconfirmed: dict[Any, collections.deque[int]] = {actor: collections.deque() for actor in actors}
        actor, who = actors.gateway, f"Process {os.getpid()} on {socket.gethostname()}"
        self._lifeline = actor.lifeline.remote(self._session)
        actor.watch.remote(self._session, [self._lifeline], actors.express, who)
        self._leave = weakref.finalize(self, _send, actor.leave, self._session)
        self._leave.atexit = False

    def detach(self) -> None:
        if reply := self._leave():
            ray.wait([reply], timeout=TIME_TO_CANCEL, fetch_local=False)

    @property
    def is_attached(self) -> bool:
        return self._leave.alive

    def withdraw(self, number: int) -> None:
        """Gives back a lease, without waiting."""
        _send(self._actors.gateway.withdraw, self._session, number)

    def _received(self, actor: Any) -> list[int]:
        numbers = []
        with contextlib.suppress(IndexError):  # other threads take from it too
            while self._unconfirmed[actor]:
                numbers.append(self._unconfirmed[actor].popleft())
        return numbers

    @contextlib.contextmanager
    def _sent(self, actor: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
        if not self.is_attached:
            raise self._detached()
        number = next(self._numbers)
        message = wrap(Request(self._session, number, self._received(actor), method, args, kwargs))
        try:
            yield actor.call.remote(*message)
        except ray.exceptions.RayError as error:
            if not self.is_attached:
                raise self._detached() from None
            raise PeerLostError(
                f"{self.label}: its actor or its node is lost, and this call may or may not have taken effect. "
                "It has not been retried. On the container's host, expose it again."
            ) from error
        except (KeyboardInterrupt, asyncio.CancelledError):
            if method not in ("ack", "abort"):  # which never wait, and must arrive
                ray.wait([actor.withdraw.remote(self._session, number)], timeout=TIME_TO_CANCEL, fetch_local=False)
            raise
        if method in _REMOVING:
            self._unconfirmed[actor].append(number)
            if len(self._unconfirmed[actor]) > MOST_UNCONFIRMED:
                actor.confirm.remote(self._session, self._received(actor))

    def _detached(self) -> CancelledError:
        return CancelledError(f"{self.label}: this handle has been detached")

    def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        self._skip_express -= 1
        if method in _ALL_OR_NOTHING and self._skip_express < 0:
            if kwargs.get("timeout") is not None:
                seconds("timeout", kwargs["timeout"])
            with self._sent(self._actors.express, method, args, kwargs) as reply:
                value, error = ray.get(reply) or (None, None)
                value = made_writable(value)
            if not isinstance(error, DeadlineExceededError):  # which changed nothing, so it may be sent again
                return _result(value, error)
            self._skip_express = CALLS_AFTER_A_WAIT
        with self._sent(self._actors.gateway, method, args, kwargs) as reply:
            value, error = ray.get(reply)
            value = made_writable(value)
        return _result(value, error)

    async def acall(self, method: str, *args: Any, **kwargs: Any) -> Any:
        with self._sent(self._actors.gateway, method, args, kwargs) as reply:
            value, error = await reply
            value = made_writable(value)
        return _result(value, error)


def _result(value: Any, error: Exception | None) -> Any:
    if error:
        raise error
    return value
