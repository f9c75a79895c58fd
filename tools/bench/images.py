"""Unchanged pipelines of torchvision, timm, Hugging Face, webdataset and albumentations, beside torch's loader."""

import io
import os
import statistics
import tarfile
import tempfile
import time
import timeit
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from harness import Case, Figures, isolated
from loaders import WORKERS, Samples
from photographs import files_in, folder_of

import shmstage

COUNT, BATCH, LATER_EPOCHS = 1024, 32, 3
NORMAL = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
Pipeline = tuple[Any, dict[str, Any]]  # a dataset, and the loader's arguments


class Preset:
    def __init__(self, compose: Any) -> None:
        self.compose = compose

    def __call__(self, image: Any) -> Any:
        return self.compose(image)


def torchvision(kind: str, root: Path, _: Path) -> Pipeline:
    """The presets of torchvision's references/classification, which hide their Compose in an object."""
    import torch
    from torchvision import datasets, transforms
    from torchvision.transforms import v2

    module = v2 if kind == "recipe" else transforms
    steps = [module.RandomResizedCrop(224), module.RandomHorizontalFlip()]
    if kind == "recipe":
        steps += [v2.TrivialAugmentWide(interpolation=transforms.InterpolationMode.BILINEAR), v2.PILToTensor()]
        steps += [v2.ToDtype(torch.float, scale=True), v2.Normalize(**NORMAL), v2.RandomErasing(0.1), v2.ToPureTensor()]
    else:
        steps = [transforms.Resize(256), transforms.CenterCrop(224)] if kind == "eval" else steps
        steps += [transforms.PILToTensor(), transforms.ConvertImageDtype(torch.float), transforms.Normalize(**NORMAL)]
    return datasets.ImageFolder(root, Preset(module.Compose(steps))), {"shuffle": kind != "eval"}


def timm(is_training: bool, root: Path, _: Path) -> Pipeline:
    """The samples of timm's train.py are bytes, since its prefetcher normalizes them on the device."""
    from timm import data

    options = {"auto_augment": "rand-m9-mstd0.5-inc1", "interpolation": "random"} if is_training else {}
    steps = data.create_transform(224, is_training, use_prefetcher=True, **{"interpolation": "bicubic"} | options)
    dataset = data.ImageDataset(str(root), transform=steps)
    return dataset, {"shuffle": is_training, "collate_fn": data.loader.fast_collate}


def usual_steps(*first: Any) -> Any:
    from torchvision import transforms

    last = transforms.RandomHorizontalFlip(), transforms.ToTensor(), transforms.Normalize(**NORMAL)
    return transforms.Compose([*(first or [transforms.RandomResizedCrop(224)]), *last])


def hugging_face(root: Path, scratch: Path) -> Pipeline:
    """As in the example of transformers, over Arrow files that hold the JPEGs."""
    import datasets
    import torch

    def collate(rows: list[Any]) -> Any:
        return torch.stack([row["pixels"] for row in rows]), torch.tensor([row["label"] for row in rows])

    datasets.disable_progress_bars()
    rows = [{"image": {"bytes": path.read_bytes(), "path": None}, "label": label} for path, label in files_in(root)]
    datasets.Dataset.from_list(rows).cast_column("image", datasets.Image()).save_to_disk(scratch)
    dataset, steps = datasets.load_from_disk(scratch), usual_steps()
    dataset.set_transform(lambda rows: rows | {"pixels": [steps(image.convert("RGB")) for image in rows["image"]]})
    return dataset, {"shuffle": True, "collate_fn": collate}


def web(root: Path, scratch: Path) -> Pipeline:
    import webdataset

    files, shards = files_in(root), [f"{scratch}/{number}.tar" for number in range(16)]
    for number, shard in enumerate(shards):
        with tarfile.open(shard, "w") as archive:
            for path, _ in files[number :: len(shards)]:
                archive.add(path, path.name)
    dataset = webdataset.WebDataset(shards, shardshuffle=False).shuffle(100).decode("pil").to_tuple("jpg")
    return dataset.map_tuple(usual_steps()), {}


def cifar(root: Path, _: Path) -> Pipeline:
    """4,096 samples of an array that has the size and the strides of CIFAR-10's."""
    import torch
    from PIL import Image
    from torchvision import datasets, transforms

    dataset = object.__new__(datasets.CIFAR10)  # its constructor would check the real archive
    datasets.VisionDataset.__init__(dataset, root, transform=usual_steps(transforms.RandomCrop(32, padding=4)))
    small = [np.array(Image.open(path).resize((32, 32))).transpose(2, 0, 1) for path, _ in files_in(root)[:100]]
    dataset.data, dataset.targets = np.moveaxis(np.array(small * 500), 1, 3), [0] * 50_000
    return torch.utils.data.Subset(dataset, range(4096)), {"shuffle": True, "batch_size": 128}


def albumented(root: Path, _: Path) -> Pipeline:
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    import albumentations as a
    import cv2

    def load(index: int) -> Any:
        return compose(image=cv2.cvtColor(cv2.imread(files[index][0]), cv2.COLOR_BGR2RGB))["image"]

    cv2.setNumThreads(0)
    steps = [a.SmallestMaxSize(256), a.Affine(scale=(0.95, 1.05), rotate=(-15, 15), p=0.5), a.RandomCrop(224, 224)]
    steps += [a.HorizontalFlip(), a.RandomBrightnessContrast(p=0.5), a.Normalize(**NORMAL), a.ToTensorV2()]
    files, compose = files_in(root), a.Compose(steps, seed=0)
    return Samples(len(files), load), {"shuffle": True}


PIPELINES: dict[str, tuple[str, Callable[[Path, Path], Pipeline]]] = {
    "tv_v1": ("torchvision, training", partial(torchvision, "train")),
    "tv_v1_eval": ("torchvision, evaluation", partial(torchvision, "eval")),
    "tv_v2_recipe": ("torchvision v2, TrivialAugment", partial(torchvision, "recipe")),
    "timm_train": ("timm, training", partial(timm, True)),
    "timm_eval": ("timm, evaluation", partial(timm, False)),
    "hf_set_transform": ("Hugging Face datasets", hugging_face),
    "webdataset_pil": ("webdataset", web),
    "cifar_50k": ("CIFAR-10's shape", cifar),
    "albumentations_cv2": ("albumentations and OpenCV", albumented),
}


def _root() -> Path:
    isolated(lambda: {"files": len(files_in(folder_of(COUNT)))})  # so that making it leaves nothing in this process
    return folder_of(COUNT)


def epochs(name: str, enabled: dict[str, Any] | None) -> Figures:
    """The median of the later epochs, and the first. `enabled` is None for torch's loader."""
    import torch

    import shmstage.torch

    warnings.filterwarnings("ignore", "the cache has nothing to keep")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        dataset, options = PIPELINES[name][1](_root(), Path(scratch))
        if enabled is not None:
            shmstage.torch.enable(**enabled)
        options = {"batch_size": BATCH, "num_workers": WORKERS, "persistent_workers": True} | options
        loader, rates = torch.utils.data.DataLoader(dataset, **options), []
        for _ in range(1 + LATER_EPOCHS):
            start = time.monotonic()
            rates.append(sum(len(batch[0]) for batch in loader) / (time.monotonic() - start))
    return {"samples/s": statistics.median(rates[1:]), "in the first epoch": rates[0]}


def one_file(is_cached: bool) -> Figures:
    """Pillow's `load` of an opened JPEG. A hit includes reading and hashing the file."""
    from PIL import Image

    def load(index: int) -> float:
        image, start = Image.open(io.BytesIO(files[index].read_bytes())), time.perf_counter()
        image.load()
        return time.perf_counter() - start

    files = [path for path, _ in files_in(_root())]
    dataset: Any = shmstage.CachedDataset(Samples(COUNT, load), 0) if is_cached else Samples(COUNT, load)
    *_, seconds = (sum(times.sum() for times, _ in shmstage.Loader(dataset, BATCH)) for _ in range(3))
    return {"µs": 1e6 * seconds / COUNT}


def wrapping(count: int) -> Figures:
    """From the making of the cache until a new worker's first batch, for an ImageFolder that lists so many files."""
    from torchvision import datasets

    dataset = datasets.ImageFolder(_root(), usual_steps())
    dataset.samples = [(f"{path}", label) for path, label in dataset.samples * (count // COUNT)]
    with tempfile.TemporaryDirectory() as path:
        start = time.monotonic()
        cache = shmstage.CachedDataset(dataset, "1GiB", path=path)
        wrapped = time.monotonic()
        next(iter(shmstage.Loader(cache, 1, num_workers=1)))
        return {"ms": 1e3 * (time.monotonic() - start), "ms of it to wrap": 1e3 * (wrapped - start)}


def resizing(library: str, filter: str) -> Figures:
    """From 500x375 to 224x224, in one thread. Only Pillow's has the same bytes, and OpenCV's does not antialias."""
    import cv2
    import torch
    from PIL import Image

    from shmstage import _pixels

    cv2.setNumThreads(0), torch.set_num_threads(1)
    image = Image.open(files_in(_root())[0][0]).resize((500, 375))
    array, number = np.array(image), Image.Resampling[filter.upper()]
    batch, interpolate = torch.from_numpy(array)[None].permute(0, 3, 1, 2), torch.nn.functional.interpolate
    calls = {
        "shmstage": lambda: _pixels.resize(np.empty((224, 224, 4), np.uint8), array, number, False),
        "Pillow": lambda: image.resize((224, 224), number),
        "OpenCV": lambda: cv2.resize(array, (224, 224), interpolation=number - 1),
        "torch": lambda: interpolate(batch, (224, 224), mode=filter, antialias=True),
    }
    return {"µs": 1e6 * statistics.median(timeit.repeat(calls[library], number=1, repeat=300))}


SIDES = {
    "shmstage, cached": {"cache": "2GiB"},
    "shmstage": {},
    "(fast_images=False)": {"fast_images": False},
    "torch": None,
}
RESIZERS = ("shmstage", "Pillow", "OpenCV", "torch")
CASES = (
    {
        f"images-{name}": Case(title, {side: partial(epochs, name, enabled) for side, enabled in SIDES.items()})
        for name, (title, _) in PIPELINES.items()
    }
    | {
        f"resize-{filter}": Case(
            f"a {filter} resize", {name: partial(resizing, name, filter) for name in RESIZERS}, lower_is_better=True
        )
        for filter in ("bilinear", "bicubic")
    }
    | {
        "cache-hit": Case(
            "a 500x375 JPEG",
            {"shmstage, a hit": partial(one_file, True), "Pillow": partial(one_file, False)},
            lower_is_better=True,
        ),
        "cache-wrapping": Case(
            "a cache's first batch",
            {"1.28 million files": partial(wrapping, 1_280_000), "1,024 files": partial(wrapping, COUNT)},
            lower_is_better=True,
        ),
    }
)
