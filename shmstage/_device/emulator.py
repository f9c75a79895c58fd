"""DeviceEmulator: the owner's handle on an emulator process."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from shmstage._base.arguments import byte_count, flag, integer, refuse, seconds
from shmstage._base.errors import InvalidArgumentError, PeerLostError
from shmstage._base.memory_file import create_memory_file
from shmstage._base.process import describe_exit, start_module
from shmstage._broker.names import resolve_container
from shmstage._device import feeds, host, meter
from shmstage._device.device import Settings
from shmstage._device.trace import Trace

if TYPE_CHECKING:
    from typing_extensions import Self

DEVICE_LIMIT = 256
TIMEOUT_AFTER_AN_ERROR = 1.0
TIME_TO_ANSWER = 5.0


def _pickled(program: Any) -> bytes:
    import cloudpickle

    if program is not None and not callable(program):
        raise refuse("program", program, "a function that runs one step")
    try:
        return bytes(cloudpickle.dumps(program))
    except Exception as error:
        raise InvalidArgumentError(
            f"the program cannot be sent to the emulator: {error}. Create such objects inside the program."
        ) from error


def _bytes_per_second(bandwidth: Any) -> int:
    """Reads a bandwidth as bytes a second. A link's speed is often given in bits, so here a small b means those."""
    if isinstance(bandwidth, float) and 1 <= bandwidth < 1e18:
        bandwidth = int(bandwidth)
    size, unit = bandwidth, None
    if isinstance(bandwidth, str) and (match := re.fullmatch(r"(.*?)(b|bit|B)(?:/s|ps)?\s*", bandwidth)):
        size, unit = match.groups()
        if unit == "b" and size.islower() and "bps" not in bandwidth:
            raise refuse("bandwidth", bandwidth, '"10GB" for bytes, or "10Gb" for bits')
    count = byte_count("bandwidth", size)
    return integer("bandwidth", count if unit in (None, "B") else count // 8, least=1)


class DeviceEmulator:
    """A process that runs `program` again and again on each device. Use it in a `with` block.

    Entering waits until it is ready. Leaving finishes what was fed, and removes the process and its feeds.

    Args:
        program: One step. Each device gets its own copy. None echoes infeed to outfeed.
        num_devices: Up to 256. Each has an infeed and an outfeed, which `shmstage.ops` reaches.
        container: The namespace of the feeds. It has one live emulator at most.
        capacity: Elements per feed; 0 is no limit.
        memory_limit: Bytes per feed.
        resume: Go on with the feeds of an emulator that was killed.
        processes: Give each device a process, instead of a thread.
        step_time: The least time, in seconds, that a step computes for.
        bandwidth: Bytes per second of each device's link, such as "16GB". "10Gb" is in bits.
        shutdown_timeout: How long leaving waits for devices and readers.
        trace: A file for the timeline of each device's states, in Chrome's trace format, which Perfetto opens.

    Raises:
        AlreadyExistsError: On entering, another emulator has the namespace, or a killed one has left elements there.
        PeerLostError: A device has failed at its start.
    """

    def __init__(
        self,
        program: Callable[[], object] | None = None,
        num_devices: int = 1,
        *,
        container: str = "",
        capacity: int = 8,
        memory_limit: int | str | None = None,
        resume: bool = False,
        processes: bool = False,
        step_time: float = 0,
        bandwidth: float | str | None = None,
        shutdown_timeout: float = 30,
        trace: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(trace, str | os.PathLike | None):
            raise refuse("trace", trace, "the path of a file")
        self._trace = None if trace is None else os.path.abspath(trace)
        self._settings = Settings(
            _pickled(program),
            integer("num_devices", num_devices, 1, DEVICE_LIMIT),
            resolve_container(container),
            integer("capacity", capacity),
            0 if memory_limit is None else byte_count("memory_limit", memory_limit),
            flag("resume", resume),
            flag("processes", processes),
            seconds("step_time", step_time),
            0 if bandwidth is None else _bytes_per_second(bandwidth),
        )
        self._shutdown_timeout = seconds("shutdown_timeout", shutdown_timeout)
        self._table = meter.Table(num_devices)
        self._owner = 0
        self.pid: int | None = None
        """Of the emulator process, once it has been entered."""

    def __enter__(self) -> Self:
        import multiprocessing

        if self._owner:
            raise InvalidArgumentError("this emulator is running already. Leave it before entering it again.")
        trace = Trace(self._trace) if self._trace else None
        self._channel, theirs = multiprocessing.Pipe()
        with theirs, open(create_memory_file("shmstage-meter"), "rb") as table:
            self._table = meter.Table(self._settings.num_devices, table.fileno())
            fds = [theirs.fileno(), table.fileno(), *([trace.fileno()] if trace else [])]
            self._process = start_module(
                "shmstage._device.server", os.getpid(), *fds, pass_fds=fds, start_new_session=True
            )
        self.pid = self._process.pid
        try:
            self._channel.send(self._settings)
            if refusal := self._channel.recv():
                raise refusal
        except BaseException as error:
            self._reap()
            if type(error) in (EOFError, ConnectionResetError, BrokenPipeError):
                raise PeerLostError(
                    f"the emulator {describe_exit(self._process.returncode)} at its start", self.pid
                ) from None
            raise
        self._owner, self._table.trace = os.getpid(), trace
        host.device_count(self._settings.container, False)  # from now on, its death is news
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        if self._owner != os.getpid():
            return
        self._owner = 0
        timeout = min(self._shutdown_timeout, 1e6 if failure is None else TIMEOUT_AFTER_AN_ERROR)
        warning = None
        try:
            self._channel.send(timeout)
            if self._channel.poll(timeout + TIME_TO_ANSWER):
                warning = self._channel.recv()
        except (EOFError, ConnectionError):
            pass
        finally:
            unread = self._reap()
            if self._table.trace and (trouble := self._table.trace.end()):
                warnings.warn(trouble, RuntimeWarning, stacklevel=2)
        if unread:
            warning = (
                f"{feeds.label(self._settings.container)} {describe_exit(self._process.returncode)}. Its {unread} "
                f"unread elements are kept for resume=True; shmstage.reset({self._settings.container!r}) discards them."
            )
        if warning:
            warnings.warn(warning, RuntimeWarning, stacklevel=2)

    def _reap(self) -> int:
        """Ends the process. Returns how many elements a kill has left behind."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._channel.close()
        self._table.stop()
        unread = 0
        if control := feeds.take_control(self._settings.container):
            with control.area:
                unread = feeds.remove_unless_needed(self._settings.container, control)
        host.forget_removed()
        return unread

    def stats(self) -> list[meter.DeviceStats]:
        """Return each device's steps, bytes, and time spent busy, starved and blocked. It works after leaving too.

        The times start when any device first takes an input, so that the host's own start does not count.
        """
        # Not reaped here, so that its id still names its group.
        if self._owner == os.getpid() and os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            self._table.stop()
        return self._table.report()

    def reset_stats(self) -> None:
        """Start the figures of `stats()` afresh from now, as after a warm-up."""
        self._table.reset()
