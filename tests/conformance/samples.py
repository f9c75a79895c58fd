"""Stores containers as a crash leaves them, for every later release to open. Never rewrite a sample.

It must run on the release's own code, built with crash points:

    PYTHONPATH=$(python tools/build_release.py --faults COMMIT) python tests/conformance/samples.py

So it uses only the public API, and reads the header by the offsets that frozen.h fixes.
"""

import asyncio
import ctypes
import gzip
import itertools
import os
import signal
import struct
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import shmstage

DTYPES, SHAPES = ["int64", "uint8"], [(), (-1,)]
LARGE, MEMORY_LIMIT = 20_000, 200_000
STAGED = range(1, 70)  # enough to split a map's index. Element 0 has been taken.
AWAITED, BATCH = 1000, 100
COUNT_OFFSET, JOURNAL_OFFSET, JOURNAL_BYTES, JOURNALS = 256, 7424, 4096, 8


def element(number):
    return np.int64(number), np.full(LARGE if number % 20 == 0 else number, number % 251, np.uint8)


def tensors():
    import torch

    return {
        "plain": torch.arange(6.0).reshape(2, 3).requires_grad_(),
        "bfloat16": torch.ones(9000, dtype=torch.bfloat16),
    }


def open_transaction_length(content):
    offsets = range(JOURNAL_OFFSET, JOURNAL_OFFSET + JOURNALS * JOURNAL_BYTES, JOURNAL_BYTES)
    return sum(struct.unpack_from("Q", content, offset)[0] for offset in offsets)


def create(kind):
    options = {"shared_name": f"wrecked-{kind}", "container": "stored", "memory_limit": MEMORY_LIMIT}
    return {
        "StagingArea": lambda: shmstage.StagingArea(DTYPES, **options),
        "FIFOQueue": lambda: shmstage.FIFOQueue(None, DTYPES, **options),
        "PaddingFIFOQueue": lambda: shmstage.PaddingFIFOQueue(None, DTYPES, SHAPES, **options),
        "MapStagingArea": lambda: shmstage.MapStagingArea(DTYPES, ordered=True, **options),
        "Queue": lambda: shmstage.Queue(**options),
    }[kind]()


def key_of(container, number):
    return [number] if isinstance(container, shmstage.MapStagingArea) else []


def insert(container, number, values=None):
    put = container.enqueue if hasattr(container, "enqueue") else container.put
    put(*key_of(container, number), values or element(number))


def take(container):
    return container.dequeue() if hasattr(container, "dequeue") else container.get()


def waits(container):
    """Each of these blocks. A waiting batch would hold up the victim's read, and a waiting writer its insert."""
    if isinstance(container, shmstage.PaddingFIFOQueue):
        return [lambda: container.dequeue_many(BATCH), lambda: asyncio.run(container.aio.dequeue())]
    writer = [lambda: insert(container, 500, (np.int64(500), np.zeros(MEMORY_LIMIT - 1000, np.uint8)))]
    return [*writer, lambda: asyncio.run(container.aio.peek(AWAITED))] if hasattr(container, "peek") else writer


def waiter_count(container):
    return sum(len(peer.waits) for peer in container.stats().peers)


def hold_everything_and_stop(container):
    with container.producing():
        held = [take(container)]
        if hasattr(container, "reserve"):
            held.append(container.reserve(*key_of(container, 400), [(), (LARGE,)]))
        for count, wait in enumerate(waits(container), 1):
            threading.Thread(target=wait).start()
            while waiter_count(container) < count:
                time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGSTOP)


def die_in_a_transaction(container, step):
    container.stats()  # which undoes the last victim's work
    faults = ctypes.addressof(ctypes.c_long.in_dll(ctypes.CDLL(shmstage._core.__file__), "faults"))
    ctypes.c_int.from_address(faults + 16).value = signal.SIGKILL
    ctypes.c_long.from_address(faults).value = step
    insert(container, STAGED.stop) if isinstance(container, shmstage.PaddingFIFOQueue) else take(container)


def in_child(function, *arguments):
    """Returns the pid once the child has died or stopped."""
    if not (pid := os.fork()):
        function(*arguments)
        os._exit(1)
    status = os.waitpid(pid, os.WUNTRACED)[1]
    assert os.WIFSTOPPED(status) or os.WIFSIGNALED(status)
    return pid


def wrecked(kind, folder):
    container = create(kind)
    (path,) = folder.iterdir()
    for number in range(STAGED.stop):
        insert(container, number)
    holder = in_child(hold_everything_and_stop, container)
    for step in itertools.count(1):
        in_child(die_in_a_transaction, container, step)
        content = path.read_bytes()
        if struct.unpack_from("Q", content, COUNT_OFFSET)[0] != len(STAGED):  # wrong, unless it is rolled back
            break
    os.kill(holder, signal.SIGKILL)
    os.waitpid(holder, 0)
    container.unlink()
    assert open_transaction_length(content)
    return content


def with_tensors(folder):
    with shmstage.Queue(shared_name="tensors", container="stored") as queue:
        queue.put(tensors())
    (path,) = folder.iterdir()
    return path.read_bytes()


def main():
    for module in list(sys.modules.values()):
        if module.__name__.startswith("shmstage") and hasattr(module, "LARGEST_RANGE"):
            module.LARGEST_RANGE = 1 << 24  # so that any machine can map the samples
    data = Path(__file__).parent.parent / "data" / f"format-{shmstage._core.FORMAT_VERSION}"
    data.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        os.environ["SHMSTAGE_DIR"] = folder
        kinds = ["StagingArea", "FIFOQueue", "PaddingFIFOQueue", "MapStagingArea", "Queue"]
        samples = {f"wrecked-{kind}": wrecked(kind, Path(folder)) for kind in kinds}
        samples["tensors"] = with_tensors(Path(folder))
    for name, content in samples.items():
        with (data / f"{name}.gz").open("xb") as file:
            file.write(gzip.compress(content, mtime=0))


if __name__ == "__main__":
    main()
