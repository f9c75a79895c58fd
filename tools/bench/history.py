"""shmstage against itself: what crowds, and things that have come and gone, do to time and memory."""

import asyncio
import contextlib
import os
import pickle
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from costs import each, growth
from harness import Case, Figures

import shmstage

MEGABYTE, TASKS_IN_ALL = 1 << 20, 16_000
IDLE_SECONDS = 3.5


async def _puts(area: Any, count: int) -> None:
    puts = asyncio.gather(*(area.aio.put(number) for number in range(count)))
    await asyncio.sleep(0)
    for _ in range(count):
        await area.aio.get()
    await puts


async def _gets(area: Any, count: int) -> None:
    gets = asyncio.gather(*(area.aio.get() for _ in range(count)))
    await asyncio.sleep(0)
    for number in range(count):
        await area.aio.put(number)
    await gets


async def _timeouts(area: Any, count: int) -> None:
    await asyncio.gather(*(area.aio.get(timeout=0.1) for _ in range(count)), return_exceptions=True)


def pending(crowd: Callable[[Any, int], Any], count: int) -> Figures:
    """From its start to its end, while `count` are pending at a time."""
    area, start = shmstage.StagingArea("int64", (), capacity=8), time.process_time()
    for _ in range(TASKS_IN_ALL // count):
        asyncio.run(crowd(area, count))
    return {"µs of CPU a task": 1e6 * (time.process_time() - start) / TASKS_IN_ALL}


def after_views(count: int) -> Figures:
    area = shmstage.StagingArea("int64", ())
    views = [area.put(number) or area.get(copy=False) for number in range(count)]
    views.clear()

    def time_out(_: int) -> None:
        with contextlib.suppress(TimeoutError):
            area.get(timeout=0)

    return each(time_out, 20_000) | {"µs for stats()": each(lambda _: area.stats(), 5000)["µs"]}


def returning(count: int) -> Figures:
    """Leases are given back in order, and a reader takes one for every two."""
    area = shmstage.StagingArea("int64", ())
    leases = [area.put(number) or area.lease() for number in range(count)]
    start = time.perf_counter()
    for position, lease in enumerate(leases):
        lease.abort()
        if position % 2:
            area.get()
    return {"µs": 1e6 * (time.perf_counter() - start) / count}


def beside_subscribers(count: int) -> Figures:
    async def main() -> Figures:
        readers = [asyncio.ensure_future(stream.subscribe().aio.get()) for _ in range(count)]
        await asyncio.sleep(0.1)
        figures = each(lambda _: stream.subscribe().close(), 1000)
        stream.put(1)
        await asyncio.gather(*readers)
        return figures

    stream = shmstage.Broadcast("int64", ())
    return asyncio.run(main())


def with_last_view(count: int) -> Figures:
    area = shmstage.StagingArea("int64", ())
    kept = [area.put(number) or area.get(copy=False) for number in range(count)][-1:]
    for _ in range(25):
        time.sleep(0.1)
        area.stats()
    return each(lambda _: area.stats(), 2000) | {"views": len(kept)}


def forking(count: int) -> Figures:
    import resource

    resource.setrlimit(resource.RLIMIT_NOFILE, (8192, 8192))
    pickled = pickle.dumps(area := shmstage.StagingArea("int64"))
    handles, start = [area, *(pickle.loads(pickled) for _ in range(count - 1))], time.perf_counter()
    if not (child := os.fork()):
        os._exit(0)
    seconds = time.perf_counter() - start
    os.waitpid(child, 0)
    return {"µs a handle": 1e6 * seconds / len(handles)}


def after_dtypes(count: int) -> Figures:
    area = shmstage.StagingArea()
    tracemalloc.start()
    for number in range(count):
        area.put(np.zeros(1, [(f"field{number}", "u1")]))
        area.get()
    return {"MB at most": tracemalloc.get_traced_memory()[1] / 1e6}


def beside_reservations(count: int) -> Figures:
    table = shmstage.MapStagingArea("int64", ())
    reservations = [table.reserve(-1 - key) for key in range(count)]
    figures = each(lambda key: (table.put(key, key), table.get(key)), 20_000)
    for reservation in reservations:
        reservation.abort()
    return figures


def among(count: int) -> Figures:
    container = f"bench-{os.getpid()}"

    def create(number: int) -> shmstage.StagingArea:
        return shmstage.StagingArea("int64", shared_name=str(number), container=container)

    try:
        for number in range(count):
            create(number).detach()
        attaching = each(lambda _: shmstage.attach("0", container).detach(), 500)["µs"]
        return each(lambda _: create(count).unlink(), 500) | {"µs to attach": attaching}
    finally:
        shmstage.reset(container)


def _against_the_bound(live: int, scattered: int = 0, area: Any = None, components: int = 0) -> Figures:
    """What this process's private containers take, once calls of an idle `area` have stopped giving pages back."""
    least, since = float("inf"), time.monotonic()
    while area and time.monotonic() < since + IDLE_SECONDS:
        time.sleep(0.1)
        if (committed := area.stats().committed_bytes) < least:
            least, since = committed, time.monotonic()
    files = [path.stat() for path in Path("/proc/self/fd").iterdir() if "memfd:shmstage" in os.path.realpath(path)]
    sizes = [size for size in {file.st_ino: file.st_blocks * 512 for file in files}.values() if size > 100_000]
    bound = 1.5 * live + 4e6 * len(sizes) + 8192 * scattered + 48 * components
    return {"x the bound": sum(sizes) / bound, "MB": sum(sizes) / 1e6, "MB staged and held": live / 1e6}


def partial_gets() -> Figures:
    table = shmstage.MapStagingArea({"image": "uint8", "label": "uint8"})
    for key in range(200):
        table.put(key, {"image": np.ones(MEGABYTE, "u1"), "label": np.ones(4096, "u1")})
        table.get(key, ["image"])
    return _against_the_bound(table.stats().nbytes)


def view_after_unlink() -> Figures:
    area = shmstage.StagingArea("uint8")
    for _ in range(201):
        area.put(np.ones(MEGABYTE, "u1"))
    view = area.get()
    area.unlink()
    return _against_the_bound(view.nbytes)


def kept_batches() -> Figures:
    loader, kept = shmstage.Loader(np.ones((16, MEGABYTE), "u1"), 1, num_workers=4, prefetch_factor=4), []
    for _ in range(8):
        for number, batch in enumerate(loader):
            if number == 0:
                kept.append(batch)
                time.sleep(0.2)
    del batch
    return _against_the_bound(sum(batch.nbytes for batch in kept))


def fork_during_clear() -> Figures:
    def in_child(action: Callable[[], object]) -> int:
        if not (pid := os.fork()):
            action()
            os._exit(0)
        return pid

    queue = shmstage.FIFOQueue(-1, "uint8")
    views = [queue.enqueue(np.ones(MEGABYTE, "u1")) or queue.dequeue() for _ in range(100)]
    queue.enqueue_many(np.zeros(8_000_000, "u1"))
    clearer = in_child(queue.clear)
    while queue.size() and not any(peer.holds_lock and peer.pid == clearer for peer in queue.stats().peers):
        time.sleep(0.002)
    for pid in (in_child(lambda: None), clearer):
        os.waitpid(pid, 0)
    views.clear()
    return _against_the_bound(0, area=queue)


def past_views() -> Figures:
    area = shmstage.StagingArea("int64", ())
    views = [area.put(number) or area.get(copy=False) for number in range(1_000_000)]
    views.clear()
    return _against_the_bound(0, area=area)


def scattered_views() -> Figures:
    area = shmstage.StagingArea("uint8")
    for _ in range(10_000):
        area.put(np.ones(4096, "u1"))
        area.put(np.ones(7680, "u1"))
    kept = [(area.get(copy=False), area.get())[0] for _ in range(10_000)]
    return _against_the_bound(sum(view.nbytes for view in kept), len(kept), area)


def small_components() -> Figures:
    area, element = shmstage.StagingArea(["int64"] * 128), [np.arange(4)] * 128
    for _ in range(2048):
        area.put(element)
    return _against_the_bound(area.stats().nbytes, components=2048 * 127)


CASES = {
    "growth-tasks-put": growth("aio.put by tasks pending", partial(pending, _puts), 800, 8000),
    "growth-tasks-get": growth("aio.get by tasks pending", partial(pending, _gets), 800, 8000),
    "growth-tasks-timeout": growth("aio timeouts by tasks pending", partial(pending, _timeouts), 800, 8000),
    "growth-past-views": growth("empty get(timeout=0) by past views", after_views, 20_000, 200_000),
    "growth-returned": growth("abort by leases given back", returning, 1600, 160_000),
    "growth-subscribers": growth("subscribe + close by subscribers waiting", beside_subscribers, 20, 2000),
    "growth-last-view": growth("stats() with one view kept, by past views", with_last_view, 1000, 100_000),
    "growth-fork": growth("fork by handles of one container", forking, 500, 1300),
    "growth-dtypes": growth("memory by dtypes seen", after_dtypes, 1000, 20_000),
    "growth-reservations": growth("a map's put + get by open reservations", beside_reservations, 1000, 50_000),
    "growth-containers": growth("create + unlink by containers", among, 100, 1000),
} | {
    f"bound-{trial.__name__.replace('_', '-')}": Case(f"memory: {title}", {"shmstage": trial}, lower_is_better=True)
    for trial, title in (
        (partial_gets, "4 KiB left of 200 keys of 1 MiB"),
        (view_after_unlink, "one view after unlink"),
        (kept_batches, "one batch kept from each of 8 epochs"),
        (fork_during_clear, "after a fork during a long clear"),
        (past_views, "after a million views"),
        (scattered_views, "4 KiB views between freed 7.5 KiB elements"),
        (small_components, "elements of 128 components of 32 bytes"),
    )
}
