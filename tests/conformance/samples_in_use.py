"""Stores a fast path, open leases, a cache and a list, as a killed job leaves them. Never rewrite a sample.

It must run on the release's own code, built with crash points:

    PYTHONPATH=$(python tools/build_release.py --faults COMMIT):. python tests/conformance/samples_in_use.py
"""

import ctypes
import gzip
import os
import signal
import tempfile
from pathlib import Path

import numpy as np

import shmstage
from shmstage._broker import creation
from tests.conformance import samples

ON_THE_FAST_PATH = range(100, 105)


def items():
    return [{"path": "a.jpg", "box": np.arange(4.0)}, samples.tensors(), np.ones((3, 5000), "u1", order="F"), None]


def kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


def die_on_the_fast_path():
    area = shmstage.StagingArea("int64", (), shared_name="lane", container="stored", temporary=False)
    for _ in range(4):
        for number in range(10):
            area.put(number)
        for _ in range(10):
            area.get()
    for number in ON_THE_FAST_PATH:
        area.put(number)
    faults = ctypes.addressof(ctypes.c_long.in_dll(ctypes.CDLL(shmstage._core.__file__), "faults"))
    ctypes.c_int.from_address(faults + 16).value = signal.SIGKILL
    ctypes.c_long.from_address(faults).value = 1
    area.put(ON_THE_FAST_PATH.stop)


def die_with_open_leases():
    options = {"shared_name": "open-leases", "container": "stored", "temporary": False}
    queue = shmstage.PaddingFIFOQueue(None, samples.DTYPES, samples.SHAPES, **options)
    for number in range(4):
        queue.enqueue(samples.element(20 * number))
    _held = queue.lease(copy=False), queue.lease_up_to(2)
    kill_self()


def die_with_a_cache():
    cache = shmstage.CachedDataset(items(), "1MiB", shared_name="cache", container="stored", freeze=True)
    for index in range(len(cache)):
        cache[index]
    kill_self()


def die_with_a_list():
    _kept = shmstage.SharedList(items(), shared_name="list", container="stored")
    kill_self()


def main():
    creation.LARGEST_RANGE = 1 << 24  # so that any machine can map the samples
    data = Path(__file__).parent.parent / "data" / f"format-{shmstage._core.FORMAT_VERSION}"
    jobs = {
        "lane": die_on_the_fast_path,
        "open-leases": die_with_open_leases,
        "cache": die_with_a_cache,
        "list": die_with_a_list,
    }
    for name, job in jobs.items():
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, (data / f"{name}.gz").open("xb") as file:
            os.environ["SHMSTAGE_DIR"] = folder
            samples.in_child(job)
            (path,) = Path(folder).iterdir()
            file.write(gzip.compress(path.read_bytes(), mtime=0))


if __name__ == "__main__":
    main()
