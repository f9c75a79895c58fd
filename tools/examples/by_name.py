"""A loader program feeds a trainer program. Start `load` and `train` in two terminals, in either order."""

import click
import numpy as np

import shmstage

NAME, WEIGHTS = "regression batches", np.array([2, -3, 0.5], np.float32)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
def load() -> None:
    inputs = np.random.default_rng(0).standard_normal((4096, len(WEIGHTS)), np.float32)
    loader = shmstage.Loader([{"x": x, "y": x @ WEIGHTS} for x in inputs], 64, shuffle=True, num_workers=2)
    dtypes = {"x": "float32", "y": "float32"}
    area = shmstage.StagingArea(dtypes, capacity=8, producers=1, shared_name=NAME, temporary=True)
    with area.producing():  # its end closes the area, and its failure reaches the trainer
        for batch in loader:
            area.put(batch)


@main.command()
def train() -> None:
    area, weights = shmstage.attach(NAME, timeout=60), np.zeros_like(WEIGHTS)
    with area.consuming():  # its failure reaches the loader
        for batch in area:
            weights -= 0.2 * (batch["x"] @ weights - batch["y"]) @ batch["x"] / len(batch["y"])
    click.echo(f"learnt {weights.round(2).tolist()}")


if __name__ == "__main__":
    main()
