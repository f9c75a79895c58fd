"""Tokenises the lines of FILE in workers, and pads each batch as the tokenizer itself would.

Needs `pip install transformers`.
"""

from pathlib import Path
from typing import Any

import click
import numpy as np
from text_files import MODEL, file_argument, read_lines
from transformers import AutoTokenizer

import shmstage

BATCH = 32


class Sentences:
    def __init__(self, lines: list[str]) -> None:
        self.lines, self.tokenizer = lines, AutoTokenizer.from_pretrained(MODEL)

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"ids": self.tokenizer(self.lines[index], truncation=True)["input_ids"], "text": self.lines[index]}


@click.command(help=__doc__)
@file_argument
def main(file: Path) -> None:
    dataset = Sentences(read_lines(file))
    padding = {"ids": dataset.tokenizer.pad_token_id}
    loader = shmstage.Loader(dataset, BATCH, num_workers=2, pad=True, padding_values=padding, return_shapes=True)
    tokens = slots = 0
    for batch, shapes in loader:
        expected = dataset.tokenizer(batch["text"], truncation=True, padding=True)["input_ids"]
        np.testing.assert_array_equal(batch["ids"], expected)
        tokens, slots = tokens + shapes["ids"].sum(), slots + batch["ids"].size
    click.echo(f"{len(dataset)} lines, {tokens} tokens in {slots} slots; every batch equals the tokenizer's own")


if __name__ == "__main__":
    main()
