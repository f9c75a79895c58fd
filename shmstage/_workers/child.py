"""One worker's process, as its parent sees it."""

import contextlib
import os
import signal
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

from shmstage._base.process import describe_exit

_SERVER_LOST = 255  # the exit code that multiprocessing gives every child of a fork server that has died
_processes: weakref.WeakSet[Any] = weakref.WeakSet()


def _disown() -> None:
    """Has a forked child forget its parent's workers. At its exit, multiprocessing would end them and wait for them."""
    if _processes:
        sys.modules["multiprocessing.process"]._children.difference_update(_processes)


os.register_at_fork(after_in_child=_disown)


class Child:
    """One worker process.

    SIGTERM to a whole job ends the fork server too, whose children live on and must not be taken for dead.
    """

    def __init__(self, context: Any, target: Callable[..., None], arguments: tuple[Any, ...], *, daemon: bool) -> None:
        self.process = context.Process(target=target, args=arguments, daemon=daemon)
        self.process.start()
        self.pid: int = self.process.pid
        _processes.add(self.process)
        self._direct: Any = None
        if context.get_start_method() == "forkserver":
            import psutil

            with contextlib.suppress(psutil.Error):
                self._direct = psutil.Process(self.pid)
        # A worker may outlast SIGTERM, and programs terminate their children and then wait for them.
        process = weakref.proxy(self.process)
        self.process.terminate = lambda: process.kill()

    def is_alive(self) -> bool:
        return bool(self.process.is_alive()) or self._has_outlived_its_server()

    def _has_outlived_its_server(self) -> bool:
        if self._direct and self.process.exitcode == _SERVER_LOST:
            import psutil

            with contextlib.suppress(psutil.Error):
                return bool(self._direct.is_running() and self._direct.status() != psutil.STATUS_ZOMBIE)
        return False

    def kill(self, number: int = signal.SIGKILL) -> None:
        if self.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def end(self, deadline: float) -> None:
        """Waits for the worker to exit, and kills it at the deadline."""
        self.process.join(max(deadline - time.monotonic(), 0))
        while self._has_outlived_its_server() and time.monotonic() < deadline:
            time.sleep(0.01)
        self.kill()
        self.process.join()
        self.process.close()

    def describe_exit(self) -> str:
        return describe_exit(self.process.exitcode)
