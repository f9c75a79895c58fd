"""Loaders whose saved states, and whose seeded draws, every later release must reproduce.

`python -m tests.loader.stored` adds the file of the imported shmstage's state version. Never rewrite one.
"""

import gzip
import json

import numpy as np

import shmstage
from tests.helpers import DATA
from tests.loader.datasets import Buckets, Counting, Noisy, Shuffled, Stateful


def torch_loader(*args, sampler=None, seed_of_generator=None, **options):
    import torch

    if seed_of_generator is not None:
        options["generator"] = torch.Generator().manual_seed(seed_of_generator)
    sampler = sampler and sampler(torch.utils.data)
    return shmstage.torch.DataLoader(range(24), 4, *args, sampler=sampler, **options)


def of_ranks(rank, world):
    return torch_loader(sampler=lambda data: data.DistributedSampler(range(24), world, rank))


LOADERS = {
    "global": lambda: shmstage.Loader(range(24), 4, True),
    "generator": lambda: shmstage.Loader(range(24), 4, True, generator=np.random.default_rng(3)),
    "seed": lambda: shmstage.Loader(range(24), 4, True, seed=3, num_workers=2),
    "late draws": lambda: shmstage.Loader(range(64), 11, sampler=Buckets(), seed=3),
    "shard": lambda: shmstage.Loader(range(48), 4, True, shard=(1, 2)),
    "torch global": lambda: torch_loader(True),
    "torch persistent": lambda: torch_loader(True, seed_of_generator=3, num_workers=2, persistent_workers=True),
    "torch generator": lambda: torch_loader(True, seed_of_generator=3),
    "torch weighted": lambda: torch_loader(sampler=lambda data: data.WeightedRandomSampler([1] * 24, 24), seed=3),
    "torch ranks": lambda: of_ranks(0, 2),
}
SINCE_VERSION_2 = {
    "counted stream": lambda: shmstage.Loader(Counting(24), 4, num_workers=2),
    "stateful stream": lambda: shmstage.Loader(Stateful(), 4, num_workers=2, collate_fn=numbers_of),
}
SEEDED = {
    "in process": lambda: shmstage.torch.DataLoader(Noisy(8), 4, True, seed=3),
    "workers": lambda: shmstage.torch.DataLoader(Noisy(8), 4, True, seed=3, num_workers=2),
    "rank": lambda: shmstage.torch.DataLoader(Noisy(8), 2, True, seed=3, shard=(1, 2)),
    "stream": lambda: shmstage.torch.DataLoader(Shuffled(), 4, seed=3, num_workers=2),
}
NEXT_EPOCH_IS_UNKNOWN = ("global", "torch global")  # it depends on the global generators of the resumed program


def numbers_of(samples):
    return np.array([number for number, _ in samples])


def listed(batches):
    return [batch.tolist() for batch in batches]


def numpy_and_torch_draws(loader):
    return [[drawn[:, 1:].tolist() for _, drawn in loader] for _ in range(2)]


def saved_after(name, consumed):
    """`consumed` batches of the second epoch, or None for between the first two."""
    loader = (LOADERS | SINCE_VERSION_2)[name]()
    list(loader)
    loader.set_epoch(1)
    epoch = None if consumed is None else iter(loader)
    for _ in range(consumed or 0):
        next(epoch)
    state = loader.state_dict()
    epochs = [] if epoch is None else [listed(epoch)]
    if name not in NEXT_EPOCH_IS_UNKNOWN:
        epochs.append(listed(loader))
    return {"loader": name, "state": state, "epochs": epochs}


if __name__ == "__main__":
    version = LOADERS["seed"]().state_dict()["version"]
    names = [*LOADERS, *(SINCE_VERSION_2 if version > 1 else ())]
    last = {name: len(listed((LOADERS | SINCE_VERSION_2)[name]())) for name in names}
    samples = {
        "states": [saved_after(name, consumed) for name in names for consumed in (None, 0, 2, last[name])],
        "draws": {name: numpy_and_torch_draws(make()) for name, make in SEEDED.items()},
    }
    with open(DATA / f"loader-states-{version}.json.gz", "xb") as file:
        file.write(gzip.compress(json.dumps(samples).encode(), mtime=0))
