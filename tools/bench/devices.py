"""The device emulator: round trips, large batches, and idling."""

import os
import time
from functools import partial

import costs
import psutil
import streams
import transports
from harness import Case, Figures

import shmstage
from shmstage import ops

NBYTES, DEPTH = streams.SIZES["38.5 MB"]


def round_trip() -> Figures:
    def step() -> None:
        ops.outfeed_enqueue(ops.infeed_dequeue("uint64", (8,)))

    def trip() -> None:
        ops.infeed_enqueue(array, 0, container=container)
        ops.outfeed_dequeue("uint64", (8,), 0, container=container)

    array, container = streams.element(64), f"bench-{os.getpid()}"
    with shmstage.DeviceEmulator(step, container=container):
        streams.latencies(trip, 10_000)
        return streams.latencies(trip, 100_000)


def large_batches() -> Figures:
    def step() -> None:
        ops.outfeed_enqueue(sum(ops.infeed_dequeue("uint64", (NBYTES // 8,)).sum() for _ in range(count)))

    array, container, count = streams.element(NBYTES), f"bench-{os.getpid()}", 200
    with shmstage.DeviceEmulator(step, container=container, capacity=DEPTH):
        for _ in ("warming", "measured"):
            start = time.monotonic()
            streams.repeat(partial(ops.infeed_enqueue, device_ordinal=0, container=container), array, count)
            if ops.outfeed_dequeue("uint64", (), 0, container=container) != count * array.sum():
                raise ValueError("the sum is wrong")
        return {"GB/s": count * NBYTES / (time.monotonic() - start) / 1e9}


def idle(processes: bool) -> Figures:
    with shmstage.DeviceEmulator(num_devices=8, container=f"bench-{os.getpid()}", processes=processes) as emulator:
        process = psutil.Process(emulator.pid)
        return {"% of a core": costs.cpu_share([process, *process.children()])}


CASES = {
    "device-round-trip": Case(
        "64 B, host to device to host",
        {"shmstage": round_trip, "multiprocessing.Queue": partial(streams.round_trip, transports.Transport)},
        lower_is_better=True,
    ),
    "device-large": Case(
        "38.5 MB to a device",
        {"infeed": large_batches, "StagingArea": partial(streams.stream, transports.Shmstage, NBYTES, DEPTH)},
    ),
    "device-idle": Case("8 idle devices", {"threads": partial(idle, False), "processes": partial(idle, True)}, True),
}
