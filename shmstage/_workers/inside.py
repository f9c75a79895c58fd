"""What every worker process does around its own work: its signals, its files, and ending with its owner."""

import contextlib
import faulthandler
import functools
import os
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from shmstage._base.errors import Error
from shmstage._base.process import die_with
from shmstage._workers import open_files
from shmstage._workers.status import NO_TASK, Status

OWNER_CHECK_SECONDS = 0.3
TIME_TO_EXIT = 5.0  # to finish the task in hand, as in torch
SHOW_STACK = signal.SIGRTMAX - 3  # the signal by which a worker is asked for its stack


class Start(NamedTuple):
    """What a worker is told as it starts."""

    number: int
    status: Status
    owner: int  # the pid of its supervisor
    is_main_threads: bool  # the owner's main thread is its parent, so the kernel can end it with the owner
    files: list[open_files.OpenFile]  # that it has inherited
    is_helper: bool  # it leaves Ctrl-C and SIGTERM to its owner


def run(start: Start, main: Callable[..., None], *arguments: Any) -> None:
    if start.is_main_threads:
        die_with(start.owner)
    open_files.reopen(start.files)
    if start.is_helper:
        _leave_signals_to(start.owner)
    faulthandler.register(SHOW_STACK, start.status.fd)
    start.status.tasks[start.number] = NO_TASK
    main(start.number, start.status, *arguments)


def _leave_signals_to(owner: int) -> None:
    # Unlike SIG_IGN, a handler is not passed on to the programs that a worker starts.
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda number, frame: None)
        signal.siginterrupt(signal.SIGINT, False)
    signal.signal(signal.SIGTERM, functools.partial(_on_sigterm, owner))
    signal.siginterrupt(signal.SIGTERM, False)


def end_with_owner(is_lost: Callable[[], object]) -> None:
    """Ends this worker, even if it is stuck, once `is_lost` says so, or a while after that has raised our error."""

    def watch() -> None:
        try:
            while not is_lost():
                time.sleep(OWNER_CHECK_SECONDS)
        except Error:  # the owner is stopping its workers
            time.sleep(TIME_TO_EXIT)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _on_sigterm(owner: int, number: int, frame: object) -> None:
    """Handles SIGTERM, which a scheduler sends to the whole job.

    If the owner handles it, it needs its workers to finish its step.
    """
    with contextlib.suppress(OSError):
        caught = Path(f"/proc/{owner}/status").read_text().partition("SigCgt:")[2].split()[0]
        if int(caught, 16) >> (number - 1) & 1:
            return
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
