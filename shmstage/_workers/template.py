"""A dormant process that forks replacements, so that each starts from the state that the first workers had.

A later fork of the owner would inherit whatever locks, pipes and changes that has by then. The template is forked
along with the first workers, has no threads, runs none of the program's code, and ends with its owner.
"""

import array
import contextlib
import gc
import itertools
import multiprocessing.process
import multiprocessing.util
import os
import pickle
import signal
import socket
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from shmstage._base.errors import PeerLostError
from shmstage._workers import lifeline

PATIENCE = 30.0  # seconds for an answer
LONGEST_MESSAGE = 1 << 16
UNKNOWN_EXIT = 255  # as multiprocessing has it for the children of a fork server that has died
Fork = Callable[[Any, socket.socket], Any]
"""Starts a worker, given what the owner says of it and its end of a lifeline. It returns the Process."""


def _serve(channel: socket.socket, fork: Fork) -> NoReturn:
    try:
        processes: dict[int, Any] = {}
        while True:
            message, fds, _, _ = socket.recv_fds(channel, LONGEST_MESSAGE, 1)
            serial, request = pickle.loads(message)  # which raises once the owner has gone
            answer: Any
            if fds:
                try:
                    answer = (process := fork(request, socket.socket(fileno=fds[0]))).pid
                    processes[answer] = process
                except OSError as error:
                    answer = error
            else:
                (process := processes.pop(request)).kill()
                process.join()
                answer = process.exitcode
            channel.send(pickle.dumps((serial, answer)))
    finally:
        os._exit(0)


def _become_dormant() -> None:
    """Lets no signal or finalizer run in the template, and has its children undo that."""
    collects, on_child = gc.isenabled(), signal.getsignal(signal.SIGCHLD)
    gc.disable()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    vars(multiprocessing.process)["_children"].clear()
    template = os.getpid()

    def wake() -> None:
        if os.getppid() == template:
            if on_child is not None:
                signal.signal(signal.SIGCHLD, on_child)
            if collects:
                gc.enable()

    os.register_at_fork(after_in_child=wake)


class Template:
    """The template, as its owner sees it. Its children must set their own signal mask."""

    def __init__(self, fork: Fork) -> None:
        self._channel, theirs = lifeline.private_pair()
        self._asking, self._serials = threading.Lock(), itertools.count()
        self.has_forked = False
        vars(multiprocessing.util)["_flush_std_streams"]()  # or each replacement would print what is in the buffers
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        try:
            signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals())
            with lifeline.inherited(theirs):
                self.pid = os.fork()
                if not self.pid:
                    try:
                        _become_dormant()
                    finally:
                        _serve(theirs, fork)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._channel.settimeout(PATIENCE)

    def _ask(self, request: Any, *fds: int) -> Any:
        """The template's answer. It raises OSError or EOFError if the template has died or is stopped."""
        with self._asking:
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
            self._channel.sendmsg([pickle.dumps((serial := next(self._serials), request))], rights, socket.MSG_NOSIGNAL)
            while True:  # an earlier request may have been interrupted
                answered, answer = pickle.loads(self._channel.recv(LONGEST_MESSAGE))
                if answered == serial:
                    return answer

    def start(self, request: Any, line: socket.socket, theirs: socket.socket, *, daemon: bool) -> Any:
        """Has a worker forked, and returns a Process that stands for it here."""
        self.has_forked = True
        try:
            with theirs:
                answer = self._ask(request, theirs.fileno())
        except (OSError, EOFError):
            raise PeerLostError(
                f"a worker cannot be replaced, since the process that forks replacements (pid {self.pid}) has been "
                "killed or stopped. Leave that process alone, and start anew.",
                self.pid,
            ) from None
        if isinstance(answer, OSError):
            raise answer
        process = _Replacement(daemon=daemon)
        process.link = _Link(self, answer, line)
        process.start()
        return process

    def reap(self, pid: int) -> int:
        with contextlib.suppress(OSError, EOFError):
            return int(self._ask(pid))
        return UNKNOWN_EXIT

    def kill(self) -> None:
        """Kills the template. Its workers go on, but their exit codes are lost."""
        if self._channel.fileno() >= 0:
            with contextlib.suppress(ChildProcessError, ProcessLookupError):
                os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # so the pid is still its own
                os.kill(self.pid, signal.SIGKILL)

    def end(self) -> None:
        if self._channel.fileno() >= 0:
            self.kill()
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self.pid, 0)
            self._channel.close()


class _Link:
    """What multiprocessing calls a Popen: the means to wait for a template's worker, and to signal it."""

    def __init__(self, template: Template, pid: int, line: socket.socket) -> None:
        self._template, self.pid, self._line, self.sentinel = template, pid, line, line.fileno()
        self.returncode: int | None = None
        self._reaping = threading.Lock()

    def wait(self, timeout: float | None = None) -> int | None:
        if self.returncode is None and self._line.fileno() >= 0 and lifeline.ready([self.sentinel], timeout):
            with self._reaping:
                self.returncode = self._template.reap(self.pid) if self.returncode is None else self.returncode
        return self.returncode

    def poll(self, flag: int = os.WNOHANG) -> int | None:
        return self.wait(0 if flag == os.WNOHANG else None)

    def _send(self, number: int) -> None:
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def interrupt(self) -> None:
        self._send(signal.SIGINT)

    def terminate(self) -> None:
        self._send(signal.SIGTERM)

    def kill(self) -> None:
        self._send(signal.SIGKILL)

    def close(self) -> None:
        pass


class _Replacement(multiprocessing.process.BaseProcess):
    """A template's worker, which `active_children` lists as it does the first ones."""

    link: _Link

    @staticmethod
    def _Popen(process: "_Replacement") -> _Link:
        return process.link
