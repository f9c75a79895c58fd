"""A hyperparameter sweep in which one loader decodes each JPEG once an epoch, for all trainers. In any order, start

\b
    sweep.py load FOLDER --trainers 2
    sweep.py train --rate 0.001
    sweep.py train --rate 0.01

FOLDER has a subfolder of JPEGs per class. Needs `pip install torch pillow`.
"""

from pathlib import Path

import click
import numpy as np
import torch
from train_on_jpegs import Photographs, small_network

import shmstage

DTYPES = {"images": "float32", "labels": "int64", "epoch": "int64", "classes": "int64"}
name_option = click.option("--name", default="sweep", help="By which the programs find each other.")


@click.group(help=__doc__)
def main() -> None:
    torch.set_num_threads(1)


@main.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--trainers", type=click.IntRange(1), default=3, help="It waits for so many.")
@click.option("--epochs", type=click.IntRange(1), default=10)
@name_option
def load(folder: Path, trainers: int, epochs: int, name: str) -> None:
    """Feed every trainer."""
    if not (dataset := Photographs(folder)):
        raise click.BadParameter("its subfolders hold no JPEG", param_hint="FOLDER")
    loader, count = shmstage.Loader(dataset, 8, shuffle=True, seed=0, num_workers=2, persistent_workers=True), 0
    stream = shmstage.Broadcast(DTYPES, capacity=8, subscribers=trainers, producers=1, shared_name=name, temporary=True)
    try:
        with stream, stream.producing():
            for epoch in range(epochs):
                for images, labels in loader:
                    stream.put({"images": images, "labels": labels, "epoch": epoch, "classes": len(dataset.classes)})
                    count += len(images)
    except OSError as error:
        raise click.ClickException(str(error).splitlines()[-1]) from None
    click.echo(f"decoded {count} images")


@main.command()
@click.option("--rate", type=click.FloatRange(0, min_open=True), default=0.001, help="Of learning.")
@name_option
def train(rate: float, name: str) -> None:
    """Train one network on what the loader sends."""
    torch.manual_seed(0)
    network, losses, count = None, dict[int, list[float]](), 0
    try:
        with shmstage.attach(name, timeout=None) as stream, stream.subscribe() as batches:
            for batch in batches:
                if network is None:
                    network = small_network(int(batch["classes"]))
                    optimiser = torch.optim.Adam(network.parameters(), rate)
                images, labels = torch.from_numpy(batch["images"]), torch.from_numpy(batch["labels"])
                loss = torch.nn.functional.cross_entropy(network(images), labels)
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
                losses.setdefault(int(batch["epoch"]), []).append(loss.item())
                count += len(images)
    except shmstage.PeerLostError as error:
        raise click.ClickException(f"the loader (pid {error.pid}) has failed. Start the sweep again.") from None
    if not losses:
        raise click.ClickException("the loader had finished already. Give it a larger --trainers.")
    first, last = (np.mean(losses[epoch]) for epoch in (min(losses), max(losses)))
    click.echo(f"rate {rate:g}: loss {first:.4f} -> {last:.4f} over {count} images")


if __name__ == "__main__":
    main()
