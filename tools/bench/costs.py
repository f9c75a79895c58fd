"""shmstage against itself: how costs grow, and what it takes to start, to wait and to hold memory."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import streams
import transports
from harness import FORK, Case, Figures

import shmstage

IDLE_SECONDS = 3.0
LARGE_SIZES = {"602 KB": 602_112, "6.2 MB": 6_220_800, "38.5 MB": 38_535_168}


def each(operation: Callable[[int], object], count: int = 200_000) -> Figures:
    for i in range(count // 10):
        operation(i)
    start = time.perf_counter()
    for i in range(count // 10, count // 10 + count):
        operation(i)
    return {"µs": 1e6 * (time.perf_counter() - start) / count}


def keyed(size: int, shuffled: bool) -> Figures:
    """One put and one get, in a map that stays at `size` keys."""
    table, value, count = shmstage.MapStagingArea("int64", (8,), ordered=True), np.arange(8), 300_000
    numbers = np.arange(size + 2 * count)
    keys = (np.random.default_rng(0).permutation(numbers) if shuffled else numbers).tolist()
    for key in keys[:size]:
        table.put(key, value)
    return each(lambda i: (table.put(keys[size + i], value), table.get(keys[i])), count)


def _filled(depth: int) -> tuple[shmstage.StagingArea, Any]:
    area, value = shmstage.StagingArea("int64", (8,)), np.arange(8)
    for _ in range(depth):
        area.put(value)
    return area, value


def peek(depth: int) -> Figures:
    area, _ = _filled(depth)
    return each(lambda _: area.peek(depth // 2))


def deep(depth: int) -> Figures:
    area, value = _filled(depth)
    return each(lambda _: (area.put(value), area.get()))


def holding(count: int) -> Figures:
    area, value = _filled(count)
    held = [area.get(copy=False) for _ in range(count)]
    return each(lambda _: (area.put(value), area.get(copy=False))) | {"arrays held": len(held)}


def filling(nbytes: int, in_place: bool) -> Figures:
    """Fills an element, in a reservation or in a buffer that is then put, and gets it."""
    area, buffer = shmstage.StagingArea("uint8", (nbytes,)), np.empty(nbytes, np.uint8)

    def operation(_: int) -> None:
        if in_place:
            with area.reserve() as element:
                element.fill(1)
        else:
            buffer.fill(1)
            area.put(buffer)
        area.get()

    return each(operation, 2_000_000_000 // max(nbytes, 100_000))


def reading(nbytes: int, way: str) -> Figures:
    """The reader's time to get an element that others could read too, to sum it, and to let it go."""
    value, area, stream = streams.element(nbytes), shmstage.StagingArea("uint64"), shmstage.Broadcast("uint64")
    subscription, times = stream.subscribe(), []

    def lease() -> None:
        with area.lease() as element:
            element.sum()

    put, read = (area.put, lease) if way == "lease" else (stream.put, lambda: subscription.get().sum())
    for _ in range(4_000_000_000 // nbytes):
        put(value)
        start = time.perf_counter()
        read()
        times.append(time.perf_counter() - start)
    return {"µs": 1e6 * float(np.median(times))}


def cpu_share(processes: list[psutil.Process]) -> float:
    """Per cent of one core, from the scheduler's own nanoseconds."""

    def used() -> int:
        tasks = [f"/proc/{process.pid}/task/{thread.id}" for process in processes for thread in process.threads()]
        return sum(int(np.loadtxt(f"{task}/schedstat")[0]) for task in tasks)

    time.sleep(0.5)
    before = used()
    time.sleep(IDLE_SECONDS)
    return (used() - before) / 1e7 / IDLE_SECONDS


def blocked() -> Figures:
    area = shmstage.StagingArea("int64")
    waiter = FORK.Process(target=area.get)
    waiter.start()
    share = cpu_share([psutil.Process(waiter.pid)])
    area.put(0)
    waiter.join()
    return {"% of a core": share}


def committed() -> Figures:
    """A million operations on elements of 4 KiB to 1 MiB, while up to 16 of them are held as views."""
    limit, random = 32 << 20, np.random.default_rng(0)
    area = shmstage.StagingArea("uint8", (-1,), memory_limit=limit)
    empty, held, staged, most_held, most = area.stats().committed_bytes, {}, 0, 0, 0
    # Not stats(), which is too slow here, and would also give idle pages back.
    (segment,) = (path for path in Path("/proc/self/fd").iterdir() if "memfd:shmstage" in os.path.realpath(path))
    zeros = np.zeros(1 << 20, np.uint8)
    sizes = (4096 * 256 ** random.random(1_000_000)).astype(int).tolist()
    for i, (size, coin) in enumerate(zip(sizes, random.random(len(sizes)).tolist(), strict=True)):
        if staged + size <= limit and (not staged or coin < (0.6 if i // 5000 % 2 else 0.45)):
            area.put(zeros[:size])
            staged += size
        else:
            held[size % 16] = area.get(copy=False)
            staged -= len(held[size % 16])
            most_held = max(most_held, sum(map(len, held.values())))
        most = max(most, os.stat(segment).st_blocks * 512)
    return {"x (limit + held)": most / (limit + most_held), "MB at most": most / 1e6, "KB when empty": empty / 1e3}


def starting() -> Figures:
    code = "import time, numpy; t = time.perf_counter(); import shmstage; print(time.perf_counter() - t)"
    with tempfile.TemporaryDirectory() as bytecode:
        for _ in ("compiling", "measured"):
            cached = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": bytecode}
            imported = float(subprocess.check_output([sys.executable, "-c", code], env=cached))
    name = f"bench-{os.getpid()}"
    with shmstage.StagingArea("int64", shared_name=name, temporary=True):
        attaching = each(lambda _: shmstage.attach(name).detach(), 500)["µs"]
    return {"ms to import, after NumPy": 1e3 * imported, "µs to attach and detach": attaching}


def growth(title: str, trial: Callable[[int], Figures], *sizes: int, lower_is_better: bool = True) -> Case:
    return Case(title, {f"{size:,}": partial(trial, size) for size in sizes}, lower_is_better)


CASES = {
    "growth-keys": growth("put + get by keys, ascending", partial(keyed, shuffled=False), 1000, 10_000, 1_000_000),
    "growth-random": growth("put + get by keys, random", partial(keyed, shuffled=True), 1000, 10_000, 1_000_000),
    "growth-peek": growth("peek by depth", peek, 1000, 1_000_000),
    "growth-depth": growth("put + get by depth", deep, 1000, 10_000, 1_000_000),
    "growth-held": growth("put + get by arrays held", holding, 1000, 10_000, 100_000),
    "growth-processes": growth(
        "4 KiB by producers", partial(streams.stream, transports.Shmstage, 4096, 320), 8, 80, lower_is_better=False
    ),
    **{
        f"fill-{size.replace(' ', '')}": Case(
            f"filling {size}", {way: partial(filling, nbytes, way == "reserve") for way in ("reserve", "put")}, True
        )
        for size, nbytes in {"4 KiB": 4096, **LARGE_SIZES}.items()
    },
    **{
        f"read-{way}-{size.replace(' ', '')}": Case(f"reading {size}", {way: partial(reading, nbytes, way)}, True)
        for way in ("lease", "subscription")
        for size, nbytes in LARGE_SIZES.items()
    },
    "idle": Case("a blocked process", {"shmstage": blocked}),
    "memory": Case("committed memory", {"shmstage": committed}),
    "start": Case("starting", {"shmstage": starting}),
}
