"""Embeds the lines of FILE on two emulated devices, and compares that with plain inference.

Needs `pip install torch transformers`.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from text_files import MODEL, file_argument, read_lines
from transformers import AutoModel, AutoTokenizer

import shmstage
from shmstage import ops

DEVICES, BATCH, WIDTH = 2, 16, 384


class Embedder:
    """The device program. Each device gets a copy, and loads the model once."""

    model: Any = None

    def embed(self, tokens: Any) -> Any:
        self.model = self.model or AutoModel.from_pretrained(MODEL).eval()
        ids = torch.from_numpy(tokens)
        mask = ids >= 0
        with torch.no_grad():
            states = self.model(ids.clamp(min=0), attention_mask=mask).last_hidden_state
        return torch.nn.functional.normalize((states * mask[..., None]).sum(1)).numpy()

    def __call__(self) -> None:
        ops.outfeed_enqueue(self.embed(ops.infeed_dequeue("int64", (-1, -1))))


def feed(rows: list[list[int]], container: str) -> None:
    queue = shmstage.PaddingFIFOQueue(-1, "int64", (-1,), padding_values=-1)
    for row in rows:
        queue.enqueue(row)
    queue.close()
    for number, batch in enumerate(queue.batches(BATCH)):
        ops.infeed_enqueue(batch, number % DEVICES, container=container)


@click.command(help=__doc__)
@file_argument
def main(file: Path) -> None:
    lines = read_lines(file)
    rows = AutoTokenizer.from_pretrained(MODEL)(lines, truncation=True, max_length=256)["input_ids"]
    container = f"embed-{os.getpid()}"
    with ThreadPoolExecutor(1) as thread, shmstage.DeviceEmulator(Embedder(), DEVICES, container=container) as emulator:
        thread.submit(feed, rows, container)
        # Reading the devices in the order that they were fed keeps the order of the lines.
        ordinals = [start // BATCH % DEVICES for start in range(0, len(rows), BATCH)]
        vectors = np.vstack([ops.outfeed_dequeue("float32", (-1, WIDTH), n, container=container) for n in ordinals])
    plain = Embedder()
    error = np.abs(vectors - np.vstack([plain.embed(np.array([row])) for row in rows])).max()
    click.echo(f"{len(vectors)} lines; the largest difference from plain inference is {error:.1e}")
    for device in emulator.stats():
        click.echo(f"device {device.ordinal}: {device.steps} steps, {device.utilisation:.0%} busy")
    raise SystemExit(int(error > 1e-4))


if __name__ == "__main__":
    main()
