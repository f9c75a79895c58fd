"""What every worker process does around its own work: its signals, its files, and ending with its owner."""

import contextlib
import faulthandler
import functools
import os
import resource
import signal
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from shmstage._broker.creation import mapped_by_containers
from shmstage._workers import lifeline, open_files
from shmstage._workers.status import NO_TASK, Status

SHOW_STACK = signal.SIGRTMAX - 3  # the signal by which a worker is asked for its stack
# What terminals and schedulers send to a whole job.
_SENT_TO_JOBS = {signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU}
_HARMLESS = {signal.SIGCHLD, signal.SIGCONT, signal.SIGURG, signal.SIGWINCH}


class Setup(NamedTuple):
    """What all workers of one owner are told as they start."""

    status: Status
    owner: int  # its pid
    files: list[open_files.OpenFile]  # that they have inherited
    blocked: set[Any]  # the signals that the first workers began with blocked
    handled: set[Any] | None  # the signals that the owner handles, if the workers are to leave signals to it


def handled_signals() -> set[Any]:
    return {number for number in signal.valid_signals() - _HARMLESS if callable(signal.getsignal(number))}


def run(setup: Setup, number: int, line: socket.socket, main: Callable[..., None], *arguments: Any) -> None:
    lifeline.hold(line)
    open_files.reopen(setup.files)
    if setup.handled is not None:
        _leave_signals_to(setup.owner, setup.handled)
    faulthandler.register(SHOW_STACK, setup.status.fd)
    signal.pthread_sigmask(signal.SIG_SETMASK, setup.blocked)
    resource.setrlimit = functools.partial(_set_limit, os.getpid(), resource.setrlimit)
    setup.status.tasks[number] = NO_TASK
    main(number, setup.status, *arguments)


def _set_limit(worker: int, original: Callable[..., None], which: int, limits: Any, /) -> None:
    """Replaces `setrlimit`, so that a cap on a worker's address space leaves out the ranges of containers.

    Those are as large as the machine's memory, though they take none, so under such a cap every allocation would fail.
    """
    if which == resource.RLIMIT_AS and os.getpid() == worker:
        present, extra = resource.getrlimit(which), mapped_by_containers()
        most = float("inf") if present[1] == resource.RLIM_INFINITY else present[1]
        limits = [
            each if each in (resource.RLIM_INFINITY, *present) else min(each + extra, max(most, each))
            for each in limits
        ]
    original(which, tuple(limits))


def _leave_signals_to(owner: int, handled: set[Any]) -> None:
    """Has this worker ignore Ctrl-C, and each signal that its owner handles. That needs its workers to finish its step.

    Unlike SIG_IGN, a handler is not passed on to the programs that a worker starts. A handler that a worker has
    inherited for another signal, such as a timer's, may be the dataset's, and stays.
    """
    fatal = {number for number in handled if signal.getsignal(number) is signal.SIG_DFL}
    for number in (fatal | _SENT_TO_JOBS | {signal.SIGINT}) - {SHOW_STACK}:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, functools.partial(_on_signal, owner))
            signal.siginterrupt(number, False)


def _on_signal(owner: int, number: int, frame: object) -> None:
    if number == signal.SIGINT:
        return
    with contextlib.suppress(OSError):
        caught = Path(f"/proc/{owner}/status").read_bytes().partition(b"\nSigCgt:")[2].split()[0]
        if int(caught, 16) >> (number - 1) & 1:
            return
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
