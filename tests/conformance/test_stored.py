"""What earlier releases stored must open whole. Run as a module, this stores the current format's samples."""

import gzip
import json
import os
from pathlib import Path

import numpy as np
import pytest

import shmstage
from shmstage import _core
from shmstage._broker import files
from shmstage._broker.names import Address
from tests.helpers import DATA, KINDS, Child, assert_same, die, path_of

FOLDERS = sorted(DATA.glob("format-*"))
ELEMENTS = [
    (np.arange(6, dtype="f4").reshape(2, 3), np.array([b"a", b"\0"], object)),
    (np.ones((5000, 3), "f4"), np.array([b"", b"bc"], object)),
]
DTYPES, SHAPES = ["float32", bytes], [(-1, 3), (2,)]


def loader():
    return shmstage.Loader(range(20), 4, shuffle=True, seed=3)


def filled(kind):
    options = {"shared_name": kind, "container": "stored", "memory_limit": 1 << 20}
    container = {
        "StagingArea": lambda: shmstage.StagingArea(capacity=3, **options),
        "FIFOQueue": lambda: shmstage.FIFOQueue(3, DTYPES, **options),
        "PaddingFIFOQueue": lambda: shmstage.PaddingFIFOQueue(3, DTYPES, SHAPES, padding_values=[9, b""], **options),
        "MapStagingArea": lambda: shmstage.MapStagingArea(DTYPES, ordered=True, capacity=3, **options),
        "Queue": lambda: shmstage.Queue(3, **options),
    }[kind]()
    for key, element in enumerate(ELEMENTS):
        insert(container, key, element)
    if kind == "MapStagingArea":
        container.put(-7, [ELEMENTS[0][0]], [0])
    Child(lambda: die(block := container.producing(), block.__enter__())).wait()
    container.detach()
    return path_of(container).read_bytes()


def insert(container, key, element):
    put = container.enqueue if hasattr(container, "enqueue") else container.put
    put(*[key] * isinstance(container, shmstage.MapStagingArea), element)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_stored_segment_opens_whole_and_goes_on_working(folder, kind):
    Path(Address.of("stored", kind).path).write_bytes(gzip.decompress((folder / f"{kind}.gz").read_bytes()))
    container = shmstage.attach(kind, "stored")
    info = container.stats()
    assert (info.kind, info.size, info.capacity, info.memory_limit, info.producers_lost) == (kind, 2, 3, 1 << 20, 1)
    if kind == "MapStagingArea":
        container.put(-7, [ELEMENTS[0][1]], [1])
        assert_same(container.get(), (-7, ELEMENTS[0]))
    with container.producing():
        insert(container, 2, ELEMENTS[1])
        container.close()
    if kind == "PaddingFIFOQueue":
        assert container.dequeue_many(3)[0][:, -1, 0].tolist() == [9, 1, 1]
    else:
        assert_same([e[1] if kind == "MapStagingArea" else e for e in container], [*ELEMENTS, ELEMENTS[1]])


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_stored_loader_state_resumes(folder):
    stored, resumed = json.loads((folder / "loader.json").read_text()), loader()
    resumed.load_state_dict(stored["state"])
    assert [batch.tolist() for batch in resumed] == stored["rest"] and len(stored["rest"]) == 4


def test_the_current_format_has_samples_and_names_have_not_moved():
    assert DATA / f"format-{_core.FORMAT_VERSION}" in FOLDERS
    assert Address.of("a", "b").path.endswith(f"/shmstage-{os.geteuid()}-78901c91d9fe6a7d0ea14356d6ccde1d")


if __name__ == "__main__":
    (folder := DATA / f"format-{_core.FORMAT_VERSION}").mkdir()
    files.LARGEST_RANGE = 1 << 24
    for kind in KINDS:
        (folder / f"{kind}.gz").write_bytes(gzip.compress(filled(kind), mtime=0))
    shmstage.reset("stored")
    epoch = iter(begun := loader())
    next(epoch)
    state = begun.state_dict()
    (folder / "loader.json").write_text(json.dumps({"state": state, "rest": [batch.tolist() for batch in epoch]}))
