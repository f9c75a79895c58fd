"""What the training programs have in common: data that tells who loaded it, a tiny model, and their report."""

import json
import os
import random
import sys
import traceback
import warnings
from pathlib import Path

import numpy as np
import torch

LENGTH = 24


def loaded_by_our_worker():
    return any(
        frame.f_globals["__name__"] == "shmstage._loader.workers.worker" for frame, _ in traceback.walk_stack(None)
    )


def sample(index):
    """It is augmented from all three global generators."""
    features = torch.tensor([index / LENGTH, random.random(), np.random.random(), torch.rand(())], dtype=torch.float32)
    return {"index": index, "features": features, "ours": loaded_by_our_worker()}


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        return sample(index)


def length_batches(**options):
    """They make an odd number of batches."""
    import shmstage

    return shmstage.LengthBatches([10] * LENGTH, 50, **options)


def outcome(run):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        try:
            result = run()
        except (ValueError, TypeError) as error:
            result = {"error": str(error)}
    return result | {"warnings": [str(warning.message) for warning in seen]}


class Stream(torch.utils.data.IterableDataset):
    """It has no length and no state."""

    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        return map(sample, range(info.id, LENGTH, info.num_workers) if info else range(LENGTH))


class Model(torch.nn.Module):
    """It records each batch that it is given."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
        self.indices, self.features, self.ours = [], [], []

    def forward(self, index, features, ours):
        self.indices.append(index.tolist())
        self.features.append(features.tolist())
        self.ours += ours.tolist()
        return {"loss": (self.layer(features)[:, 0] - index / LENGTH).square().mean()}

    def record(self):
        weights = [parameter.tolist() for parameter in self.parameters()]
        return {"indices": self.indices, "features": self.features, "weights": weights, "ours": sorted(set(self.ours))}


def seed_everything(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def command_line():
    """The loader class that the program is to use, and the folder that it may write to."""
    way, folder = sys.argv[1:]
    if way != "import":
        return torch.utils.data.DataLoader, Path(folder)
    from shmstage.torch import DataLoader

    return DataLoader, Path(folder)


def report(folder, results):
    (folder / f"rank{os.environ.get('LOCAL_RANK', 0)}.json").write_text(json.dumps(results))
    torch.distributed.barrier()
