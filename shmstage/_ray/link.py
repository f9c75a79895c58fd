"""Calls to a gateway. Each is sent once and waited for, so one element per caller is in flight."""

import asyncio
import contextlib
import os
import socket
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import ray

from shmstage._errors import CancelledError, PeerLostError

TIME_TO_CANCEL = 5.0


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
    def __init__(self, actor: Any, label: str) -> None:
        self._actor, self._label, self._session = actor, label, os.urandom(16).hex()
        self._lease = actor.lease.remote(self._session)
        actor.watch.remote(self._session, [self._lease], f"Process {os.getpid()} on {socket.gethostname()}")
        self.leave = weakref.finalize(self, _leave, actor, self._session)
        self.leave.atexit = False

    @contextlib.contextmanager
    def _sent(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
        if not self.leave.alive:
            raise self._detached()
        reply = self._actor.call.remote(self._session, method, args, kwargs)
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
        with self._sent(method, args, kwargs) as reply:
            answer = ray.get(reply)
        return _result(*answer)

    async def acall(self, method: str, *args: Any, **kwargs: Any) -> Any:
        with self._sent(method, args, kwargs) as reply:
            answer = await reply
        return _result(*answer)


def _result(value: Any, error: Exception | None) -> Any:
    if error:
        raise error
    return _writable(value)
