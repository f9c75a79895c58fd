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


def record(length):
    return {"ids": [1] * length, "frames": np.ones((length, 3), "f4"), "image": np.ones((3, 5), "u1"), "label": 1}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("size", [1, 2])
def test_a_multiple_rounds_up_what_is_ragged_in_the_dataset_even_where_a_batch_is_not(workers, size):
    lengths = [3, 3, 9, 16, 8, 8]
    options = {"pad_to_multiple_of": 8, "padding_values": 7, "return_shapes": True, "num_workers": workers}
    for number, (batch, shapes) in enumerate(shmstage.Loader(list(map(record, lengths)), size, **options)):
        own = lengths[number * size : (number + 1) * size]
        width = 8 if max(own) <= 8 else 16
        assert batch["ids"].tolist() == [[1] * length + [7] * (width - length) for length in own]
        assert (batch["frames"].shape, batch["image"].shape) == ((size, width, 3), (size, 3, 5))
        assert shapes["ids"][:, 0].tolist() == own


def test_a_multiple_holds_for_tensors_and_streams_and_needs_padding():
    torch = pytest.importorskip("torch")
    rows = [torch.ones(length, dtype=torch.bfloat16) for length in (1, 2, 5, 5)]
    for dataset in (rows, iter(rows)):
        batches = shmstage.torch.DataLoader(dataset, 2, pad_to_multiple_of=4)
        assert [(batch.shape[1], batch.sum()) for batch in batches] == [(4, 3), (8, 10)]
    for options in ({"pad": False, "pad_to_multiple_of": 8}, {"pad_to_multiple_of": 0}):
        with pytest.raises(shmstage.InvalidArgumentError, match="pad_to_multiple_of"):
            shmstage.Loader(rows, **options)
