"""Elements from process to process: throughput, round trips, crowds, padded batches and objects."""

import dataclasses
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import transports
from harness import FORK, Case, Figures, passes
from transports import LARGE, Array, Transport

import shmstage

SIZES = {"64 B": (64, 1024), "4 KiB": (4096, 256), "602 KB": (602_112, 8), "38.5 MB": (38_535_168, 4)}
"""Bytes, and the depth of every contender's queue."""
BATCH = 64


def element(nbytes: int) -> Array:
    return np.arange(1, nbytes // 8 + 1, dtype=np.uint64)


def reader(nbytes: int) -> transports.Read:
    """Reads every byte of a large element."""
    total = element(nbytes).sum()
    return (lambda array: array.sum() == total) if nbytes > LARGE else None


def repeat(call: Callable[[Any], object], value: Any, count: int) -> None:
    for _ in range(count):
        call(value)


def rates(nbytes: int, sides: list[Any], unit: int) -> Figures:
    cold, warm = passes(sides, unit)
    cpu = {"µs of CPU each": 1e6 * warm.cpu_seconds / warm.count}
    if nbytes < LARGE:
        return {"/s": warm.count / warm.seconds} | cpu
    return {"GB/s": nbytes * warm.count / warm.seconds / 1e9, "GB/s cold": nbytes * unit / cold.seconds / 1e9} | cpu


def stream(kind: type[Transport], nbytes: int, depth: int, producers: int = 1, consumers: int = 1) -> Figures:
    transport = kind(nbytes, depth, producers, consumers)

    def produce(number: int) -> Callable[[int], None]:
        send, array = transport.sender(number), element(nbytes)
        return lambda count: repeat(send, array, count // producers)

    def consume(number: int) -> Callable[[int], None]:
        drain = transport.drainer(number, reader(nbytes))

        def work(count: int) -> None:
            if drain(count // consumers)[0] != 1:
                raise ValueError("the element is wrong")

        return work

    sides = [partial(produce, n) for n in range(producers)] + [partial(consume, n) for n in range(consumers)]
    return rates(nbytes, sides, depth + -depth % producers)


def stream_of_dicts(nbytes: int, depth: int) -> Figures:
    """The same bytes as three named arrays."""
    parts = dict(zip("abc", np.split(element(nbytes), [nbytes // 16, 3 * nbytes // 32]), strict=True))
    shapes = {name: part.shape for name, part in parts.items()}
    area = shmstage.StagingArea(dict.fromkeys(parts, "uint64"), shapes, capacity=depth)

    def consume(count: int) -> None:
        get = area.get
        for _ in range(count):
            last = get()
        if last["a"][0] != 1:
            raise ValueError("the element is wrong")

    return rates(nbytes, [lambda: partial(repeat, area.put, parts), lambda: consume], depth)


def memcpy(nbytes: int, depth: int) -> Figures:
    """One process, into as many buffers as a queue has, with nobody reading."""

    def copy() -> Callable[[int], None]:
        source, targets = element(nbytes), np.empty((depth, nbytes // 8), np.uint64)

        def work(count: int) -> None:
            for i in range(count):
                targets[i % depth] = source

        return work

    return rates(nbytes, [copy], depth)


def latencies(trip: Callable[[], object], count: int) -> Figures:
    clock, times = time.perf_counter, []
    for _ in range(count):
        start = clock()
        trip()
        times.append(clock() - start)
    middle, tail = np.percentile(times, [50, 99])
    return {"µs, median": 1e6 * middle, "µs, 99th percentile": 1e6 * tail}


def round_trip(kind: type[Transport]) -> Figures:
    out, back, results = kind(64, 8), kind(64, 8), FORK.SimpleQueue()

    def ask() -> Callable[[int], None]:
        send, receive, array = out.sender(0), back.receiver(0), element(64)
        return lambda count: results.put(latencies(lambda: (send(array), receive()), count))

    def echo() -> Callable[[int], None]:
        send, receive = back.sender(0), out.receiver(0)

        def work(count: int) -> None:
            for _ in range(count):
                send(receive())

        return work

    passes([ask, echo], 16)
    while not results.empty():
        figures: Figures = results.get()
    return figures


def padded(put: Callable[[Any], object], batch: Callable[[], Any]) -> Figures:
    lengths = np.random.default_rng(0).integers(16, 513, 16 * BATCH)
    sequences = [np.arange(length, dtype=np.int32) for length in lengths]

    def produce(count: int) -> None:
        for _ in range(count // len(sequences)):
            for sequence in sequences:
                put(sequence)

    def consume(count: int) -> None:
        for _ in range(count // BATCH):
            last = batch()
        if last.sum() != sum(sequence.sum() for sequence in sequences[-BATCH:]):
            raise ValueError("the batch is wrong")

    _, warm = passes([lambda: produce, lambda: consume], len(sequences))
    return {"sequences/s": warm.count / warm.seconds}


def padded_by_shmstage() -> Figures:
    queue = shmstage.PaddingFIFOQueue(1024, "int32", (-1,))
    return padded(queue.enqueue, partial(queue.dequeue_many, BATCH))


def padded_by_numpy() -> Figures:
    queue = transports.FasterFifo(1024, 1024).queue

    def batch() -> Any:
        rows: list[Any] = []
        while len(rows) < BATCH:
            rows += queue.get_many(max_messages_to_get=BATCH - len(rows))
        out = np.zeros((BATCH, max(map(len, rows))), np.int32)
        for i, row in enumerate(rows):
            out[i, : len(row)] = row
        return out

    return padded(queue.put, batch)


def small_dicts(kind: type[Transport]) -> Figures:
    queue, item = kind(64, 1024).queue, {"step": 7, "loss": 0.25, "name": "train"}

    def consume(count: int) -> None:
        for _ in range(count):
            queue.get()

    return rates(64, [lambda: partial(repeat, queue.put, item), lambda: consume], 1024)


def _every_peer(title: str, trial: Callable[..., Figures], *arguments: int, lower_is_better: bool = False) -> Case:
    return Case(
        title, {name: partial(trial, kind, *arguments) for name, kind in transports.ALL.items()}, lower_is_better
    )


def _one_to_one(size: str) -> Case:
    case = _every_peer(size, stream, *SIZES[size])
    if SIZES[size][0] > LARGE:
        case.contenders["(memcpy)"] = partial(memcpy, *SIZES[size])
    return dataclasses.replace(case, by_distance=True)


def _small(size: str, depth: int, peer: str) -> dict[str, Case]:
    """Beside the best peer at that size."""
    nbytes, key = SIZES[size][0], f"small-{size.replace(' ', '')}-of-{depth}"
    ours = {
        "StagingArea": partial(stream, transports.Shmstage),
        "FIFOQueue": partial(stream, transports.Fifo),
        "dict": stream_of_dicts,
    }
    theirs = {peer: partial(stream, transports.ALL[peer], nbytes, depth)}
    return {
        f"{key}-{name}": Case(
            f"{size}, capacity {depth}, {name}", {name: partial(trial, nbytes, depth)} | theirs, by_distance=True
        )
        for name, trial in ours.items()
    }


_QUEUES = {"shmstage.Queue": transports.Objects, "multiprocessing.Queue": Transport}
CASES = {
    **{f"stream-{size.replace(' ', '')}": _one_to_one(size) for size in SIZES},
    **_small("64 B", 2, "pyzmq"),
    **_small("64 B", 256, "pyzmq"),
    **_small("4 KiB", 2, "iceoryx2"),
    **_small("4 KiB", 256, "iceoryx2"),
    "round-trip": _every_peer("64 B round trip", round_trip, lower_is_better=True),
    "crowd-8-to-1": _every_peer("4 KiB, 8 producers to 1", stream, *SIZES["4 KiB"], 8, 1),
    "crowd-4-to-4": _every_peer("4 KiB, 4 producers to 4", stream, *SIZES["4 KiB"], 4, 4),
    "padded": Case("padded batches of 64", {"shmstage": padded_by_shmstage, "faster-fifo + NumPy": padded_by_numpy}),
    "objects-dict": Case("Queue, small dict", {name: partial(small_dicts, kind) for name, kind in _QUEUES.items()}),
    "objects-array": Case(
        "Queue, 602 KB array", {name: partial(stream, kind, *SIZES["602 KB"]) for name, kind in _QUEUES.items()}
    ),
}
