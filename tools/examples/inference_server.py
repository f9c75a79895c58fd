"""Serves embeddings of the lines of FILE to several clients, while its workers are killed at work.

A batch waits only milliseconds for further requests, and a killed worker's go to another. Needs
`pip install torch transformers`.
"""

import itertools
import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import numpy as np
import torch
from embed_lines import Embedder
from text_files import MODEL, file_argument, read_lines
from transformers import AutoTokenizer

import shmstage

CLIENTS = 6
LIFETIMES = 2, 5, None  # for each worker, the batch in which it is killed


def serve(service: shmstage.Service, embedder: Embedder, lifetime: int | None) -> None:
    def embed(rows: list[list[int]]) -> np.ndarray:
        if next(batches) == lifetime:
            os.kill(os.getpid(), signal.SIGKILL)
        return embedder.embed(np.array([row + [-1] * (max(map(len, rows)) - len(row)) for row in rows]))

    batches = itertools.count(1)
    service.serve(embed, max_batch_size=4, max_wait=0.005)


@click.command(help=__doc__)
@file_argument
def main(file: Path) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)
    rows = AutoTokenizer.from_pretrained(MODEL)(read_lines(file), truncation=True, max_length=256)["input_ids"]
    embedder, service = Embedder(), shmstage.Service()
    plain = np.vstack([embedder.embed(np.array([row])) for row in rows])

    fork = multiprocessing.get_context("fork")  # so that each worker has the model at once
    workers = [fork.Process(target=serve, args=(service, embedder, life), daemon=True) for life in LIFETIMES]
    for worker in workers:
        worker.start()
    with ThreadPoolExecutor(CLIENTS) as clients:
        vectors = list(clients.map(service.call, rows))
    service.close()
    kills = sum(worker.join() or worker.exitcode == -signal.SIGKILL for worker in workers)

    error = np.abs(np.vstack(vectors) - plain).max()
    click.echo(f"{len(vectors)} of {len(rows)} requests answered")
    click.echo(f"{kills} workers killed; {service.stats().redelivered} requests delivered again")
    click.echo(f"The largest difference from plain inference is {error:.1e}")
    raise SystemExit(int(error > 1e-4))


if __name__ == "__main__":
    main()
