"""Wrapping a real image dataset in a cache changes none of its epochs."""

import os
import random

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or its import asks the internet for a newer release

import albumentations
import cv2
import monai
import numpy as np
import pytest
import soundfile
import timm.data
import torch
from albumentations.pytorch import ToTensorV2
from torch.utils import data
from torchvision import datasets, io, transforms, tv_tensors
from torchvision.transforms import v2

import shmstage
from shmstage import CachedDataset
from shmstage.torch import DataLoader
from tests.frameworks.test_torchvision import described, folder, version_1, version_2  # noqa: F401


def resized_first(root):
    steps = [transforms.Resize(70), transforms.RandomApply([transforms.Grayscale(3)], 0.02), transforms.RandomCrop(64)]
    label = transforms.Lambda(lambda label: label + torch.rand(()))
    return datasets.ImageFolder(root, transforms.Compose([*steps, transforms.ToTensor()]), label)


class Detection(datasets.ImageFolder):
    def __getitem__(self, index):
        path, label = self.samples[index]
        image = self.loader(path)
        boxes = tv_tensors.BoundingBoxes([[5, 5, 40, 50]] * (label + 1), format="XYXY", canvas_size=image.size[::-1])
        image, target = self.transforms(image, {"boxes": boxes, "label": label})
        return image, target


def detection(root):
    dataset = Detection(root)
    dataset.transforms = v2.Compose([v2.ToImage(), v2.Resize(50), v2.RandomZoomOut(), v2.RandomPhotometricDistort()])
    return dataset


class TwoViews:
    """It augments another dataset's samples twice, by keyword as for albumentations."""

    def __init__(self, root):
        self.images, crop = resized_first(root), transforms.RandomCrop(32)
        self.transform = lambda *, image: {"image": crop(image)}

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image, label = self.images[index]
        return {"views": [self.transform(image=image)["image"] for _ in range(2)], "label": label}


STEPS = monai.transforms.Compose(
    [monai.transforms.LoadImage(), monai.transforms.RandGaussianNoise(0.5), lambda x: x.as_tensor()]
)


def medical(root):
    return monai.data.Dataset(sorted(map(str, root.glob("*/*.jpg"))), STEPS.set_random_state(0))


class Clips:
    def __init__(self, root):
        self.paths = [root / f"{number}.flac" for number in range(6)]
        for number, path in enumerate(self.paths):
            soundfile.write(path, np.random.default_rng(number).normal(0, 0.1, 8000), 16_000)

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        start = int(torch.randint(7000, ()))
        return torch.from_numpy(soundfile.read(self.paths[index], dtype="float32")[0][start : start + 1000])


class Albumented(datasets.ImageFolder):
    def __init__(self, root):
        steps = [albumentations.Resize(40, 40), albumentations.RandomCrop(32, 32), albumentations.HorizontalFlip()]
        super().__init__(root, albumentations.Compose([*steps, ToTensorV2()], seed=0))

    def __getitem__(self, index):
        path, label = self.samples[index]
        return self.transform(image=cv2.imread(path))["image"], label


DATASETS = {
    "albumentations": Albumented,
    "v1": lambda root: version_1(root)["dataset"],
    "v2": lambda root: version_2(root)["dataset"],
    "resized first": resized_first,
    "no draws": lambda root: datasets.ImageFolder(root, transforms.ToTensor()),
    "detection": detection,
    "two views": TwoViews,
    "MONAI": medical,
    "soundfile": Clips,
    "decode_image": lambda root: datasets.ImageFolder(root, v2.RandomResizedCrop(32), loader=io.decode_image),
    "subset of several": lambda root: data.Subset(resized_first(root) + detection(root), range(10, 28)),
}


@pytest.mark.parametrize(("kind", "workers"), [(DataLoader, 0), (DataLoader, 2), (data.DataLoader, 2)])
@pytest.mark.parametrize("name", DATASETS)
def test_three_epochs_equal_the_unwrapped_datasets(folder, name, kind, workers, forking):  # noqa: F811
    def epochs(dataset):
        torch.manual_seed(0)
        loader = kind(dataset, 4, shuffle=True, num_workers=workers, collate_fn=list)
        return described([[list(loader) for _ in range(3)], torch.rand(1)])

    cached = CachedDataset(DATASETS[name](folder), "64MiB")
    assert epochs(cached) == epochs(DATASETS[name](folder))
    assert (cached.stats().misses, cached.stats().hits) == (len(cached), 2 * len(cached))


def test_it_is_a_torch_dataset(folder):  # noqa: F811
    cached = CachedDataset(resized_first(folder), 0)
    assert isinstance(cached, data.Dataset) and cached.classes == ["0", "1", "2"] and len(cached + cached) == 36


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("how", ["wrapped", "enabled"])
def test_timms_loader_which_assigns_the_transform_gives_the_same_epochs(folder, workers, is_training, how):  # noqa: F811
    def epochs(dataset):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        options = {"num_workers": workers, "persistent_workers": bool(workers), "device": torch.device("cpu")}
        options |= {"is_training": is_training, "auto_augment": "rand-m9-mstd0.5", "re_prob": 0.5}
        loader = timm.data.create_loader(dataset, (3, 32, 32), 3, **options)
        return described([list(loader) for _ in range(3)]), loader.loader

    expected, dataset = epochs(timm.data.ImageDataset(str(folder)))[0], timm.data.ImageDataset(str(folder))
    if how == "wrapped":
        assert epochs(cached := CachedDataset(dataset, 0))[0] == expected and cached.stats().hits == 2 * len(cached)
        return
    shmstage.torch.enable(cache="64MiB")
    try:
        found, loader = epochs(dataset)
    finally:
        shmstage.torch.disable()
    assert found == expected and loader._shmstage.stats.cache_hits == len(dataset)
