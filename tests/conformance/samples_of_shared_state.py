"""Stores a sample of each of the feature bits 4 to 7, as a killed job leaves it. Never rewrite a sample."""

import gzip
import os
import tempfile
from pathlib import Path

import numpy as np

import shmstage
from shmstage._broker import creation
from tests.helpers import DATA, Child, die

VALUES = np.arange(12, dtype="f4").reshape(3, 4)


def dropping(**where):
    area = shmstage.StagingArea("int64", capacity=3, on_full="drop_oldest", **where)
    die([area.put(number) for number in range(5)])


def depth(**where):
    stream = shmstage.Broadcast(object, **where)
    die(stream.subscribe(depth=2), [stream.put({"step": step, "weights": VALUES}) for step in range(3)])


def array(**where):
    die(shmstage.SharedArray(VALUES, temporary=False, **where))


def ops(**where):
    die(shmstage.ops.stage([VALUES], **where))


if __name__ == "__main__":
    creation.LARGEST_RANGE = 1 << 24  # so that any machine can map the samples
    for job in (dropping, depth, array, ops):
        name = job.__name__
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, (DATA / f"format-2/{name}.gz").open("xb") as file:
            os.environ["SHMSTAGE_DIR"] = folder
            Child(lambda: job(shared_name=name, container="stored")).wait()  # noqa: B023
            (path,) = Path(folder).iterdir()
            file.write(gzip.compress(path.read_bytes(), mtime=0))
