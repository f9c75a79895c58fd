"""What earlier releases stored must open whole.

Run as a module, this stores those of the current format's samples that are missing. samples.py stores those
with an open transaction, and samples_in_use.py those of a job in mid-run.
"""

import fcntl
import gzip
import json
import os
import pkgutil
from pathlib import Path

import numpy as np
import pytest

import shmstage
from shmstage import _core
from shmstage._broker import creation, files
from shmstage._broker.names import Address
from tests.conformance import samples, samples_in_use
from tests.conformance.samples_of_shared_state import VALUES
from tests.helpers import DATA, KINDS, Child, assert_same, die, path_of, snapshot

FOLDERS = sorted(DATA.glob("format-*"))
every_format = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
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


def restore(folder, name):
    path = Path(Address.of("stored", name).path)
    path.write_bytes(gzip.decompress((folder / f"{name}.gz").read_bytes()))
    return path


@every_format
def test_a_stored_segment_opens_whole_and_goes_on_working(folder, kind):
    restore(folder, kind)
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


def test_stored_shared_state_opens_whole():
    for name in ("dropping", "depth", "array", "ops"):
        restore(DATA / "format-2", name)
    (area := shmstage.attach("dropping", "stored")).put(5)
    assert [area.get() for _ in range(3)] == [3, 4, 5] and area.stats().dropped == 3
    assert_same(shmstage.attach("depth", "stored").subscribe(latest=True).get(), {"step": 2, "weights": VALUES})
    assert_same(shmstage.attach("array", "stored").copy(), VALUES)
    with pytest.raises(shmstage.AlreadyExistsError):
        shmstage.ops.stage([VALUES], shared_name="ops", container="stored")
    assert_same(shmstage.ops.unstage(["float32"], shared_name="ops", container="stored"), [VALUES])


def test_a_broadcast_from_before_depth_refuses_only_that():
    restore(DATA / "format-2", "Broadcast")
    with pytest.raises(shmstage.InvalidArgumentError, match="too old for subscribe"):
        shmstage.attach("Broadcast", "stored").subscribe(depth=2)


def stored_tickets(path):
    """Those of the dead too, by kind."""
    with path.open("r+b") as file:
        tickets = _core.Handle(file.fileno(), None).snapshot(False)["listed"]
    return {ticket["kind"]: ticket for ticket in reversed(tickets)}


@every_format
def test_the_tickets_that_a_crash_has_left_are_read_as_what_they_were(folder, kind):
    tickets = stored_tickets(restore(folder, f"wrecked-{kind}"))
    assert tickets.pop(_core.TICKET_PRODUCER)["pid"]
    if kind != "Queue":
        assert tickets.pop(_core.TICKET_RESERVATION)["elements"] == 1
    if kind in ("StagingArea", "MapStagingArea"):
        assert tickets.pop(_core.TICKET_WATCHER)["key_or_position"] == samples.AWAITED
    if kind == "PaddingFIFOQueue":
        assert tickets.pop(_core.TICKET_READER)["elements"] in (1, samples.BATCH)
    else:
        assert tickets.pop(_core.TICKET_WRITER)["next_bytes"] > samples.MEMORY_LIMIT - 1000
    assert not tickets


@every_format
def test_a_segment_that_a_crash_has_left_gives_every_element_back_and_keeps_its_format(folder, kind):
    path = restore(folder, f"wrecked-{kind}")
    before = path.read_bytes()
    assert samples.open_transaction_length(before)
    container = shmstage.attach(f"wrecked-{kind}", "stored")
    seen = snapshot(container)
    assert (seen.size, seen.views, [ticket.kind for ticket in seen.tickets]) == (69, 0, [_core.TICKET_LOST])
    for number in samples.STAGED:
        found = samples.take(container)
        number_found, payload = found[1] if kind == "MapStagingArea" else found
        assert (number_found, payload.tolist()) == (number, samples.element(number)[1].tolist())
    with pytest.raises(shmstage.PeerLostError, match="died"):
        samples.take(container)
    samples.insert(container, 0, (np.int64(0), np.zeros(samples.MEMORY_LIMIT - 1000, np.uint8)))
    assert path.read_bytes()[:80] == before[:80] and f"format-{before[8]}" == folder.name


def test_a_container_of_the_first_release_names_what_it_is_too_old_for_and_serves_the_rest(kind):
    restore(DATA / "format-1", kind)
    container = shmstage.attach(kind, "stored", on_peer_lost="wait")
    calls = {"consuming": lambda: container.consuming().__enter__()}
    if kind == "MapStagingArea":
        calls["discard"] = lambda: container.discard(0)
    else:
        calls["lease"] = container.lease
    assert shmstage.wait([container]) == [container]
    if kind == "PaddingFIFOQueue":
        calls["lease_up_to"] = lambda: container.lease_up_to(2)
    for name, call in calls.items():
        with pytest.raises(shmstage.InvalidArgumentError, match=rf"too old for {name}\(\)"):
            call()
    if hasattr(container, "peek"):
        assert_same(container.peek(1, copy=False), ELEMENTS[1])
    if kind == "PaddingFIFOQueue":
        assert len(container.dequeue_up_to(5, max_wait=0.001)[0]) == 2
    else:
        found = [samples.take(container) for _ in ELEMENTS]
        assert_same([each[1] if kind == "MapStagingArea" else each for each in found], ELEMENTS)
    assert container.stats().leased == 0 == container.size()


def leave_leases_subscriptions_and_discards():
    """By name, containers in which a process was killed while it had those."""
    options = {"container": "stored"}
    queue = shmstage.FIFOQueue(2, {"pair": ("int64", ["int8"])}, {"pair": ((), [()])}, shared_name="leases", **options)
    stream = shmstage.Broadcast("int64", subscribers=2, shared_name="Broadcast", **options)
    table = shmstage.MapStagingArea("int64", shared_name="discards", **options)

    def hold_them():
        leases = [queue.enqueue({"pair": (number, [1])}) or queue.lease() for number in range(4)]
        leases[0].abort(), leases[2].abort()
        subscriptions = stream.subscribe(), stream.subscribe(latest=True)
        stream.put(1), stream.put(2), table.discard(5, or_next=True)
        with table.consuming():
            die(subscriptions)

    Child(hold_them).wait()
    return {"leases": queue, "Broadcast": stream, "discards": table}


@pytest.mark.parametrize("folder", FOLDERS[1:], ids=lambda folder: folder.name)
def test_stored_leases_subscriptions_and_discards_are_those_of_the_dead(folder):
    for name in ("leases", "Broadcast", "discards"):
        restore(folder, name)
    queue, stream, table = (shmstage.attach(name, "stored") for name in ("leases", "Broadcast", "discards"))
    assert queue.size() == 4
    for number in range(4):
        with (lease := queue.lease_up_to(4)) as batch:
            assert (batch["pair"][0].tolist(), batch["pair"][1][0].tolist(), lease.attempt) == ([number], [1], 2)
    assert (stream.subscribe(latest=True).get(), stream.size(), stream.stats().subscribers) == (2, 0, 2)
    table.put(5, 50)
    assert table.get() == (5, 50) and [ticket.kind for ticket in snapshot(table).tickets] == [
        _core.TICKET_LAST_CONSUMER
    ]


def test_a_stored_fast_path_gives_what_it_had_not_yet_counted():
    path = restore(DATA / "format-2", "lane")
    with path.open("r+b") as file:
        stored = _core.Handle(file.fileno(), None).snapshot(False)
    assert stored["fast_path_puts"] and stored["fast_path_gets"] and stored["lock_holder"]
    area = shmstage.attach("lane", "stored")
    area.put(-1)
    area.close()
    assert list(area) == [*samples_in_use.ON_THE_FAST_PATH, -1]


def test_stored_leases_that_were_open_come_back_in_order():
    restore(DATA / "format-2", "open-leases")
    queue = shmstage.attach("open-leases", "stored")
    for number, attempt in enumerate([2, 2, 2, 1]):
        with (lease := queue.lease(timeout=0)) as found:
            assert_same(found[1], samples.element(20 * number)[1])
            assert (found[0], lease.attempt) == (20 * number, attempt)


def test_a_stored_cache_and_list_give_their_items_and_load_none():
    pytest.importorskip("torch")
    items, kept = samples_in_use.items(), []
    for name in ("cache", "list"):  # both are temporary, so they need a process
        kept.append(restore(DATA / "format-2", name).open("r+b"))
        files.try_lock(kept[-1].fileno(), _core.BYTE_ATTACHED, fcntl.F_RDLCK)
    cache = shmstage.CachedDataset(items, "1MiB", shared_name="cache", container="stored", freeze=True)
    assert_same([cache[index] for index in range(len(items))], items)
    assert (cache.stats().hits, cache.stats().samples) == (len(items), len(items))
    assert_same(list(shmstage.SharedList([], shared_name="list", container="stored")), items)
    for file in kept:
        file.close()


@every_format
def test_a_stored_container_stays_after_its_end_as_it_was_created_to(folder):
    path = restore(folder, "StagingArea")
    with shmstage.attach("StagingArea", "stored") as area:
        area.close()
        assert len(list(area)) == 2 and area.stats().temporary is False
    assert path.exists()


@every_format
def test_stored_tensors_come_back(folder):
    pytest.importorskip("torch")
    restore(folder, "tensors")
    found = shmstage.attach("tensors", "stored").get()
    assert_same(found, samples.tensors())
    assert found["plain"].requires_grad


@pytest.mark.parametrize(
    "name",
    [
        "_containers.pickling.tensor_of",
        "_containers.pickling._component",
        "_containers.base._unpickle",
        "_broker.handle.Reference",
        "_broker.names.Address",
    ],
)
def test_what_stored_pickles_name_is_still_there(name):
    assert callable(pkgutil.resolve_name(f"shmstage.{name}"))


def test_a_stored_loader_state_resumes():
    stored, resumed = json.loads((DATA / "format-1/loader.json").read_text()), loader()
    resumed.load_state_dict(stored["state"])
    assert [batch.tolist() for batch in resumed] == stored["rest"] and len(stored["rest"]) == 4


def test_the_current_format_has_samples_and_names_have_not_moved():
    assert DATA / f"format-{_core.FORMAT_VERSION}" in FOLDERS
    assert Address.of("a", "b").path.endswith(f"/shmstage-{os.geteuid()}-78901c91d9fe6a7d0ea14356d6ccde1d")


if __name__ == "__main__":
    (folder := DATA / f"format-{_core.FORMAT_VERSION}").mkdir(exist_ok=True)
    creation.LARGEST_RANGE = 1 << 24
    contents = {kind: filled(kind) for kind in KINDS}
    contents |= {name: path_of(left).read_bytes() for name, left in leave_leases_subscriptions_and_discards().items()}
    for name, content in contents.items():
        if not (path := folder / f"{name}.gz").exists():
            path.write_bytes(gzip.compress(content, mtime=0))
    shmstage.reset("stored")
