"""Where each device's time goes. Devices write a table in shared memory, which outlives them."""

import dataclasses
import mmap
import os
import time

from shmstage._device.trace import Trace

# The columns of a row. The first six are states, and have the seconds ever spent in each.
STARTING, BUSY, STARVED, BLOCKED, TRANSFER, STOPPED, STATE, SINCE, STEPS, BYTES_IN, BYTES_OUT, PID = range(12)
# Others set these two: when the figures start, and whether any device has been fed.
START, HAS_BEEN_FED = 12, 13
START_SEEN = 14  # the START for which the next columns hold
ENTERED = 15  # when it last changed to another state
LAST_WAIT_BEGAN, LAST_WAIT_ENDED = 24, 25  # of its wait for an input that never came
BEFORE_START = 16  # from here, for each state, its seconds before that start
_STATES = ("starting", "busy", "starved", "blocked", "transfer", "stopped")
_ROW = 32  # doubles, so that two devices share no cache line


@dataclasses.dataclass(frozen=True)
class DeviceStats:
    """One device, from the emulator's first infeed or its last `reset_stats()`, until now or the end of its work.

    Attributes:
        ordinal: Its number, from 0.
        pid: Of the process that it runs in.
        state: What it is doing now: "starting", "busy", "starved", "blocked", "transfer" or "stopped".
        state_seconds: For how long it has been doing that.
        steps: Calls of the program that have returned.
        bytes_in: Taken from its infeed.
        bytes_out: Sent to its outfeed.
        busy_seconds: In the program, or in what `step_time` adds.
        starved_seconds: Waiting for infeed.
        blocked_seconds: Waiting for room in its outfeed.
        transfer_seconds: In the delays that `bandwidth` adds.
        utilisation: The busy share of those four times, from 0 to 1.
    """

    ordinal: int
    pid: int
    state: str
    state_seconds: float
    steps: int
    bytes_in: int
    bytes_out: int
    busy_seconds: float
    starved_seconds: float
    blocked_seconds: float
    transfer_seconds: float
    utilisation: float


class Table:
    def __init__(self, num_devices: int, fd: int = -1) -> None:
        if fd >= 0:
            os.ftruncate(fd, 8 * _ROW * num_devices)
        cells = memoryview(mmap.mmap(fd, 8 * _ROW * num_devices)).cast("d")
        self.rows = [cells[_ROW * ordinal : _ROW * (ordinal + 1)] for ordinal in range(num_devices)]
        self._counts_at_reset = [[0.0] * _ROW] * num_devices
        self.trace: Trace | None = None

    def switch(self, ordinal: int, state: int) -> float:
        """Puts a device in a state, and returns the time."""
        row = self.rows[ordinal]
        ending, now = int(row[STATE]), _switch(row, state)
        if ending != state:
            if self.trace and STARTING < ending < STOPPED:
                self.trace.add_span(ordinal, _STATES[ending], row[ENTERED], now)
            row[ENTERED] = now
        return now

    def note_first_infeed(self) -> None:
        now = time.monotonic()
        for row in self.rows:
            row[HAS_BEEN_FED], row[START] = True, now

    def reset(self) -> None:
        now = time.monotonic()
        self._counts_at_reset = [list(row) for row in self.rows]
        for row in self.rows:
            row[START] = now

    def stop(self) -> None:
        """Marks every device as stopped, which one that was killed cannot do itself."""
        for ordinal, row in enumerate(self.rows):
            if row[STATE] != STOPPED:
                self.switch(ordinal, STOPPED)

    def report(self) -> list[DeviceStats]:
        """The figures of each device.

        Once all have stopped, the times end with the last work of any, however late the stop came.
        """
        rows, end = list(map(list, self.rows)), float("inf")
        if all(row[STATE] == STOPPED for row in rows):
            end = max(row[LAST_WAIT_BEGAN] or row[ENTERED] for row in rows)
        return [_report(ordinal, row, self._counts_at_reset[ordinal], end) for ordinal, row in enumerate(rows)]


def _switch(row: "memoryview[float] | list[float]", state: int) -> float:
    """Adds up the time of the state that ends. Only the device writes its times, so it also notes a new start here."""
    start, now, since, ending = row[START], time.monotonic(), row[SINCE], int(row[STATE])
    if start != row[START_SEEN]:
        row[START_SEEN] = start
        for each in range(STATE):
            row[BEFORE_START + each] = row[each] + max(start - since, 0) * (each == ending)
    row[ending] += now - since
    row[STATE], row[SINCE] = state, now
    return now


def _report(ordinal: int, row: list[float], at_reset: list[float], end: float) -> DeviceStats:
    state, since = int(row[STATE]), row[SINCE]
    now = _switch(row, state)
    busy, starved, blocked, transfer = (row[each] - row[BEFORE_START + each] for each in range(BUSY, STOPPED))
    starved = max(starved - max(row[LAST_WAIT_ENDED] - max(end, row[START]), 0), 0)
    steps, bytes_in, bytes_out = (int(row[each] - at_reset[each]) for each in (STEPS, BYTES_IN, BYTES_OUT))
    lasted, counts = now - since if since else 0.0, (steps, bytes_in, bytes_out)
    times = busy, starved, blocked, transfer
    return DeviceStats(ordinal, int(row[PID]), _STATES[state], lasted, *counts, *times, busy / (sum(times) or 1))
