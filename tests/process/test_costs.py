"""What costs rest on. How they grow is measured by tools/bench."""

import asyncio
import contextlib
import random
import resource

import numpy as np
import pytest

import shmstage
from shmstage._schema import dtypes
from tests.helpers import assert_same, assert_sound, blocked, no_sanitizer, run_script, snapshot, wait_until


@pytest.mark.parametrize("seed", range(5))
def test_returned_elements_come_oldest_first_however_returns_and_reads_alternate(seed):
    chance, queue = random.Random(seed), shmstage.FIFOQueue(-1, "int64", ())
    queue.enqueue_many(np.arange(600))
    leases, staged = [queue.lease() for _ in range(400)], list(range(400, 600))
    while leases:
        for _ in range(min(chance.choice((1, 1, 2, 9)), len(leases))):
            (lease := leases.pop(chance.choice((0, -1, chance.randrange(len(leases)))))).abort()
            staged = sorted([*staged, int(lease.element)])
        if (count := chance.choice((0, 1, 1, 3))) == 1 and chance.random() < 0.3:
            leases.append(queue.lease())
            assert leases[-1].element == staged.pop(0)
        elif count and len(staged) >= count:
            assert queue.dequeue_many(count).tolist() == [staged.pop(0) for _ in range(count)]
        assert_sound(queue)
    assert [int(queue.dequeue()) for _ in staged] == staged


def test_closing_a_subscription_ends_only_its_own_reads():
    stream = shmstage.Broadcast("int64", ())
    first, second = stream.subscribe(), stream.subscribe()
    reads = [blocked(stream, each.get) for each in (first, second)]
    reads.append(blocked(stream, lambda: asyncio.run(first.aio.get())))
    first.close()
    assert all(isinstance(read.exception(), shmstage.CancelledError) for read in reads[::2])
    stream.put(7)
    assert reads[1].result() == 7


def test_views_are_counted_rightly_after_scans_have_begun_to_pass_over_unused_tickets():
    area = shmstage.StagingArea("int64")
    for _ in range(2):
        views = [area.put(number) or area.get(copy=False) for number in range(20_000)]
        assert area.stats().peers[0].views >= 20_000
        area.put(np.ones(1 << 20, np.int64)), area.get()
        kept, before = views[-1], area.stats().committed_bytes
        views.clear()
        wait_until(
            lambda before=before: area.stats().committed_bytes < before - (4 << 20)
        )  # by then it has looked for them
        assert area.stats().peers[0].views == 1 and kept == 19_999
        assert_sound(area)


def test_an_element_may_have_more_dtypes_than_are_remembered():
    area, element = shmstage.StagingArea(), [np.zeros(1, f"U{width}") for width in range(1, 700)]
    for _ in range(2):
        area.put(element)
        assert [array.dtype for array in area.get()] == [array.dtype for array in element]
    assert max(len(dtypes.TEXTS), len(dtypes.BY_TEXT)) <= dtypes.MOST_REMEMBERED


@no_sanitizer
@pytest.mark.parametrize("options", ["capacity=4", "memory_limit='1MB'", ""])
def test_under_a_limit_on_address_space_containers_leave_the_program_room(options):
    code = f"""
        areas = [shmstage.StagingArea("int64", (), {options}) for _ in range(40)]
        np.empty(5 << 30, np.uint8)
        assert [area.put(3) or area.get() for area in areas] == [3] * 40
    """
    run_script(code, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (16 << 30, 16 << 30)))


def test_small_components_share_cache_lines():
    area = shmstage.StagingArea(["int64"] * 128, [()] * 128)
    area.put(list(range(128)))
    before = snapshot(area).used_bytes
    for _ in range(100):
        area.put(list(range(128)))
    assert snapshot(area).used_bytes - before == 100 * (64 + 128 * (24 + 8))


@pytest.mark.parametrize("read", ["get", "peek", "lease"])
def test_small_components_are_aligned_when_read_without_a_copy(read):
    sent = tuple(np.arange(count, dtype=dtype) for count in (0, 1, 3, 70) for dtype in ("u1", "f4", "c16", "g"))
    area = shmstage.StagingArea()
    area.put(sent)
    found = getattr(area, read)(*[0] * (read == "peek"), copy=False)
    with found if read == "lease" else contextlib.nullcontext(found) as arrays:
        assert_same(arrays, sent)
        assert [array.ctypes.data % 64 for array in arrays] == [0] * len(sent)


@pytest.mark.parametrize("seed", range(3))
def test_a_map_finds_each_of_many_open_reservations(seed):
    table, chance, reserved = shmstage.MapStagingArea("int64", ()), random.Random(seed), {}
    keys = [*range(-100, 100), *(chance.getrandbits(63) for _ in range(100))]
    for step in range(3000):
        key = chance.choice(keys)
        if key not in reserved:
            reserved[key] = table.reserve(key)
            continue
        with pytest.raises(shmstage.DuplicateKeyError):
            table.put(key, 0)
        reserved.pop(key).abort()
        if step % 50 == 0:
            assert_sound(table)
    for reservation in reserved.values():
        reservation.abort()
    assert_sound(table)
