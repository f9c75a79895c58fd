"""Trains one small network on FOLDER, which has a subfolder of JPEGs per class: with torch's loader, with shmstage's,
and with its cache of decoded images too. All three reach the same loss.

Needs `pip install torch pillow`.
"""

import time
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from PIL import Image, ImageOps
from torch import nn

import shmstage.torch

SIDE = 64


class Photographs:
    def __init__(self, folder: Path) -> None:
        jpegs = [path for path in folder.glob("*/*") if path.suffix.lower() in (".jpg", ".jpeg")]
        self.paths = sorted(path for path in jpegs if not path.name.startswith("."))
        self.classes = sorted({path.parent for path in self.paths})

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        path = self.paths[index]
        try:
            with Image.open(path) as image:
                image.draft("RGB", (SIDE, SIDE))
                pixels = np.array(ImageOps.exif_transpose(image).convert("RGB").resize((SIDE, SIDE)), np.float32)
        except OSError as error:
            raise OSError(f"{str(path)!r} is not a whole image ({error}). Replace or remove it.") from None
        return pixels.transpose(2, 0, 1) / 255, self.classes.index(path.parent)


def small_network(classes: int) -> nn.Module:
    layers = nn.Conv2d(3, 8, 5, 4), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(16 * 7 * 7, classes))


def train(loader_class: Any, dataset: Any, classes: int, epochs: int) -> list[float]:
    torch.manual_seed(0)
    network = small_network(classes)
    optimiser, losses = torch.optim.Adam(network.parameters()), []
    sampler = torch.utils.data.RandomSampler(dataset, generator=torch.Generator().manual_seed(0))
    loader = loader_class(dataset, 8, sampler=sampler, num_workers=2, persistent_workers=True)
    for _ in range(epochs):
        total = 0.0
        for images, labels in loader:
            loss = nn.functional.cross_entropy(network(images.contiguous()), labels)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            total += loss.item()
        losses.append(total / len(loader))
    return losses


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--epochs", type=click.IntRange(1), default=10)
def main(folder: Path, epochs: int) -> None:
    if not (dataset := Photographs(folder)):
        raise click.BadParameter("its subfolders hold no JPEG", param_hint="FOLDER")
    torch.set_num_threads(1)
    torch.optim.Adam(
        small_network(1).parameters()
    )  # whose first use imports for a second, and would slow the first run
    runs = []
    for name, loader_class, samples in (
        ("torch", torch.utils.data.DataLoader, dataset),
        ("shmstage", shmstage.torch.DataLoader, dataset),
        ("shmstage, cached", shmstage.torch.DataLoader, shmstage.CachedDataset(dataset, "2GiB")),
    ):
        start = time.monotonic()
        try:
            runs.append(train(loader_class, samples, len(dataset.classes), epochs))
        except OSError as error:
            raise click.ClickException(str(error).splitlines()[-1]) from None
        click.echo(f"{name}: loss {runs[-1][0]:.6f} -> {runs[-1][-1]:.6f} in {time.monotonic() - start:.1f} s")
    raise SystemExit(int(not runs[0] == runs[1] == runs[2]))


if __name__ == "__main__":
    main()
