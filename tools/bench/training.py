"""Real training jobs: a cache of decoded JPEGs, a list that workers share, and batches of like length."""

import pickle
import random
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import loaders
import numpy as np
from harness import FORK, Case, Figures, Worker
from loaders import BATCH, WORKERS, Samples
from photographs import folder_of

import shmstage

PHOTOGRAPHS, STORED, CROPPED = 1024, 256, 224
LATENCY = 0.02
RECORDS, READERS = 2_000_000, 4
TOKENIZER, MAX_TOKENS = "sentence-transformers/all-MiniLM-L6-v2", 4096


def crop_and_flip(sample: tuple[Any, int]) -> tuple[Any, int]:
    image, label = sample
    top, left = (random.randint(0, STORED - CROPPED) for _ in range(2))
    crop = image[top : top + CROPPED, left : left + CROPPED]
    return np.ascontiguousarray(crop[:, :: random.choice((1, -1))]), label


def image_folder(size: tuple[int, int] = (500, 375)) -> Any:
    from images import usual_steps
    from torchvision import datasets, transforms

    return datasets.ImageFolder(
        folder_of(PHOTOGRAPHS, size), usual_steps(transforms.RandomResizedCrop(min(CROPPED, *size)))
    )


def loader_of(ours: bool, dataset: Any, **options: Any) -> Any:
    import torch

    import shmstage.torch

    torch.set_num_threads(1)
    torch.manual_seed(0)
    kind = shmstage.torch.DataLoader if ours else torch.utils.data.DataLoader
    return kind(dataset, BATCH, shuffle=True, num_workers=WORKERS, persistent_workers=True, **options)


def rate_of(loader: Any, at_least_seconds: float) -> float:
    start, count = time.monotonic(), 0
    while not count or time.monotonic() - start < at_least_seconds:
        for images, _ in loader:
            images.max()
            count += len(images)
    return count / (time.monotonic() - start)


def room_for_half(ours: bool) -> Figures:
    dataset = image_folder()
    loader = loader_of(ours, shmstage.CachedDataset(dataset, PHOTOGRAPHS // 2 * 500 * 375 * 3) if ours else dataset)
    rate_of(loader, 0)
    return {"samples/s": rate_of(loader, 2)}


def second_job(ours: bool) -> Figures:
    """Its first epoch, from the making of its dataset's cache on. On both sides the files are in the page cache."""
    with tempfile.TemporaryDirectory() as path:
        dataset = image_folder()

        def job() -> float:
            start = time.monotonic()
            rate_of(loader_of(ours, shmstage.CachedDataset(dataset, 0, path=path) if ours else dataset), 0)
            return len(dataset) / (time.monotonic() - start)

        if ours:
            job()
        return {"samples/s": job()}


def slow_storage(ours: bool) -> Figures:
    """Each read waits for 20 ms. The JPEGs are small, so that two cores can decode them as fast as they come."""
    from torchvision import datasets

    def read(path: str) -> Any:
        time.sleep(LATENCY)
        return datasets.folder.default_loader(path)

    (dataset := image_folder((75, 56))).loader = read
    rate_of(loader := loader_of(ours, dataset, **{"num_threads": 16} if ours else {}), 0)
    return {"samples/s": rate_of(loader, 2)}


def cache_memory(samples: int) -> Figures:
    """Two epochs of 20 KB samples, of which 5,000 fit the limit."""
    import psutil

    def used() -> int:
        processes = psutil.Process(), *psutil.Process().children()
        return sum(process.memory_full_info().pss for process in processes)

    def growth(dataset: Any) -> int:
        before, loader = used(), shmstage.Loader(dataset, BATCH, True, num_workers=WORKERS, persistent_workers=True)
        for _ in range(2):
            sum(map(len, loader))
        return used() - before

    dataset = Samples(samples, lambda index: np.full(20_000, index % 251, np.uint8))
    without = growth(dataset)
    return {"MB more than without it": (growth(shmstage.CachedDataset(dataset, "100MB", freeze=True)) - without) / 1e6}


def two_jobs() -> Figures:
    """They start together and have one order, so they meet at every sample."""
    photographs, decoded, name = loaders.photographs(STORED), FORK.Value("q"), f"bench-{random.getrandbits(64):x}"

    def decode(index: int) -> Any:
        with decoded.get_lock():
            decoded.value += 1
        return photographs.load(index)

    def job() -> Callable[[Any], float]:
        samples = Samples(len(photographs), decode)
        cache = shmstage.CachedDataset(samples, 0, transform=crop_and_flip, shared_name=name, freeze=True)
        loader = loader_of(True, cache)
        return lambda _: rate_of(loader, 0)

    jobs = [Worker(job) for _ in range(2)]
    try:
        for each in jobs:
            each.answer()
        for each in jobs:
            each.ask(True)
        rates = [each.answer() for each in jobs]
    finally:
        for each in jobs:
            each.stop()
    return {"decodings of each sample": decoded.value / len(photographs), "samples/s, each job": min(rates)}


def records() -> Any:
    return ((f"train/n{index % 1000:08}/n{index % 1000:08}_{index}.JPEG", index % 1000) for index in range(RECORDS))


def private_bytes(pid: int) -> int:
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith(("Private_Clean", "Private_Dirty")))


def workers_growth(is_shared: bool) -> Figures:
    """In torch's loader, from when each worker has made one batch until the end of a shuffled epoch."""
    import psutil
    import torch

    warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than there are cores
    options: dict[str, Any] = {"num_workers": READERS, "persistent_workers": True, "collate_fn": len}
    items = shmstage.SharedList(records()) if is_shared else list(records())
    epoch = iter(torch.utils.data.DataLoader(items, 256, shuffle=True, **options))
    count = sum(next(epoch) for _ in range(READERS))
    before = {child.pid: private_bytes(child.pid) for child in psutil.Process().children()}
    if count + sum(epoch) != RECORDS or len(before) != READERS:
        raise ValueError("the epoch is wrong")
    return {"MB more in a worker, at most": max(private_bytes(pid) - first for pid, first in before.items()) / 1e6}


def lookup(is_shared: bool) -> Figures:
    """At random places. The other contender has a list of the pickles."""
    order, loads = np.random.default_rng(0).integers(RECORDS, size=1_000_000).tolist(), pickle.loads
    items: Any = shmstage.SharedList(records()) if is_shared else [pickle.dumps(each, 5) for each in records()]
    start = time.perf_counter()
    if is_shared:
        for index in order:
            items[index]
    else:
        for index in order:
            loads(items[index])
    return {"ns": 1e9 * (time.perf_counter() - start) / len(order)}


def padding(by_length: bool) -> Figures:
    """The paragraphs of Python's language reference. Random batches are as large as the others are on average."""
    from pydoc_data.topics import topics

    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained(TOKENIZER)
    tokenizer.no_padding()
    tokenizer.enable_truncation(512)
    paragraphs = sorted({paragraph for topic in topics.values() for paragraph in topic.split("\n\n")})
    lengths = np.array([len(each.ids) for each in tokenizer.encode_batch(paragraphs)])
    batches: Any = list(shmstage.LengthBatches(lengths, MAX_TOKENS))
    if not by_length:
        batches = np.array_split(np.random.default_rng(0).permutation(len(lengths)), len(batches))
    slots = sum(len(batch) * lengths[batch].max() for batch in batches)
    counts = {"paragraphs": len(lengths), "batches": len(batches)}
    return {"% of padding, to the tokens": 100 * (slots / lengths.sum() - 1)} | counts


CASES = {
    "cache-half": Case(
        "JPEGs, later epochs, room for half",
        {"shmstage, cached": partial(room_for_half, True), "torch": partial(room_for_half, False)},
    ),
    "cache-disk": Case(
        "JPEGs, a second job's first epoch",
        {"shmstage, from path=": partial(second_job, True), "torch": partial(second_job, False)},
    ),
    "cache-memory": Case(
        "a cache with a limit of 100 MB",
        {"50,000 samples": partial(cache_memory, 50_000), "5,000 samples": partial(cache_memory, 5_000)},
        lower_is_better=True,
    ),
    "threads": Case(
        "storage with 20 ms of latency",
        {"shmstage, 16 threads": partial(slow_storage, True), "torch": partial(slow_storage, False)},
    ),
    "cache-two-jobs": Case("two jobs with one cache", {"shmstage": two_jobs}),
    "list-memory": Case(
        "2 million records, 4 workers",
        {"SharedList": partial(workers_growth, True), "list": partial(workers_growth, False)},
        lower_is_better=True,
    ),
    "list-lookup": Case(
        "one of 2 million records",
        {"SharedList": partial(lookup, True), "unpickling": partial(lookup, False)},
        lower_is_better=True,
    ),
    "padding": Case(
        "batches of real text",
        {"LengthBatches": partial(padding, True), "random": partial(padding, False)},
        lower_is_better=True,
    ),
}
