"""Starting a fixed number of worker processes, noticing those that die or hang, and replacing them."""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from shmstage._base.memory_file import create_memory_file
from shmstage._workers import inside, open_files
from shmstage._workers.child import Child
from shmstage._workers.status import NOT_STARTED, Status

CHECK_SECONDS = 0.1  # how often whoever waits for a worker is to call `deaths`
STACK_SECONDS = 0.2  # for a worker to write its stack


class Death(NamedTuple):
    number: int
    pid: int
    cause: str | None  # how it ended, or None if it was killed for passing the time limit
    failed_to_start: bool  # it raised before it got to our code, and has printed why


def can_start_workers(context: Any) -> bool:
    """Whether this context is multiprocessing's own.

    Other libraries' have threads, or start workers in ways of their own.
    """
    return context is None or context.Process.__module__.startswith("multiprocessing.")


class Supervisor:
    """The workers of one owner. It knows of their work only what they write to `status`.

    Args:
        helpers: The workers are daemons that leave Ctrl-C and SIGTERM to their owner. Otherwise they are ordinary.
    """

    def __init__(self, context: Any, count: int, *, helpers: bool = True) -> None:
        import multiprocessing

        self._helpers = helpers
        self._context, self._owner = context or multiprocessing, os.getpid()
        self.children: list[Child] = []
        self.status = Status.create(count)
        self.has_forked_beside_threads = False
        self._tensor_file: Any = None
        self._checked_at = 0.0
        self._timers: dict[int, tuple[int, float]] = {}  # by worker: which timed work it is in, and for how long
        self._hung: set[int] = set()

    def start(self, number: int, main: Callable[..., None], job: Any, *arguments: Any) -> None:
        """Starts the next worker, or one in place of a dead one, to run `main(number, status, open_job, *arguments)`.

        `open_job()` gives `job`, which may be large, or raises if that cannot be unpickled.
        """
        method = self._context.get_start_method()
        is_main_threads = threading.current_thread() is threading.main_thread() and method != "forkserver"
        self.status.tasks[number], self.status.timed[number] = NOT_STARTED, 0
        with contextlib.ExitStack() as cleanup:
            if method == "fork":
                self.has_forked_beside_threads |= len(os.listdir("/proc/self/task")) > 1
                open_job, files = lambda: job, open_files.to_reopen(job)
            else:
                open_job, files = self._pickled(job, cleanup), []
            start = inside.Start(number, self.status, self._owner, is_main_threads, files, self._helpers)
            child = Child(self._context, inside.run, (start, main, open_job, *arguments), daemon=self._helpers)
        replaced, self.children[number : number + 1] = self.children[number : number + 1], [child]
        self._timers.pop(number, None)
        self._hung.discard(number)
        for dead in replaced:
            dead.end(deadline=0)

    def _pickled(self, job: Any, cleanup: contextlib.ExitStack) -> Any:
        from shmstage._workers.pickled_job import PickledJob, TensorFile

        if not self._tensor_file or self.has_outdated_tensors():
            self._tensor_file = TensorFile()
        file = cleanup.enter_context(open(create_memory_file("shmstage-job"), "w+b"))  # noqa: SIM115
        return PickledJob(job, file, self._tensor_file)

    def has_outdated_tensors(self) -> bool:
        """Whether a tensor of the job has been changed in place since it was sent to workers that are not forked."""
        return bool(self._tensor_file and self._tensor_file.is_outdated())

    def is_ours(self) -> bool:
        """Whether this process started the workers.

        A forked child has a copy of the supervisor, but none of its workers.
        """
        return self._owner == os.getpid()

    def dead(self) -> list[int]:
        return [number for number, child in enumerate(self.children) if not child.is_alive()]

    def deaths(self, now: float, time_limit: float | None) -> list[Death]:
        """The workers that are dead. It kills those that have passed the limit, and looks only every CHECK_SECONDS."""
        if (elapsed := now - self._checked_at) < CHECK_SECONDS:
            return []
        self._checked_at, dead = now, self.dead()
        for number, child in enumerate(self.children if time_limit else ()):
            work, (last_work, seconds) = self.status.timed[number], self._timers.get(number, (0, 0.0))
            # Only the time that was watched counts, or stopping the whole job would make every worker seem hung.
            seconds = seconds + min(elapsed, 2 * CHECK_SECONDS) if work and work == last_work else 0.0
            self._timers[number] = work, seconds
            if time_limit and seconds > time_limit and number not in dead:
                self._hung.add(number)
                child.kill()
        return list(map(self.death_of, dead))

    def death_of(self, number: int) -> Death:
        child = self.children[number]
        failed_to_start = self.status.tasks[number] == NOT_STARTED and child.process.exitcode == 1
        return Death(number, child.pid, None if number in self._hung else child.describe_exit(), failed_to_start)

    def stack_of(self, number: int) -> str:
        """A worker's stack, even if it hangs with the GIL. It is empty if the worker cannot say."""
        end = os.fstat(self.status.fd).st_size
        if self.status.tasks[number] != NOT_STARTED:
            self.children[number].kill(inside.SHOW_STACK)
            time.sleep(STACK_SECONDS)
        return os.pread(self.status.fd, 1 << 16, end).decode(errors="replace")

    def kill(self) -> None:
        for child in self.children:
            child.kill()

    def join(self) -> None:
        """Waits for workers that have been told to stop, and kills those that take too long."""
        deadline = time.monotonic() + inside.TIME_TO_EXIT
        for child in self.children:
            child.end(deadline)
