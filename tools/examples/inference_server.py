"""Serves embeddings of the lines of FILE to several clients, while its workers are killed at work.

Workers lease batches that have a deadline, so a lone request waits only milliseconds, and a killed worker's requests go
to another. Needs `pip install torch transformers`.
"""

import multiprocessing
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from embed_lines import WIDTH, Embedder
from text_files import MODEL, file_argument, read_lines
from transformers import AutoTokenizer

import shmstage

WORKERS, CLIENTS, BATCH, MAX_WAIT = 2, 6, 4, 0.005
REQUESTS_BETWEEN_KILLS = 20


def serve(requests: shmstage.PaddingFIFOQueue, replies: list[shmstage.StagingArea], embedder: Embedder) -> None:
    while True:
        try:
            lease = requests.lease_up_to(BATCH, max_wait=MAX_WAIT)
        except shmstage.OutOfRangeError:
            return
        with lease as batch:  # acknowledged only once every reply is out
            for client, line, vector in zip(
                batch["client"], batch["line"], embedder.embed(batch["tokens"]), strict=True
            ):
                replies[client].put((line, vector))


def ask(client: int, rows: list[list[int]], requests: Any, replies: Any, results: Any) -> None:
    for line in range(client, len(rows), CLIENTS):
        start = time.monotonic()
        requests.enqueue({"client": client, "line": line, "tokens": rows[line]})
        # A worker that is killed between replying and acknowledging makes the next one reply again.
        vector = next(vector for answered, vector in replies if answered == line)
        results.put(line, (vector, time.monotonic() - start))


def started(function: Callable[..., None], *arguments: Any) -> Any:
    """Forked, so that a new worker has the model at once."""
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments, daemon=True)
    process.start()
    return process


@click.command(help=__doc__)
@file_argument
def main(file: Path) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)
    rows = AutoTokenizer.from_pretrained(MODEL)(read_lines(file), truncation=True, max_length=256)["input_ids"]
    embedder = Embedder()
    plain = np.vstack([embedder.embed(np.array([row])) for row in rows])

    dtypes, shapes = (
        {"client": "int64", "line": "int64", "tokens": "int64"},
        {"client": (), "line": (), "tokens": (-1,)},
    )
    requests = shmstage.PaddingFIFOQueue(64, dtypes, shapes, padding_values=-1)
    replies = [shmstage.StagingArea(["int64", "float32"], [(), (WIDTH,)]) for _ in range(CLIENTS)]
    results = shmstage.MapStagingArea(["float32", "float64"])
    workers = {worker.pid: worker for worker in (started(serve, requests, replies, embedder) for _ in range(WORKERS))}
    clients = [started(ask, client, rows, requests, replies[client], results) for client in range(CLIENTS)]

    kills = 0
    while any(client.is_alive() for client in clients):
        time.sleep(0.002)
        if not all(worker.is_alive() for worker in workers.values()):
            raise click.ClickException("a worker has failed by itself")
        busy = [peer.pid for peer in requests.stats().peers if peer.leased and peer.pid in workers]
        if busy and results.size() >= kills * REQUESTS_BETWEEN_KILLS:
            (victim := workers.pop(busy[0])).kill()
            victim.join()
            successor = started(serve, requests, replies, embedder)
            workers[successor.pid] = successor
            kills += 1
    requests.close()
    for worker in workers.values():
        worker.join()

    vectors, seconds = zip(*(results.get(line, timeout=0)[1] for line in range(len(rows))), strict=True)
    error = np.abs(np.vstack(vectors) - plain).max()
    click.echo(
        f"{len(vectors)} of {len(rows)} requests answered, half of them within {1e3 * np.median(seconds):.0f} ms"
    )
    click.echo(f"{kills} workers killed; {requests.stats().redelivered} requests delivered again")
    click.echo(f"The largest difference from plain inference is {error:.1e}")
    raise SystemExit(int(error > 1e-4))


if __name__ == "__main__":
    main()
