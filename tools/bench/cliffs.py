"""Streams that are not one fixed-size array from one producer, with a capacity of 256. Run them with --release."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import streams
import transports
from harness import Case, Figures
from sharing import Leases

import shmstage

DEPTH = 256


def _through(container: Any, values: list[Any]) -> Figures:
    def produce(count: int) -> None:
        put = container.put
        for value in itertools.islice(itertools.cycle(values), count):
            put(value)

    def consume(count: int) -> None:
        get = container.get
        for _ in range(count):
            get()

    return streams.rates(0, [lambda: produce, lambda: consume], DEPTH)


def dicts() -> Figures:
    return _through(shmstage.Queue(DEPTH), [{"x": np.arange(16, dtype=np.float32), "label": 3, "name": "n01440764"}])


def sequences() -> Figures:
    lengths = np.random.default_rng(0).integers(16, 513, 1024)
    area = shmstage.StagingArea("int32", (-1,), capacity=DEPTH)
    return _through(area, [np.arange(length, dtype=np.int32) for length in lengths])


def _case(title: str, trial: Callable[[], Figures]) -> Case:
    return Case(title, {"shmstage": trial}, by_distance=True, rounds=3)


CASES = {
    "cliff-dicts": _case("a Queue of dicts with an array, a number and a string", dicts),
    "cliff-crowd": _case("4 KiB, 80 producers to 1", partial(streams.stream, transports.Shmstage, 4096, DEPTH, 80)),
    "cliff-lengths": _case("16 to 512 int32", sequences),
    "cliff-lease": _case("4 KiB, leased", partial(streams.stream, Leases, 4096, DEPTH)),
    "cliff-12KiB": _case("12 KiB", partial(streams.stream, transports.Shmstage, 12 << 10, DEPTH)),
}
