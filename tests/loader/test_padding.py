"""What pad=True keeps of its samples, and what it refuses."""

import ml_dtypes
import numpy as np
import pytest

import shmstage
from shmstage import Loader

WORKERS = pytest.mark.parametrize("workers", [0, 1])


@WORKERS
def test_bfloat16_arrays_are_padded(workers):
    (batch,) = Loader([np.ones(length, ml_dtypes.bfloat16) for length in (3, 2)], 2, num_workers=workers, pad=True)
    assert batch.dtype == ml_dtypes.bfloat16 and batch.astype(int).tolist() == [[1, 1, 1], [1, 1, 0]]


@WORKERS
@pytest.mark.parametrize("lengths", [(1, 3), (3, 3)])
def test_a_padding_value_for_a_field_that_no_sample_has_is_refused(workers, lengths):
    samples = [{"labels": [1] * length} for length in lengths]
    with pytest.raises(shmstage.InvalidArgumentError, match=r"'label'.*'labels'"):
        list(Loader(samples, 2, num_workers=workers, pad=True, padding_values={"label": -100}))


@WORKERS
@pytest.mark.parametrize("lengths", [(1, 2), (2, 2)])
def test_a_subclass_of_tensor_keeps_its_type(workers, lengths):
    torch = pytest.importorskip("torch")
    from tests.loader.subclass import Audio

    clips = [torch.ones(length).as_subclass(Audio) for length in lengths]
    (batch,) = shmstage.torch.DataLoader(clips, 2, num_workers=workers, pad=True)
    assert type(batch) is Audio and batch.tolist() == [[1, lengths[0] - 1], [1, 1]]
