"""An ordinary PyTorch script, which does not import shmstage. It trains on FOLDER, with a subfolder of JPEGs per class.

It reaches the same loss, sooner, under `shmstage run --cache 2GiB --report`. Needs `pip install torchvision`.
"""

import time

import click
import torch
from torch import nn
from torchvision import datasets, transforms


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False))
@click.option("--epochs", type=click.IntRange(1), default=10)
def main(folder: str, epochs: int) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    steps = [transforms.Resize(72), transforms.RandomCrop(64), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    dataset = datasets.ImageFolder(folder, transforms.Compose(steps))
    loader = torch.utils.data.DataLoader(dataset, 16, shuffle=True, num_workers=2, persistent_workers=True)
    layers = nn.Conv2d(3, 8, 5, 4), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), nn.ReLU(), nn.Flatten()
    network = nn.Sequential(*layers, nn.Linear(16 * 7 * 7, len(dataset.classes)))
    optimiser, start = torch.optim.Adam(network.parameters()), time.monotonic()
    for epoch in range(epochs):
        total = 0.0
        for images, labels in loader:
            loss = nn.functional.cross_entropy(network(images), labels)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            total += loss.item()
        click.echo(f"epoch {epoch}: loss {total / len(loader)!r} after {time.monotonic() - start:.1f} s")


if __name__ == "__main__":
    main()
