"""Batches on their way to a GPU, beside torch's loader. These cases fail where there is none."""

import time
from functools import partial

from harness import Case, Figures
from loaders import BATCH, images


def epoch(ours: bool, workers: int, pin_memory: bool) -> Figures:
    """The second epoch, with persistent workers, until the GPU has summed every batch."""
    import torch

    import shmstage.torch

    torch.set_num_threads(1)
    total = torch.zeros((), device="cuda")
    kind = shmstage.torch.DataLoader if ours else torch.utils.data.DataLoader
    loader = kind(images(True), BATCH, num_workers=workers, pin_memory=pin_memory, persistent_workers=True)
    for _ in range(2):
        start = time.monotonic()
        for batch, _ in loader:
            total += batch.to("cuda", non_blocking=True).sum()
        torch.cuda.synchronize()
    return {"samples/s": len(loader.dataset) / (time.monotonic() - start)}


CASES = {
    f"gpu-{workers}": Case(
        f"images to a GPU, {workers} workers",
        {
            f"{name}{', pinned' * pin_memory}": partial(epoch, name == "shmstage", workers, pin_memory)
            for name in ("shmstage", "torch")
            for pin_memory in (True, False)
        },
    )
    for workers in (2, 8)
}
