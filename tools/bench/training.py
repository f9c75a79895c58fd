"""Real training jobs: a cache of decoded JPEGs, a list that workers share, and batches of like length."""

import pickle
import random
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

import shmstage

STORED, CROPPED = 256, 224
RECORDS, READERS = 2_000_000, 4
TOKENIZER, MAX_TOKENS = "sentence-transformers/all-MiniLM-L6-v2", 4096


def crop_and_flip(sample: tuple[Any, int]) -> tuple[Any, int]:
    image, label = sample
    top, left = (random.randint(0, STORED - CROPPED) for _ in range(2))
    crop = image[top : top + CROPPED, left : left + CROPPED]
    return np.ascontiguousarray(crop[:, :: random.choice((1, -1))]), label


class Augmented:
    def __init__(self, samples: Any) -> None:
        self.samples = samples

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return crop_and_flip(self.samples[index])


def cached(share: float, photographs: Samples | None = None, shared_name: str = "") -> Any:
    """With room for that share of the samples."""
    photographs = photographs or loaders.photographs(STORED)
    limit = int(share * len(photographs) * (STORED * STORED * 3 + 256))
    return shmstage.CachedDataset(photographs, limit, transform=crop_and_flip, shared_name=shared_name)


def decoded_in_memory() -> Augmented:
    photographs = loaders.photographs(STORED)
    return Augmented([(photographs[0][0].copy(), index % 10) for index in range(len(photographs))])


def undecoded() -> Augmented:
    return Augmented(loaders.photographs(STORED))


def loader_of(ours: bool, dataset: Any) -> Any:
    import torch

    import shmstage.torch

    torch.set_num_threads(1)
    torch.manual_seed(0)
    kind = shmstage.torch.DataLoader if ours else torch.utils.data.DataLoader
    return kind(dataset, BATCH, shuffle=True, num_workers=WORKERS, persistent_workers=True)


def rate_of(loader: Any, at_least_seconds: float) -> float:
    start, count = time.monotonic(), 0
    while not count or time.monotonic() - start < at_least_seconds:
        for images, _ in loader:
            images.max()
            count += len(images)
    return count / (time.monotonic() - start)


def epochs(ours: bool, dataset: Callable[[], Any], later: bool) -> Figures:
    loader = loader_of(ours, dataset())
    first = rate_of(loader, 0)
    return {"samples/s": rate_of(loader, 2) if later else first}


def two_jobs() -> Figures:
    """They start together and have one order, so they meet at every sample."""
    photographs, decoded, name = loaders.photographs(STORED), FORK.Value("q"), f"bench-{random.getrandbits(64):x}"

    def decode(index: int) -> Any:
        with decoded.get_lock():
            decoded.value += 1
        return photographs.load(index)

    def job() -> Callable[[Any], float]:
        loader = loader_of(True, cached(1, Samples(len(photographs), decode), name))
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


def _beside_torch(title: str, share: float, later: bool) -> Case:
    ours, torchs = partial(epochs, True, partial(cached, share), later), partial(epochs, False, undecoded, later)
    return Case(title, {"shmstage, cached": ours, "torch": torchs})


CASES = {
    "cache-later": _beside_torch("JPEGs, later epochs", 1, later=True),
    "cache-first": _beside_torch("JPEGs, first epoch", 1, later=False),
    "cache-half": _beside_torch("JPEGs, later epochs, room for half", 0.5, later=True),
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
CASES["cache-later"].contenders["(decoded in memory)"] = partial(epochs, True, decoded_in_memory, True)
