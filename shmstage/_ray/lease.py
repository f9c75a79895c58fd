"""A lease that a container's gateway holds for a reader on another node."""

import os
import warnings
from typing import Any, NoReturn

from shmstage._base.cached import cached_property
from shmstage._base.errors import InvalidArgumentError
from shmstage._broker import messages
from shmstage._containers.codec import unpack
from shmstage._containers.lease import element_or_abort
from shmstage._ray.link import Link


class RemoteLease:
    """A lease through Ray. It is like shmstage.Lease, except that settling it waits for a round trip."""

    def __init__(self, link: Link, answer: tuple[int, Any, int], *, is_object: bool) -> None:
        self._link, self._pid, self._is_object, self._is_open = link, os.getpid(), is_object, True
        self._number, self._arrays, self.attempt = answer

    @cached_property
    def element(self) -> Any:
        return unpack(self._arrays) if self._is_object else self._arrays

    def _require_open(self) -> None:
        if not self._is_open or self._pid != os.getpid():
            cause = messages.INHERITED if self._is_open else messages.SETTLED_LEASE
            raise InvalidArgumentError(f"{self._link.label}: {cause}")

    def _settle(self, call: Any, method: str) -> Any:
        self._require_open()
        self._is_open = False
        return call(method, self._number)

    def ack(self) -> None:
        self._settle(self._link.call, "ack")

    def abort(self) -> None:
        self._settle(self._link.call, "abort")

    def _ending(self, failure: object) -> str | None:
        """The method that is to settle the lease as its block ends, or None.

        An exception on its way out is not replaced by one that says that the lease has gone back already.
        """
        if failure is None:
            return "ack" if self._is_open else None
        return "abort" if self._is_open and self._pid == os.getpid() and self._link.is_attached else None

    def __enter__(self) -> Any:
        self._require_open()
        return element_or_abort(self)

    def __exit__(self, failure: object, *details: object) -> None:
        if method := self._ending(failure):
            self._settle(self._link.call, method)

    async def __aenter__(self) -> Any:
        return self.__enter__()

    async def __aexit__(self, failure: object, *details: object) -> None:
        if method := self._ending(failure):
            await self._settle(self._link.acall, method)

    def __del__(self) -> None:
        if self._ending(failure=True):
            self._link.withdraw(self._number)
            warnings.warn(f"{self._link.label}: {messages.DROPPED_LEASE}", RuntimeWarning, stacklevel=2)

    def __reduce__(self) -> NoReturn:
        raise TypeError(messages.UNPICKLABLE_LEASE)
