"""Memory goes back once nobody can use it, whatever has happened before."""

import asyncio
import fcntl
import os
import pickle

import numpy as np
import pytest

import shmstage
from shmstage import _core
from shmstage._broker import files
from shmstage._containers.internals import Internals
from tests.helpers import (
    Child,
    Uniform,
    assert_sound,
    is_gone,
    keep_checking,
    number_of,
    snapshot,
    stopped_lock_holder,
    wait_until,
)

MEGABYTE = 1 << 20
SLACK = 4e6
BYTE_SCANNING = 5


def committed(container):
    return Internals(container).committed_bytes()


def returns_to(container, nbytes):
    wait_until(lambda: container.stats().committed_bytes < 1.5 * nbytes + SLACK)


@pytest.mark.parametrize("in_parts", [False, True])
def test_what_is_left_of_a_key_takes_only_its_own_room(in_parts):
    table = shmstage.MapStagingArea({"image": "uint8", "label": "uint8", "name": str})
    for key in range(50):
        values = {"image": np.ones(MEGABYTE, "u1"), "label": np.full(4096, key, "u1"), "name": f"n{key}"}
        for part in [{name: value} for name, value in values.items()] if in_parts else [values]:
            table.put(key, part)
        assert table.get(key, ["image"])[1]["image"].all()
    assert committed(table) < SLACK
    assert_sound(table)
    with pytest.raises(shmstage.InvalidArgumentError, match="has been taken"):
        table.get(0)
    for key in range(50):
        rest = table.get(key, ["label", "name"])[1]
        assert (rest["label"].tolist(), rest["name"]) == ([key] * 4096, f"n{key}")
    assert table.stats().nbytes == 0


@pytest.mark.parametrize("ending", ["unlink", "unlink elsewhere", "unlink by name", "last detach"])
def test_a_view_that_outlives_its_container_keeps_only_itself(ending):
    u = Uniform("StagingArea", shared_name="" if ending == "last detach" else "outlived")
    for number in range(40):
        u.put(number, MEGABYTE)
    views = [u.take() for _ in range(20)]
    {
        "unlink": u.container.unlink,
        "unlink elsewhere": lambda: Child(lambda: shmstage.attach("outlived").unlink()).result(),
        "unlink by name": lambda: shmstage.unlink("outlived"),
        "last detach": u.container.detach,
    }[ending]()
    assert committed(u.container) < 20 * MEGABYTE + SLACK
    del views[1:]
    assert committed(u.container) < MEGABYTE + SLACK
    assert number_of(views[0]) == 0


def test_a_private_container_stays_whole_while_any_handle_is_attached():
    u = Uniform("StagingArea")
    u.put(0, MEGABYTE), u.put(1, MEGABYTE)
    view, first = u.take(), u.container
    u.container = pickle.loads(pickle.dumps(first))
    first.detach()
    assert (number_of(view), u.get()) == (0, 1)


def test_a_kept_batch_keeps_none_of_its_epochs_other_batches():
    def segments_of_batches():
        paths = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
        found = [os.stat(path) for path in paths if "memfd:shmstage" in os.path.realpath(path)]
        return {each.st_ino: each.st_blocks * 512 for each in found}  # a collection may free a descriptor for reuse

    def keep_first_batches():
        earlier = segments_of_batches()
        loader, kept = shmstage.Loader(np.ones((12, 4 * MEGABYTE), "u1"), 1, num_workers=2, prefetch_factor=4), []
        for _ in range(3):
            batches = iter(loader)
            kept.append(next(batches))
            assert sum(batch.all() for batch in batches) == 11
        assert all(batch.all() for batch in kept)
        return [size for inode, size in segments_of_batches().items() if inode not in earlier and size > MEGABYTE]

    sizes = Child(keep_first_batches).result()
    assert len(sizes) == 3 and max(sizes) < 6 * MEGABYTE


def hold_views(u, count):
    return [u.put(number) or u.take(copy=False) for number in range(count)]


def test_the_tickets_of_past_views_go():
    u = Uniform("StagingArea")
    views = hold_views(u, 60_000)
    assert committed(u.container) > 20e6
    later = views[-1]
    del views[:]
    kept = hold_views(u, 10)  # these must not take tickets that would keep a late slab
    assert number_of(later) == 59_999 and snapshot(u.container).used_bytes > 10e6
    del later
    returns_to(u.container, 0)
    assert_sound(u.container)
    assert list(map(number_of, kept + hold_views(u, 5000))) == [*range(10), *range(5000)]


def test_no_slab_goes_while_someone_scans_it_without_the_lock():
    u = Uniform("StagingArea")
    hold_views(u, 10_000)
    with open(f"/proc/self/fd/{u.container._core.fd}", "rb") as scanner:
        assert files.try_lock(scanner.fileno(), BYTE_SCANNING, fcntl.F_RDLCK)
        assert snapshot(u.container).used_bytes > 3e6
    assert snapshot(u.container).used_bytes < 2e6


def test_thousands_of_tasks_are_served_in_order_and_their_tickets_go():
    async def crowd():
        puts = asyncio.gather(*(area.aio.put(number) for number in range(5000)))
        while len(snapshot(area).of_kind(_core.TICKET_WRITER)) != 5000 - 8:
            await asyncio.sleep(0)
        assert [int(await area.aio.get()) for _ in range(5000)] == list(range(5000))
        await puts

    area = shmstage.StagingArea("int64", (), capacity=8)
    asyncio.run(crowd())
    assert snapshot(area).used_bytes < 5e5


def test_views_that_a_fork_found_behind_a_busy_lock_last_as_long_as_its_descendants():
    def fork_twice():
        if not os.fork():
            checks.put(go.get() and list(map(number_of, views)))
        os._exit(0)

    u, go, checks = Uniform("StagingArea"), shmstage.Queue(), shmstage.Queue()
    views = [u.put(number, MEGABYTE) or u.take() for number in range(20)]
    holder = stopped_lock_holder(u, lambda *arguments: (views.clear(), keep_checking(*arguments)))
    child = Child(fork_twice)
    wait_until(lambda: is_gone(child.pid))
    holder.kill()
    views.clear()
    for number in range(100, 140):
        u.put(number, MEGABYTE)
    u.container.clear()
    assert snapshot(u.container).views == 20
    go.put(True)
    assert checks.get(timeout=60) == list(range(20))
    returns_to(u.container, 0)
