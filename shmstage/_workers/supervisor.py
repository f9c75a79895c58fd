"""Starting worker processes, noticing those that die or hang, and replacing them. Loaders, pools and devices use it.

owner ---forks or spawns---> first workers        each worker has a lifeline to the owner
  '---forks---> template ---forks---> replacements      (with fork; otherwise the owner starts them from the
                                                         job's one pickle)
"""

from __future__ import annotations

import functools
import os
import signal
import socket
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from shmstage._workers import inside, lifeline, open_files
from shmstage._workers.child import Child
from shmstage._workers.status import NOT_STARTED, Status

if TYPE_CHECKING:
    from shmstage._workers.template import Template

CHECK_SECONDS = 0.1  # how often whoever waits for a worker is to call `deaths` or `overdue`
STACK_SECONDS = 0.2  # for a worker to write its stack
TIME_TO_EXIT = 5.0  # to finish the task in hand, as in torch


class Death(NamedTuple):
    number: int
    pid: int
    cause: str | None  # how it ended, or None if it was killed for passing the time limit
    failed_to_start: bool  # it raised before it got to our code, and has printed why


def can_start_workers(context: Any) -> bool:
    """Whether this context's processes are multiprocessing's own, or of a subclass that starts them the same way.

    Other libraries' have threads, or start workers in ways of their own.
    """
    if context is None:
        return True
    return str(getattr(getattr(context.Process, "_Popen", None), "__module__", "")).startswith("multiprocessing.")


class Supervisor:
    """The workers of one owner. It knows of their work only what they write to `status`.

    A worker runs `main(number, status, open_job, change, *arguments(number))`. `open_job()` gives `job` as it was when
    the first worker started, or raises if that cannot be unpickled.

    Args:
        daemon: As for a Process.
        helpers: The workers leave signals to their owner.
    """

    def __init__(
        self,
        context: Any,
        count: int,
        main: Callable[..., None],
        job: Any,
        arguments: Callable[[int], tuple[Any, ...]] = lambda number: (),
        *,
        daemon: bool = False,
        helpers: bool = False,
    ) -> None:
        import multiprocessing

        self._context, self._owner = context or multiprocessing, os.getpid()
        self._main, self._arguments, self._daemon, self._helpers = main, arguments, daemon, helpers
        self.children: list[Child] = []
        self.status = Status.create(count)
        self.is_forking = self._context.get_start_method() == "fork"
        self.has_forked_beside_threads = self.is_forking and len(os.listdir("/proc/self/task")) > 1
        self._open_job: Any = lambda: job
        if not self.is_forking:
            from shmstage._workers.pickled_job import PickledJob

            self._open_job = PickledJob(job)
        files, blocked = (
            open_files.to_reopen(job) if self.is_forking else [],
            signal.pthread_sigmask(signal.SIG_BLOCK, []),
        )
        self._setup = inside.Setup(
            self.status, self._owner, files, blocked, inside.handled_signals() if helpers else None
        )
        self._template: Template | None = None
        self._checked_at = 0.0
        self._timers: dict[int, tuple[int, float]] = {}  # by worker: which timed work it is in, and for how long
        self._hung: set[int] = set()

    def _launch(self, request: tuple[int, Any], line: socket.socket) -> Any:
        """Starts a worker from this process, which is the owner or the template."""
        number, change = request
        with lifeline.inherited(line):
            arguments = self._setup, number, line, self._main, self._open_job, change, *self._arguments(number)
            (process := self._context.Process(target=inside.run, args=arguments, daemon=self._daemon)).start()
        return process

    def prepare_replacements(self) -> None:
        """Keeps this process's present state for replacements. Call it as soon as the first workers have started."""
        if self.is_forking and not self._template:
            from shmstage._workers.template import Template

            self._template = Template(self._launch)

    def start(self, number: int, change: Any = None) -> None:
        """Starts the next worker, or one in place of a dead one. `change` is a small picklable value for it."""
        for dead in self.children[number : number + 1]:
            dead.end(0)
        status, (line, theirs) = self.status, lifeline.private_pair()
        status.tasks[number], status.timed[number], status.doomed[number] = NOT_STARTED, 0, 0
        try:
            if self._template:
                process = self._template.start((number, change), line, theirs, daemon=self._daemon)
            else:
                process = self._launch((number, change), theirs)
            is_direct = not self._template and self._context.get_start_method() != "forkserver"
            self.children[number : number + 1] = [Child(process, line, is_direct=is_direct)]
        except BaseException:
            lifeline.cut(line)
            raise
        if self._helpers:  # such a worker may outlast SIGTERM, and programs terminate their children and then wait
            process.terminate = functools.partial(type(process).kill, weakref.proxy(process))
        self._timers.pop(number, None)
        self._hung.discard(number)

    def has_outdated_tensors(self) -> bool:
        """Whether a tensor of the job has been changed in place since it was sent to workers that are not forked."""
        return not self.is_forking and bool(self._open_job.tensors.is_outdated())

    def is_ours(self) -> bool:
        """Whether this process started the workers. A forked child has a copy of the supervisor, but no workers."""
        return self._owner == os.getpid()

    def dead(self, timeout: float | None = 0, *also: int) -> list[int]:
        """The workers that have ended. It waits so long for one, or for one of these descriptors to be readable."""
        if closed := [number for number, child in enumerate(self.children) if child.line.fileno() < 0]:
            return closed  # their replacements could not be started
        lines = {child.line.fileno(): number for number, child in enumerate(self.children)}
        return sorted(lines[fd] for fd in lifeline.ready([*lines, *also], timeout) if fd in lines)

    def overdue(self, now: float, time_limit: float | None) -> list[tuple[int, int]]:
        """The workers that have been in one piece of timed work for too long, each with the number of that piece."""
        elapsed, self._checked_at = now - self._checked_at, now
        for number in range(len(self.children) if time_limit else 0):
            work, (last_work, seconds) = self.status.timed[number], self._timers.get(number, (0, 0.0))
            # Only the time that was watched counts, or stopping the whole job would make every worker seem hung.
            seconds = seconds + min(elapsed, 2 * CHECK_SECONDS) if work and work == last_work else 0.0
            self._timers[number] = work, seconds
        return [(number, work) for number, (work, seconds) in self._timers.items() if seconds > (time_limit or seconds)]

    def deaths(self, now: float, time_limit: float | None) -> list[Death]:
        """The workers that are dead. It kills those that have passed the limit, and looks only every CHECK_SECONDS."""
        if now - self._checked_at < CHECK_SECONDS:
            return []
        dead = self.dead()
        for number, _ in self.overdue(now, time_limit):
            if number not in dead:
                self._hung.add(number)
                self.children[number].kill()
        return list(map(self.death_of, dead))

    def death_of(self, number: int) -> Death:
        child = self.children[number]
        failed_to_start = self.status.tasks[number] == NOT_STARTED and child.exit_code() == 1
        return Death(number, child.pid, None if number in self._hung else child.describe_exit(), failed_to_start)

    def stack_of(self, number: int) -> str:
        """A worker's stack, even if it hangs with the GIL. It is empty if the worker cannot say."""
        end = os.fstat(self.status.fd).st_size
        if self.status.tasks[number] != NOT_STARTED:
            self.children[number].kill(inside.SHOW_STACK)
            time.sleep(STACK_SECONDS)
        return os.pread(self.status.fd, 1 << 16, end).decode(errors="replace")

    def kill(self, number: int = signal.SIGKILL) -> None:
        for child in self.children:
            child.kill(number)

    def join(self) -> None:
        """Waits for workers that have been told to stop, kills those that take too long, and ends the template."""
        deadline = time.monotonic() + TIME_TO_EXIT
        if self._template and not self._template.has_forked:
            self._template.kill()  # now, so that it takes its time to go while the workers do
        for child in self.children:
            child.end(deadline - time.monotonic())
        if self._template:
            self._template.end()
