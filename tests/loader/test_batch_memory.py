"""What a batch holds on to, and what loading leaves of the dataset's tensors."""

import numpy as np
import psutil
import pytest

import shmstage
from tests.helpers import Child

IMAGE = 1 << 19


def shared_bytes_while_keeping(field, target_bytes):
    dataset = [(np.ones(IMAGE, np.uint8), np.ones(target_bytes, np.uint8))] * 400
    kept = []
    for batch in shmstage.Loader(dataset, 4, num_workers=1):
        assert batch[0].all() and batch[1].all()
        kept.append(batch[field])
    del batch
    assert all(array.all() for array in kept)
    return sum(mapping.rss for mapping in psutil.Process().memory_maps() if "shmstage-" in mapping.path)


@pytest.mark.parametrize(("field", "target_bytes"), [(1, IMAGE // 16), (1, IMAGE // 2), (0, IMAGE), (0, 2 * IMAGE)])
def test_a_field_that_is_kept_does_not_hold_the_others(field, target_bytes):
    assert Child(shared_bytes_while_keeping, field, target_bytes).result() < 400 * (IMAGE + target_bytes) / 5


@pytest.mark.parametrize("workers", [0, 1])
def test_the_datasets_tensors_can_still_be_resized(workers):
    torch = pytest.importorskip("torch")
    features = torch.ones(6, 2)
    assert len(list(shmstage.torch.DataLoader(torch.utils.data.TensorDataset(features), 2, num_workers=workers))) == 3
    assert features.resize_(100, 2).shape == (100, 2)
