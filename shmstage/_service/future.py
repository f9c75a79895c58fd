"""The future of one request."""

import _thread
import threading
from concurrent import futures
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


class Client(Protocol):
    def withdraw(self, future: "Reply") -> bool: ...
    def has_begun(self, future: "Reply") -> bool: ...


class _Condition(_thread.RLock):  # type: ignore[misc]
    """A lock that makes a threading.Condition only once someone waits. That is a fifth of a tiny task's cost."""

    _full: threading.Condition | None = None

    def wait(self, timeout: float | None = None) -> bool:
        self._full = self._full or threading.Condition(self)
        return self._full.wait(timeout)

    def notify_all(self) -> None:
        if self._full:
            self._full.notify_all()
            self._full = None  # which refers to this lock


class LightFuture(futures.Future[T]):
    def __init__(self) -> None:
        """Sets what the base class would, but with a cheaper condition."""
        self._condition: Any = _Condition()
        self._state, self._result, self._exception = "PENDING", None, None
        self._waiters: list[Any] = []
        self._done_callbacks: list[Any] = []


class Reply(LightFuture[Any]):
    """A future that is running from the moment that a server has leased its request."""

    key = 0  # until it is about to be sent
    is_sent = False

    def __init__(self, client: Client) -> None:
        super().__init__()
        self._client: Client | None = client  # until it is done

    def cancel(self) -> bool:
        if (client := self._client) and client.withdraw(self):
            self.settle_as_cancelled()
        return self.cancelled()

    def running(self) -> bool:
        return bool((client := self._client) and client.has_begun(self)) and not self.done()

    def settle(self, result: Any, error: BaseException | None) -> None:
        self._client = None
        try:  # noqa: SIM105, as contextlib is slow for this path
            self.set_result(result) if error is None else self.set_exception(error)
        except futures.InvalidStateError:  # the program has settled it
            pass

    def settle_as_cancelled(self) -> None:
        self._client = None
        if super().cancel():
            self.set_running_or_notify_cancel()  # for wait() and as_completed()
