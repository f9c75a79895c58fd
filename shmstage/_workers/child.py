"""One worker's process, as its owner sees it. The program can reach the Process too, and may join or close it."""

import contextlib
import os
import signal
import socket
import sys
import weakref
from typing import Any

from shmstage._base.process import describe_exit
from shmstage._broker import files
from shmstage._workers import lifeline

EXIT_SECONDS = 2.0  # from the closing of a process's files until its exit code is known
_processes: weakref.WeakSet[Any] = weakref.WeakSet()


def _disown(processes: Any = _processes) -> None:
    """Has multiprocessing forget these workers, which at this process's exit it would end and wait for."""
    if processes:
        sys.modules["multiprocessing.process"]._children.difference_update(processes)


os.register_at_fork(after_in_child=_disown)


class Child:
    """A worker that has been started.

    Args:
        line: The owner's end of its lifeline.
        is_direct: It is this process's child, and not a fork server's or a template's.
    """

    def __init__(self, process: Any, line: socket.socket, *, is_direct: bool) -> None:
        self.process, self.line, self._is_direct = process, line, is_direct
        self.pid: int = process.pid
        self._is_reaped, self._exit_code = False, None
        _processes.add(process)

    def has_ended(self, timeout: float | None = 0) -> bool:
        return self._is_reaped or (fd := self.line.fileno()) < 0 or bool(lifeline.ready([fd], timeout))

    def kill(self, number: int = signal.SIGKILL) -> None:
        if not self.has_ended():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)
            if number == signal.SIGKILL:
                lifeline.cut(self.line)

    def _is_still_ours(self) -> bool:
        """Whether the process is there to be reaped. The kernel, a handler or another thread may have done so."""
        try:
            os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return False
        return True

    def exit_code(self) -> int | None:
        """Reaps a worker that has ended. It returns None if someone else has taken the code."""
        if not self._is_reaped:
            with contextlib.suppress(ValueError, ProcessLookupError):  # the program has closed or reaped it
                if not self._is_direct:
                    self.process.join(EXIT_SECONDS)
                for _ in files.pauses(EXIT_SECONDS) if self._is_direct else ():
                    if self.process.exitcode is not None or not self._is_still_ours():
                        break
                    os.kill(self.pid, signal.SIGKILL)  # in case it has only closed its descriptors
                self._exit_code = self.process.exitcode
            self._is_reaped = True
            _disown([self.process])
        return self._exit_code

    def end(self, timeout: float | None) -> None:
        """Waits for the worker to exit, kills it if it takes too long, and reaps it."""
        if not self.has_ended(timeout):
            self.kill()
            self.has_ended(EXIT_SECONDS)
        self.exit_code()
        self.line.close()

    def describe_exit(self) -> str:
        return "has died" if (code := self.exit_code()) is None else describe_exit(code)
