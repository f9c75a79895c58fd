"""Real image pipelines give the batches that torch's loader gives, and so do real files that were open at the fork."""

import io
import time

import av
import h5py
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets, transforms, tv_tensors
from torchvision.transforms import v2

from shmstage.torch import DataLoader
from tests.loader.test_inherited import FORKED, Calls

NORMAL = {"mean": [0.5, 0.4, 0.3], "std": [0.2, 0.3, 0.4]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root, generator = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for index in range(18):
        (root / str(index % 3)).mkdir(exist_ok=True)
        pixels = generator.integers(0, 256, (90 + index, 130 - index, 3), np.uint8)
        Image.fromarray(pixels).save(root / str(index % 3) / f"{index}.jpg")
    return root


def version_1(folder):
    steps = [transforms.RandomResizedCrop(64), transforms.RandomHorizontalFlip(), transforms.RandAugment()]
    steps += [transforms.ToTensor(), transforms.Normalize(**NORMAL), transforms.RandomErasing()]
    return {"dataset": datasets.ImageFolder(folder, transforms.Compose(steps))}


def version_2(folder):
    steps = [v2.ToImage(), v2.RandomResizedCrop(64), v2.TrivialAugmentWide(), v2.ToDtype(torch.float32, scale=True)]
    return {"dataset": datasets.ImageFolder(folder, v2.Compose([*steps, v2.Normalize(**NORMAL)]))}


def mixed(folder):
    mix = v2.RandomChoice([v2.CutMix(num_classes=3), v2.MixUp(num_classes=3)])
    return version_2(folder) | {"collate_fn": lambda samples: mix(*torch.utils.data.default_collate(samples))}


def detection(folder):
    images = datasets.ImageFolder(folder, v2.ToImage())
    augment = v2.Compose([v2.RandomZoomOut(), v2.RandomHorizontalFlip(), v2.RandomPhotometricDistort()])

    def sample(index):
        image, label = images[index]
        boxes = tv_tensors.BoundingBoxes([[5, 5, 40, 50]] * (label + 1), format="XYXY", canvas_size=image.shape[1:])
        return augment(image, {"boxes": boxes, "masks": tv_tensors.Mask(image[:1] > 99), "label": label})

    return {"dataset": Calls(sample, len(images)), "collate_fn": lambda samples: tuple(zip(*samples, strict=True))}


def described(batch):
    if isinstance(batch, torch.Tensor):
        return type(batch), described(vars(batch)), batch.dtype, batch.shape, batch.stride(), batch.numpy().tobytes()
    if isinstance(batch, dict):
        return {key: described(value) for key, value in batch.items()}
    return (type(batch), [described(part) for part in batch]) if isinstance(batch, list | tuple) else batch


@pytest.mark.parametrize("workers", [{}, FORKED, FORKED | {"persistent_workers": True}], ids=str)
@pytest.mark.parametrize("pipeline", [version_1, version_2, mixed, detection])
def test_two_epochs_equal_torchs(folder, pipeline, workers):
    def epochs(kind):
        torch.manual_seed(0)
        loader = kind(**pipeline(folder), batch_size=4, shuffle=True, **workers)
        return described([list(loader), list(loader), torch.rand(1)])

    assert epochs(DataLoader) == epochs(torch.utils.data.DataLoader)


class SlowToSeek(io.FileIO):
    def seek(self, *where):
        offset = super().seek(*where)
        time.sleep(0.001)
        return offset


def test_an_hdf5_file_that_was_open_at_the_fork_reads_rightly(tmp_path):
    rows = np.random.default_rng(0).random((200, 3000))
    with h5py.File(path := tmp_path / "rows.h5", "w") as file:
        file.create_dataset("rows", data=rows, chunks=(1, 3000), compression="gzip")
    with SlowToSeek(path) as raw, h5py.File(raw) as through_python, h5py.File(path) as direct:
        for file in (direct, through_python):
            loader = DataLoader(Calls(file["rows"].__getitem__, 200), 4, **FORKED)
            assert np.array_equal(torch.cat(list(loader)), rows)


def test_a_video_that_was_open_at_the_fork_reads_rightly(tmp_path):
    with av.open(path := str(tmp_path / "noise.avi"), "w") as video:
        stream = video.add_stream("mjpeg", 1, width=256, height=256, pix_fmt="yuvj420p")
        for pixels in np.random.default_rng(0).integers(0, 256, (100, 256, 256, 3), np.uint8):
            video.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        video.mux(stream.encode())

    def frame(index):
        video.seek(index, stream=video.streams.video[0])
        return next(video.decode(video=0)).to_ndarray()

    with av.open(path) as video:
        video.streams.video[0].thread_count = 1  # threads do not outlive a fork
        found = torch.cat(list(DataLoader(Calls(frame, 100), 4, **FORKED)))
        assert np.array_equal(found, [frame(index) for index in range(100)])
