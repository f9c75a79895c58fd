"""A pair of sockets between an owner and one worker, by which each learns of the other's end.

Only those two processes have it, since every other forked child closes it. So the owner sees a death whoever reaps
the worker, and the kernel kills the worker when the owner goes, even if the worker is stuck with the GIL.
"""

import contextlib
import fcntl
import os
import select
import signal
import socket
import threading
import weakref
from collections.abc import Iterable, Iterator

_F_SETSIG = 10
_private: weakref.WeakSet[socket.socket] = weakref.WeakSet()
_held: list[int] = []  # in a worker: its own end, which stays open until the process has gone
_lock, _forking = threading.RLock(), threading.local()


def _close_in_child() -> None:
    _lock.release()
    inherited, _forking.end = getattr(_forking, "end", None), None
    for end in list(_private):
        if end is not inherited:
            end.close()
    while _held:
        with contextlib.suppress(OSError):
            os.close(_held.pop())


os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_close_in_child)


def private_pair() -> tuple[socket.socket, socket.socket]:
    """Two connected sockets, which no forked child keeps."""
    with _lock:
        pair = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        _private.update(pair)
    for end in pair:
        end.settimeout(None)  # whatever the program's default is
    return pair


@contextlib.contextmanager
def inherited(end: socket.socket) -> Iterator[None]:
    """Lets the child that this thread forks in the block keep this socket, and then closes it here."""
    _forking.end = end
    try:
        yield
    finally:
        _forking.end = None
        end.close()


def hold(end: socket.socket) -> None:
    """In a worker: has the kernel send SIGKILL as soon as the owner closes its end, or writes to it."""
    _held.append(fd := end.detach())
    os.set_inheritable(fd, False)
    fcntl.fcntl(fd, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(fd, _F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(fd, fcntl.F_SETFL, fcntl.fcntl(fd, fcntl.F_GETFL) | os.O_ASYNC)
    if ready([fd], 0):
        os._exit(1)


def cut(end: socket.socket) -> None:
    """In the owner: kills the worker, which need not be the process that was started if that is a wrapper."""
    with contextlib.suppress(OSError):
        end.send(b"!", socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)


def ready(fds: Iterable[int], timeout: float | None) -> list[int]:
    """Waits until some of these descriptors can be read or have ended, and returns those."""
    waiting = select.poll()
    for fd in fds:
        waiting.register(fd, select.POLLIN)
    return [fd for fd, _ in waiting.poll(None if timeout is None else 1000 * min(max(timeout, 0), 1e6))]
