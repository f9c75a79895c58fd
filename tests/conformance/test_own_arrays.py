"""Every array that a reader gets is its own: no write to it reaches anyone else, and a large one is not copied."""

import ctypes
import os

import numpy as np
import psutil
import pytest

import shmstage
from tests.helpers import Child, Uniform, no_sanitizer, number_of, run_script

LARGE = 300_001  # so that neighbours share a page


def readers():
    """For each way to read an element that others can read too: how to put one, and how to read it."""
    stream, area, table = shmstage.Broadcast("uint8"), shmstage.StagingArea("uint8"), shmstage.MapStagingArea("uint8")

    def lease(copy):
        found = area.lease(copy)
        found.abort()
        return found.element

    return {
        "subscription": (stream.put, lambda copy: stream.subscribe(latest=True).get(copy)),
        "lease": (lambda value: (area.clear(), area.put(value)), lease),
        "peek": (lambda value: (area.clear(), area.put(value)), lambda copy: area.peek(0, copy)),
        "peek by key": (lambda value: (table.clear(), table.put(0, value)), lambda copy: table.peek(0, copy=copy)),
    }


every_way = pytest.mark.parametrize("way", ["subscription", "lease", "peek", "peek by key"])


@every_way
@pytest.mark.parametrize("copy", [None, False])
@pytest.mark.parametrize("size", [0, 100, LARGE])
def test_no_reader_sees_anothers_write_however_many_hold_the_element(way, copy, size):
    put, read = readers()[way]
    put(np.full(size, 200, np.uint8))
    held = [read(copy) for _ in range(20)]
    for number, array in enumerate(held):
        assert (array == 200).all()
        array[:] = number
    assert all((array == number).all() for number, array in enumerate(held))


@every_way
def test_a_write_does_not_show_in_later_elements_that_take_the_same_memory(way):
    put, read = readers()[way]
    kept = []
    for number in range(1, 60):
        put(np.full(LARGE + number % 3 * 1000, number, np.uint8))
        array = read(False)
        assert (array == number).all()
        array[[0, number * 1000, -1]] = 0
        kept = [*kept[-(number % 3) :], array] if number % 3 else []
        del array


@every_way
def test_a_write_through_torch_or_dlpack_stays_private(way):
    torch = pytest.importorskip("torch")
    put, read = readers()[way]
    put(np.full(LARGE, 200, np.uint8))
    torch.from_numpy(read(False)).zero_(), torch.from_dlpack(read(False)).zero_()
    assert (read(False) == 200).all()


def private_bytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("RssAnon"))


@no_sanitizer
def test_four_subscribers_read_one_copy_and_a_written_one_goes_with_its_array():
    size, stream = 40 << 20, shmstage.Broadcast("uint8")
    subscriptions = [stream.subscribe() for _ in range(4)]
    stream.put(np.ones(size, np.uint8))
    before = private_bytes()
    frames = [subscription.get() for subscription in subscriptions]
    assert all(frame.min() == 1 for frame in frames)
    assert private_bytes() - before < size / 8 and stream.stats().committed_bytes < 1.2 * size
    frames[0][:] = 2
    assert private_bytes() - before > size * 0.9
    del frames[0]
    assert private_bytes() - before < size / 8


@no_sanitizer
def test_writing_to_an_element_that_was_got_copies_no_page():
    size, area = 40 << 20, shmstage.StagingArea("uint8")
    area.put(np.ones(size, np.uint8))
    before = private_bytes()
    (frame := area.get())[:] = 2
    assert private_bytes() - before < size / 8 and frame.min() == 2


@pytest.mark.parametrize("detached", [False, True])
@pytest.mark.parametrize("size", [100, LARGE])
def test_neither_side_of_a_fork_sees_what_the_other_writes(kind, size, detached):
    box, gate = Uniform(kind), shmstage.Queue()
    box.put(1, size), box.put(2, size)
    (_, first), second = box.take(copy=False) if kind != "Queue" else box.take(), box.take()
    first[:] = 3
    if detached:
        box.container.detach()

    def in_child():
        gate.get()
        seen = set(first.tolist()), number_of(second)
        second[1][:] = 5
        return seen

    child = Child(in_child)
    first[:] = 4
    gate.put(None)
    assert child.result() == ({3}, 2) and number_of(second) == 2 and (first == 4).all()


def test_parent_and_child_read_on_rightly_after_a_fork_beside_written_arrays():
    def read_on():
        held.clear()
        for number in range(2, 9):
            put(np.full(LARGE, number, np.uint8))
            array = read(False)
            assert (array == number).all()
            array[:] = 0

    put, read = readers()["peek"]
    put(np.ones(LARGE, np.uint8))
    held = [read(False)]
    held[0][:] = 99
    Child(read_on).result()
    read_on()


@no_sanitizer
def test_locking_all_memory_does_not_freeze_what_a_reader_sees():
    def lock_and_read():
        put, read = readers()["peek"]
        put(np.ones(LARGE, np.uint8)), read(False).sum()
        if ctypes.CDLL(None).mlockall(1):
            return None
        return [put(np.full(LARGE, number, np.uint8)) and set(read(False).tolist()) for number in (2, 3)]

    if (seen := Child(lock_and_read, method="fork").result()) is None:
        pytest.skip("needs the privilege to lock memory")
    assert seen == [{2}, {3}]


def test_without_a_free_descriptor_arrays_are_copies_and_reservations_still_work():
    run_script(
        """
        import contextlib, resource
        area = shmstage.StagingArea("uint8", (300_000,))
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        with contextlib.suppress(OSError):
            while True:
                os.dup(0)
        with area.reserve() as frame:
            flat = frame[:]
            frame[:] = 1
        flat[:] = 2
        area.peek(0, copy=False)[:] = 3
        found = area.get(copy=False)
        assert found.flags.owndata and (found == 1).all()
        """
    )


def test_a_handle_that_has_gone_leaves_no_mapping_and_no_descriptor():
    def count():
        mappings = psutil.Process().memory_maps(grouped=False)
        files = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
        descriptors = sum(not file.endswith("/pagemap") for file in files)  # all handles of a process share that one
        return descriptors, sum("shmstage-" in mapping.path for mapping in mappings)

    def use():
        before = count()
        with shmstage.StagingArea("uint8", (LARGE,)) as area:
            with area.reserve() as frame:
                frame[:] = 1
            held = [frame, *(area.peek(0, copy=False) for _ in range(12)), area.get()]
        del frame, held
        return before, count()

    before, after = Child(use).result()
    assert after[0] <= before[0] and after[1] <= before[1]


@no_sanitizer
@pytest.mark.parametrize(
    "use_up",
    [
        "kept = []\ntry:\n while len(kept) < 1_100_000: kept.append(mmap.mmap(-1, 1))\nexcept Exception: pass",
        "resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + (4 << 20),) * 2)",
    ],
    ids=["mappings", "ulimit -d"],
)
def test_a_childs_write_stays_its_own_when_no_further_private_mapping_can_be_made(use_up):
    code = "import mmap, psutil, resource\nresource.setrlimit(resource.RLIMIT_DATA, (MOST,) * 2)\n"
    code = code.replace("MOST", "1 << 40" if "DATA" in use_up else "-1")
    code += f"(area := shmstage.StagingArea()).put(np.zeros(20000))\narray = area.get()\n{use_up}\n"
    run_script(code + "if not os.fork(): array.fill(1), os._exit(0)\nos.wait(), os._exit(int(array[0]))")
