"""The future of one task."""

import contextlib
from concurrent import futures
from typing import Any, TypeVar

from shmstage._base.errors import CancelledError
from shmstage._pool.pool import Pool
from shmstage._service.future import LightFuture

T = TypeVar("T")


class Future(LightFuture[T]):
    """A `concurrent.futures.Future` that can also be killed. It is running once a worker has taken its task."""

    key = nbytes = 0
    kept: Any = None

    def __init__(self, pool: Pool) -> None:
        super().__init__()
        self._pool: Pool | None = pool  # until it is done

    def cancel(self) -> bool:
        if (pool := self._pool) and pool.withdraw(self):
            super().cancel()
        return self.cancelled()

    def kill(self) -> bool:
        """Cancel the task if it is waiting. If it is running, replace its worker, and fail it with CancelledError.

        It returns whether it has done either.
        """
        if self.done() or not (pool := self._pool):
            return False
        if self.cancel():
            return True
        pool.kill(self, error := CancelledError("this task has been killed, and its worker has been replaced."))
        with contextlib.suppress(futures.CancelledError):
            return self.exception() is error
        return False

    def running(self) -> bool:
        return bool((pool := self._pool) and pool.has_begun(self)) and not self.done()

    def settle(self, result: Any, error: BaseException | None, is_unsent: bool = False) -> None:
        self._pool = None
        try:  # noqa: SIM105, as contextlib is slow for this path
            self.set_result(result) if error is None else self.set_exception(error)
        except futures.InvalidStateError:  # the program has settled it
            pass

    def settle_as_cancelled(self) -> None:
        self._pool = None
        try:
            super().cancel()
        finally:
            with self._condition:
                if self.cancelled():
                    self.set_running_or_notify_cancel()  # for wait() and as_completed()
                self._condition.notify_all()  # in case Ctrl-C has cut `cancel` short
