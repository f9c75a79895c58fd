"""Shared state: puts that drop, SharedArrays as arguments, empty polls, and the ops beside their methods."""

import contextlib
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import services
import streams
import transports
from costs import each
from harness import Case, Figures

import shmstage
from shmstage import ops

DEPTH = 256


def put(nbytes: int, drops: bool) -> Figures:
    """A put into a full area that drops; or an ordinary put, with its get."""
    value = streams.element(nbytes)
    area = shmstage.StagingArea("uint64", value.shape, capacity=DEPTH, on_full="drop_oldest" if drops else "wait")
    return each((lambda _: area.put(value)) if drops else (lambda _: (area.put(value), area.get())), 500_000)


class _Overflowing(transports.Iceoryx2):
    overflows = True


def iceoryx2_put(nbytes: int) -> Figures:
    (peer := _Overflowing(nbytes, DEPTH)).create()
    _subscriber, send, value = peer.receiver(0), peer.sender(0), streams.element(nbytes)
    return each(lambda _: send(value))


def passing(nbytes: int, shared_name: str = "") -> Figures:
    """The array is made after the workers have started, so they do not inherit it."""
    with shmstage.ProcessPoolExecutor(services.WORKERS) as executor:
        executor.submit(abs, 0).result()
        argument = shmstage.SharedArray.zeros(nbytes, "u1", shared_name=shared_name) if nbytes else [1]

        def run(_: int) -> None:
            for future in [executor.submit(len, argument) for _ in range(1000)]:
                future.result()

        return {"µs": each(run, 20)["µs"] / 1000}


def empty_poll(peers: int, is_subscription: bool) -> Figures:
    def poll(_: int) -> None:
        try:  # noqa: SIM105, as contextlib would cost as much
            reader.get(timeout=0)
        except TimeoutError:
            pass

    name, kind = f"bench-{os.getpid()}", shmstage.Broadcast if is_subscription else shmstage.StagingArea
    handles = [kind("float32", shared_name=name, temporary=True) for _ in range(peers)]
    reader, *_others = [handle.subscribe(latest=True) for handle in handles] if is_subscription else handles
    return each(poll, 50_000)


def staging(is_map: bool, by_ops: bool) -> Figures:
    values, dtypes, name = [np.ones(16, np.float32)], ["float32"], f"bench-{os.getpid()}"
    area: Any = (shmstage.MapStagingArea if is_map else shmstage.StagingArea)(dtypes, shared_name=name, temporary=True)
    ways: dict[tuple[bool, bool], Callable[[int], object]] = {
        (False, False): lambda _: (area.put(values), area.get()),
        (False, True): lambda _: (ops.stage(values, shared_name=name), ops.unstage(dtypes, shared_name=name)),
        (True, False): lambda key: (area.put(key, values), area.get(key)),
        (True, True): lambda key: (
            ops.map_stage(key, [0], values, dtypes, shared_name=name),
            ops.map_unstage(key, [0], dtypes, shared_name=name),
        ),
    }
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(area.unlink)
        return each(ways[is_map, by_ops])


def round_trip(is_sharded: bool) -> Figures:
    def step() -> None:
        ops.outfeed_enqueue(ops.infeed_dequeue("uint64", (8,)))

    def sharded() -> None:
        ops.infeed_enqueue_sharded(both, container=container)
        ops.outfeed_dequeue_sharded(["uint64"], [(16,)], container=container)

    def plain() -> None:
        ops.infeed_enqueue(one, 0, container=container)
        ops.outfeed_dequeue("uint64", (8,), 0, container=container)

    one, both, container = streams.element(64), streams.element(128), f"bench-{os.getpid()}"
    with shmstage.DeviceEmulator(step, 2, container=container):
        streams.latencies(sharded if is_sharded else plain, 1000)
        return streams.latencies(sharded if is_sharded else plain, 10_000)


CASES = {
    **{
        f"state-drop-{size}": Case(
            f"a put of {size} B that drops",
            {
                "shmstage": partial(put, size, True),
                "(a put and a get)": partial(put, size, False),
                "iceoryx2": partial(iceoryx2_put, size),
            },
            lower_is_better=True,
        )
        for size in (64, 4096)
    },
    "state-array": Case(
        "a task",
        {
            "with a 50 MB SharedArray": partial(passing, 50_000_000),
            "with a named one": lambda: passing(50_000_000, f"bench-{os.getpid()}"),
            "with one of 500 MB": partial(passing, 500_000_000),
            "tiny": partial(passing, 0),
        },
        lower_is_better=True,
    ),
    **{
        f"state-poll-{peers}": Case(
            f"an empty poll among {peers}",
            {"subscription": partial(empty_poll, peers, True), "StagingArea": partial(empty_poll, peers, False)},
            lower_is_better=True,
        )
        for peers in (1, 32)
    },
    **{
        f"state-ops-{name}": Case(
            f"a put and a get, {name}",
            {"ops": partial(staging, name == "map", True), "methods": partial(staging, name == "map", False)},
            lower_is_better=True,
        )
        for name in ("staging", "map")
    },
    "state-sharded": Case(
        "a round trip",
        {"sharded": partial(round_trip, True), "plain": partial(round_trip, False)},
        lower_is_better=True,
    ),
}
