"""The demo's reader and device programs. Each runs in a process of its own, and knows only names."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

import shmstage
from shmstage import ops
from shmstage._base.process import die_with

CHUNK_BYTES = 1 << 20
HEAD_BYTES = 4096


def chunks(path: bytes) -> Iterator[bytes]:
    with open(path, "rb") as file:
        yield from iter(lambda: file.read(CHUNK_BYTES), b"")


def head(path: bytes) -> NDArray[np.uint8]:
    with open(path, "rb") as file:
        return np.frombuffer(file.read(HEAD_BYTES), np.uint8)


def checksum(rows: NDArray[Any]) -> Any:
    """A checksum of each row, which zero padding leaves unchanged."""
    return rows.astype(np.int64) @ np.arange(1, rows.shape[-1] + 1)


def step() -> None:
    numbers, heads = ops.infeed_dequeue_tuple(["int64", "uint8"], [(-1,), (-1, -1)])
    ops.outfeed_enqueue_tuple([numbers, checksum(heads)])


def main(parent: str, container: str, target: str) -> None:
    die_with(int(parent))
    # The consumer reports an OSError. The other two mean that it has given up, perhaps before we had started.
    with (
        contextlib.suppress(OSError, shmstage.CancelledError, shmstage.NotFoundError),
        shmstage.attach("paths", container) as paths,
        shmstage.attach(target, container).producing() as out,
    ):
        while True:
            try:
                number, path = paths.dequeue()
            except shmstage.OutOfRangeError:
                return
            name = path.item()
            if target == "heads":
                out.enqueue((number, head(name)))
                continue
            for chunk in chunks(name):
                out.put((number, np.frombuffer(chunk, np.uint8)))
            out.put((number, np.empty(0, np.uint8)))
