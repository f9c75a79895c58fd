"""The emulator process: it sets the feeds up, runs the devices, and winds them down."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from shmstage._base.errors import AlreadyExistsError, Error, ResourceExhaustedError
from shmstage._broker import files
from shmstage._containers.staging import StagingArea
from shmstage._device import feeds, host, meter
from shmstage._device.device import Device, Settings
from shmstage._device.trace import Trace
from shmstage._workers.supervisor import Supervisor

READER_PATIENCE = 0.5


def _in_own_process(ordinal: int, status: object, open_job: Callable[[], Callable[[int], None]], change: None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    open_job()(ordinal)


class Server:
    def __init__(self, settings: Settings, table: meter.Table) -> None:
        """Opens the feeds and starts the devices. It returns once every device is ready."""
        self._settings, self._table = settings, table
        self._runners: list[Any] = []  # threads or processes
        self._supervisor: Supervisor | None = None
        self.failures: dict[int, str] = {}  # by ordinal: how each device that has failed or died did so
        # A killed emulator's process may take a moment to go.
        control = next(filter(None, (feeds.take_control(settings.container) for _ in files.pauses(0.5))), None)
        if control is None:
            raise AlreadyExistsError(
                f"{feeds.label(settings.container)} is running. Stop it, or use another container."
            )
        self._control = control
        try:
            self._feeds = self._open_feeds()
            if table.trace:
                table.trace.begin(feeds.label(settings.container), settings.num_devices)
            self._start_devices()
        except BaseException:
            self.abandon()
            raise
        control.device_count = settings.num_devices

    def _open_feeds(self) -> list[feeds.Feeds]:
        settings = self._settings
        left = list(feeds.left_behind(settings.container))
        kept = settings.num_devices if settings.resume else 0
        if unread := sum(pair.unread() for pair in left[kept:]):
            raise AlreadyExistsError(
                f"{feeds.label(settings.container)} died, and left {unread} elements unread on its {len(left)} "
                f"devices. To go on with them, pass resume=True (--resume) and that many devices. To discard "
                f"them, call shmstage.reset({settings.container!r})."
            )
        self._control.device_count = 0
        feeds.remove([pair for pair in left if not kept or not pair.unread()])
        options: dict[str, Any] = {
            "capacity": settings.capacity,
            "memory_limit": settings.memory_limit,
            "container": settings.container,
        }
        return [
            feeds.Feeds.of(
                *(
                    StagingArea(shared_name=feeds.feed_name(side, n), temporary=False, **options)
                    for side in feeds.Feeds._fields
                )
            )
            for n in range(settings.num_devices)
        ]

    def _start_devices(self) -> None:
        def run(ordinal: int) -> None:
            Device(self._settings, ordinal, self._table).run()

        if self._settings.processes:
            self._supervisor = Supervisor(
                multiprocessing.get_context("fork"), self._settings.num_devices, _in_own_process, run
            )
        for ordinal in range(self._settings.num_devices):
            try:
                if self._supervisor:
                    self._supervisor.start(ordinal)
                    runner = self._supervisor.children[ordinal].process
                else:
                    (
                        runner := threading.Thread(target=run, args=(ordinal,), name=f"device-{ordinal}", daemon=True)
                    ).start()
                self._runners.append(runner)
            except (RuntimeError, OSError) as error:
                raise ResourceExhaustedError(
                    f"device {ordinal} cannot be started ({error}). Use fewer, or raise `ulimit -v` and `ulimit -u`."
                ) from error
        for ordinal, (runner, row) in enumerate(zip(self._runners, self._table.rows, strict=True)):
            for _ in files.pauses(None):
                alive = runner.is_alive()
                if row[meter.STATE] not in (meter.STARTING, meter.STOPPED) or row[meter.BUSY]:
                    break
                if not alive:
                    raise host.device_lost(self._settings.container, ordinal, self._feeds[ordinal].outfeed)

    def keep_watch(self) -> None:
        """Notices the devices that have died, and shows the command line how busy each is."""
        for ordinal, (runner, row) in enumerate(zip(self._runners, self._table.rows, strict=True)):
            if not runner.is_alive():
                self._note_failure(ordinal)
                if row[meter.STATE] != meter.STOPPED:
                    self._table.switch(ordinal, meter.STOPPED)
        for pair, device in zip(self._feeds, self._table.report(), strict=True):
            pair.infeed.show(device)

    def _note_failure(self, ordinal: int) -> None:
        outfeed = self._feeds[ordinal].outfeed
        if ordinal not in self.failures and outfeed.area.stats().producers_lost:
            self.failures[ordinal] = str(host.device_lost(self._settings.container, ordinal, outfeed))

    def _kill_devices(self) -> None:
        if self._supervisor:
            self._supervisor.kill()
            self._supervisor.join()

    def _wait_for_readers(self, owner: int, end: float) -> None:
        """Waits for the outfeeds to be read: by a reader in another process, or by a thread of the owner that keeps
        reading.
        """
        ours = {owner, os.getpid()}
        read, last_read = -1, 0.0
        for _ in files.pauses(end - time.monotonic()):
            unread = [info for pair in self._feeds if (info := pair.outfeed.area.stats()).size]
            if read != (read := sum(info.total_out for info in unread)):
                last_read = time.monotonic()
            strangers = any(peer.pid not in ours for info in unread for peer in info.peers)
            if not unread or (not strangers and time.monotonic() - last_read > READER_PATIENCE):
                return

    def finish(self, owner: int, timeout: float) -> str:
        """Runs what was fed, and removes everything. Returns a warning if a program failed or data is lost."""
        end = time.monotonic() + timeout
        for pair in self._feeds:
            pair.infeed.area.close()
        for runner in self._runners:
            runner.join(min(max(end - time.monotonic(), 0), threading.TIMEOUT_MAX, 1e6))
        self._wait_for_readers(owner, end)
        container = self._settings.container
        for ordinal in range(len(self._feeds)):
            self._note_failure(ordinal)
        warnings = [failure for _, failure in sorted(self.failures.items())]
        self._kill_devices()
        fed = sum(pair.infeed.area.size() + bool(pair.interrupted_step()) for pair in self._feeds)
        sent = sum(pair.outfeed.area.size() for pair in self._feeds)
        feeds.remove(self._feeds)
        self._control.area.unlink()
        if fed or sent:
            warnings.append(
                f"{feeds.label(container)} has stopped, and discards {fed} unfinished infeed and {sent} "
                "unread outfeed elements. Dequeue every result before leaving, or raise shutdown_timeout."
            )
        return "\n".join(warnings)

    def abandon(self) -> int:
        """Stops as a kill would. Returns how many elements are left to resume with; if none, it leaves nothing."""
        self._kill_devices()
        return feeds.remove_unless_needed(self._settings.container, self._control)


def main(owner: str, channel_fd: str, table_fd: str, *trace_fd: str) -> None:
    """Serves a DeviceEmulator: it sends the settings, and later the shutdown timeout."""
    channel = Connection(int(channel_fd))
    settings = channel.recv()
    table = meter.Table(settings.num_devices, int(table_fd))
    table.trace = Trace(int(*trace_fd)) if trace_fd else None
    try:
        server = Server(settings, table)
    except Error as error:
        channel.send(error)
        os._exit(1)
    try:
        channel.send(None)
        # The owner's forked children keep the channel open, so its end proves nothing.
        while not channel.poll(0.25):
            server.keep_watch()
            if os.getppid() != int(owner):
                raise EOFError
        timeout = channel.recv()
    except (EOFError, ConnectionError):
        server.abandon()
    else:
        warning = server.finish(int(owner), timeout)
        with contextlib.suppress(OSError):
            sys.stdout.flush()  # what the program printed; the owner ends us once it has the answer
        with contextlib.suppress(ConnectionError):
            channel.send(warning)
    # Device threads may be anywhere, and cannot be joined. The group is ours and our programs' children.
    os.killpg(os.getpid(), signal.SIGKILL)
