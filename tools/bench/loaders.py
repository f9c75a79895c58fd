"""The loader beside torch's: the same dataset and workers, persistent, second epoch, every batch read."""

import ctypes
import io
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from harness import Case, Figures

WORKERS, BATCH = 2, 64
CLONE_NEWNS, MS_PRIVATE_RECURSIVE = 0x20000, 0x44000


class Samples:
    def __init__(self, length: int, load: Callable[[int], Any]) -> None:
        self.length, self.load = length, load

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.load(index), index % 10


def images(as_tensors: bool) -> Samples:
    import torch

    stored = np.random.default_rng(0).random((32, 3, 224, 224), np.float32)
    source = torch.from_numpy(stored) if as_tensors else stored
    return Samples(6400, lambda index: source[index % len(stored)])


def rows() -> Samples:
    stored = np.random.default_rng(0).random((128_000, 32), np.float32)
    return Samples(len(stored), stored.__getitem__)


def photographs(side: int = 224) -> Samples:
    from matplotlib import get_data_path
    from PIL import Image

    jpeg = Path(get_data_path(), "sample_data", "grace_hopper.jpg").read_bytes()
    return Samples(1280, lambda _: np.array(Image.open(io.BytesIO(jpeg)).resize((side, side))))


def _shared_bytes() -> int:
    return int(psutil.virtual_memory().shared)


def _private_bytes(process: psutil.Process) -> int:
    lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith(("Pss_Anon", "Pss_File")))


def _shrink_dev_shm() -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    if (
        libc.unshare(CLONE_NEWNS)
        or libc.mount(None, b"/", None, ctypes.c_ulong(MS_PRIVATE_RECURSIVE), None)
        or libc.mount(b"tmpfs", b"/dev/shm", b"tmpfs", ctypes.c_ulong(0), b"size=64m")
    ):
        raise OSError(f"cannot mount a small /dev/shm: {os.strerror(ctypes.get_errno())}")


def epoch(ours: bool, dataset: Callable[[], Samples], small_shm: bool = False) -> Figures:
    if small_shm:
        _shrink_dev_shm()
    import torch

    import shmstage.torch

    torch.set_num_threads(1)
    kind = shmstage.torch.DataLoader if ours else torch.utils.data.DataLoader
    shared, peak, me = _shared_bytes(), 0, psutil.Process()
    loader = kind(dataset(), BATCH, num_workers=WORKERS, persistent_workers=True, timeout=30)
    # Memory is sampled in the first epoch, so that sampling does not slow the second.
    for number, (batch, _) in enumerate(loader):
        batch.max()
        if number % (len(loader) // 100 + 1) == 0:
            peak = max(peak, sum(map(_private_bytes, [me, *me.children()])) + _shared_bytes() - shared)
    start, count = time.monotonic(), 0
    for batch, _ in loader:
        batch.max()
        count += len(batch)
    return {"samples/s": count / (time.monotonic() - start), "MB at peak": peak / 1e6}


def _both(title: str, *arguments: Any) -> Case:
    return Case(title, {"shmstage": partial(epoch, True, *arguments), "torch": partial(epoch, False, *arguments)})


CASES = {
    "loader-numpy": _both("loader, NumPy images", partial(images, False)),
    "loader-tensors": _both("loader, tensor images", partial(images, True)),
    "loader-rows": _both("loader, rows of 32 floats", rows),
    "loader-jpeg": _both("loader, bound by JPEG decoding", photographs),
    "loader-small-shm": _both("loader, images, 64 MB /dev/shm", partial(images, False), True),
}
