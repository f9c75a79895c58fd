"""Where each device's time goes. Devices write a table in shared memory, which outlives them."""

import dataclasses
import mmap
import os
import time

STARTING, BUSY, STARVED, BLOCKED, TRANSFER, STOPPED, STATE, SINCE, STEPS, BYTES_IN, BYTES_OUT, PID = range(12)
_STATES = ("starting", "busy", "starved", "blocked", "transfer", "stopped")
_ROW = 16  # doubles, so that two devices share no cache line


@dataclasses.dataclass(frozen=True)
class DeviceStats:
    """One device so far. It is starved while it waits for infeed, and blocked while its outfeed is full."""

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

    def stop(self) -> None:
        """For devices that could not say so themselves."""
        for row in self.rows:
            if row[STATE] != STOPPED:
                switch(row, STOPPED)

    def report(self) -> list[DeviceStats]:
        return [_report(ordinal, list(row)) for ordinal, row in enumerate(self.rows)]


def switch(row: "memoryview[float]", state: int) -> float:
    now = time.monotonic()
    row[int(row[STATE])] += now - row[SINCE]
    row[STATE], row[SINCE] = state, now
    return now


def _report(ordinal: int, row: list[float]) -> DeviceStats:
    state, lasted = int(row[STATE]), time.monotonic() - row[SINCE] if row[SINCE] else 0.0
    row[state] += lasted
    times = row[BUSY], row[STARVED], row[BLOCKED], row[TRANSFER]
    counts = int(row[STEPS]), int(row[BYTES_IN]), int(row[BYTES_OUT])
    return DeviceStats(ordinal, int(row[PID]), _STATES[state], lasted, *counts, *times, row[BUSY] / (sum(times) or 1))
