import asyncio
import random

import numpy as np
import pytest

import shmstage
from shmstage import DeadlineExceededError, InvalidArgumentError, MapStagingArea, OutOfRangeError, attach
from shmstage._containers.internals import Internals
from tests.helpers import PATIENCE, Child, Uniform, assert_sound, blocked, die, number_of, wait_for_waiters, waiters


def test_many_random_keys_come_out_in_order():
    rng = random.Random(0)
    area, keys = MapStagingArea("int64", (), ordered=True), rng.sample(range(-(10**15), 10**15), 30_000)
    for key in keys:
        area.put(key, key)
    assert_sound(area)
    assert all(area.get(key) == (key, key) for key in keys[::2])
    assert_sound(area)
    area.close()
    assert [key for key, _ in area] == sorted(keys[1::2])


def test_dict_elements_use_names_as_indices():
    area = MapStagingArea({"a": "int64", "b": "float64"})
    area.put(1, {"b": 2.5})
    assert (area.size(), area.incomplete_size()) == (0, 1)
    area.put(1, [1], ["a"])
    assert area.peek(1) == {"a": 1, "b": 2.5}
    assert area.get(1, ["b"]) == (1, {"b": 2.5})
    assert area.size() == 1


@pytest.mark.parametrize("first", ["get", "put", "timed-out get"])
def test_the_awaited_key_is_admitted_into_a_full_map(first):
    area = MapStagingArea("int64", (), capacity=2, memory_limit=16)
    area.put(1, 1)
    area.put(2, 2)
    blocked(area, area.put, 3, 3)
    if first == "get":
        reader = Child(area.get, 0)
        wait_for_waiters(area, 2)
        area.put(0, 0, timeout=0)
        assert reader.result() == (0, 0)
    elif first == "put":
        Child(area.put, 0, 0)
        wait_for_waiters(area, 2)
        assert area.get(0) == (0, 0)
    else:
        with pytest.raises(DeadlineExceededError):
            area.get(0, timeout=0)
        Child(area.put, 0, 0).result()
        assert area.get(0, timeout=0) == (0, 0)
    assert [area.get(key)[1] for key in (1, 2, 3)] == [1, 2, 3]


def test_parts_of_an_incomplete_key_do_not_queue_behind_new_keys():
    area = MapStagingArea(["uint8"] * 2, memory_limit=100)
    area.put(0, [np.ones(50, "u1")], [0])
    newcomer = blocked(area, area.put, 1, [np.ones(90, "u1")], [0])
    area.put(0, [np.ones(50, "u1")], [1], timeout=0)
    area.get()
    assert newcomer.result() is None


def test_a_put_wakes_only_the_reader_of_its_key():
    area = MapStagingArea("int64")
    readers = [blocked(area, area.get, key) for key in range(3)]
    area.put(1, 10)
    assert readers[1].result() == (1, 10)
    assert waiters(area) == 2
    area.close()
    assert {type(readers[key].exception()) for key in (0, 2)} == {OutOfRangeError}


def test_the_stream_ends_after_both_producers_and_every_waiter_wakes():
    area = MapStagingArea("int64", producers=2)
    readers = [Child(area.get, key) for key in (0, 1, 99)]
    wait_for_waiters(area, 3)
    for key in (0, 1):
        assert not area.is_closed()
        with area.producing():
            area.put(key, key)
        assert readers[key].result() == (key, key)
    with pytest.raises(OutOfRangeError, match="key 99"):
        readers[2].result()


def test_a_reserved_key_is_taken():
    area = MapStagingArea("int64", (2,))
    with area.reserve(4) as x:
        x[:] = 4
        with pytest.raises(InvalidArgumentError):
            area.put(4, [0, 0])
    assert area.get(4)[1].tolist() == [4, 4]


@pytest.mark.parametrize("key", [1.0, "1", 2**63, [1, 2], True])
def test_a_bad_key_is_refused(key):
    area = MapStagingArea("int64", ())
    for call in (area.get, area.peek, area.reserve, lambda key: area.put(key, 0)):
        with pytest.raises(InvalidArgumentError, match="key"):
            call(key)


def test_the_key_that_a_departed_reader_missed_is_not_admitted():
    table = MapStagingArea("int64", capacity=1, shared_name="missed")
    with attach("missed") as reader, pytest.raises(TimeoutError):
        reader.get(5, timeout=0)
    table.put(0, 0)
    with pytest.raises(TimeoutError):
        table.put(5, 5, timeout=0)


def test_discard_drops_a_key_in_any_state_and_frees_its_room():
    table = MapStagingArea(["int64"] * 2, capacity=2)
    table.put(1, (1, 1)), table.put(2, (2, 2)), table.put(3, [3], [0]), table.get(2, [0])
    writer = blocked(table, table.put, 4, (4, 4))
    assert [table.discard(key, or_next=True) for key in (1, 2, 3)] == [True] * 3
    writer.result()
    info = table.stats()
    assert (info.size, info.incomplete_size, info.nbytes, info.pending_discards) == (1, 0, 16, 0)


@pytest.mark.parametrize("size", [1, 100_000])
def test_a_pending_discard_drops_the_next_element_once_however_it_comes_even_if_the_map_is_full(size):
    table, value = MapStagingArea(["uint8"] * 2, capacity=1), np.zeros(size, np.uint8)
    table.put(0, (value, value))
    writer = blocked(table, table.put, 1, (value, value))
    assert not any(table.discard(key, or_next=True) for key in (1, 2, 3, 3)) and not asyncio.run(
        table.aio.discard(4, or_next=True)
    )
    writer.result()
    assert table.stats().pending_discards == 3
    table.put(2, (value, value), timeout=0)
    table.put(3, [value], [0], timeout=0), table.put(3, [value], [1], timeout=0)
    with table.reserve(4, [(size,), (size,)], timeout=0) as (first, _):
        first[:] = 1
    info = table.stats()
    assert (info.size, info.incomplete_size, info.nbytes, info.pending_discards) == (1, 0, 2 * size, 0)
    table.get(0), table.put(3, (value, value))
    assert table.get()[0] == 3


@pytest.mark.parametrize("ending", ["clear", "detach", "death"])
def test_pending_discards_end_with_a_clear_or_their_handle(ending):
    table = MapStagingArea("int64", shared_name="a")
    table.put(-1, 0)
    other = attach("a")
    kept = other.get(copy=False)  # so that it keeps its slot
    if ending == "death":
        Child(lambda: die([table.discard(key, or_next=True) for key in range(100)])).wait()
    else:
        assert not any(other.discard(key, or_next=True) for key in range(100))
        getattr(other, ending)()
    table.put(5, 50)
    assert (table.get(timeout=0), table.stats().pending_discards, kept) == ((5, 50), 0, (-1, 0))


@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize("size", [1, 100_000])
def test_a_peek_without_a_copy_never_changes(keyed, size):
    box, gate = Uniform("MapStagingArea" if keyed else "StagingArea"), shmstage.Queue()
    box.put(0, size)
    views = [box.container.peek(0, copy=False), asyncio.run(box.container.aio.peek(0, copy=False))]
    views[1][1][:] = 7
    child = Child(lambda: gate.get() and number_of(views[0]))
    views.clear()
    box.take(copy=False)[1][:] = 9
    box.put(1, size), box.container.unlink(), gate.put(True)
    assert child.result() == 0


@pytest.mark.parametrize("indices", [None, [0]])
def test_a_read_that_is_undone_does_not_bring_back_a_key_that_was_discarded_meanwhile(indices):
    table = MapStagingArea(["int64"] * 2)
    receipts = Internals(table).collect_receipts()
    table.put(1, (1, 2))
    table.get(1, indices)
    assert table.discard(1, or_next=True) == bool(indices)
    receipts.pop().undo()
    assert (table.size(), table.stats().pending_discards) == (0, 0)


def test_a_plain_discard_drops_nothing_later():
    table = MapStagingArea("int64")
    assert not table.discard(0)
    table.put(0, 7)
    assert table.get(timeout=0) == (0, 7)


def test_a_leased_key_is_taken_but_cannot_be_read_and_comes_back_from_the_dead():
    table = MapStagingArea("int64", capacity=40)
    for key in range(40):
        table.put(key, 10 * key)
    leases = [table.lease() for _ in range(35)]
    assert leases[3].element == (3, 30) and table.keys() == [35, 36, 37, 38, 39] and table.size() == 5
    with pytest.raises(shmstage.DuplicateKeyError, match=r"key 3 .*leased"):
        table.put(3, 0)
    reader = blocked(table, table.get, 3)
    table.clear(), leases.pop(3).abort()
    assert reader.result() == (3, 30)
    for lease in leases:
        lease.ack()
    table.put(0, 1), table.put(1, 2)
    Child(lambda: die(table.lease(1))).wait()
    assert table.keys() == [0, 1]
    table.close()
    assert [(lease.ack(), lease.element, lease.attempt)[1:] for lease in table.leases()] == [((0, 1), 1), ((1, 2), 2)]


def test_after_a_close_a_reader_waits_only_for_its_own_keys_lease():
    table = MapStagingArea("int64")
    table.put(1, 1), table.close()
    lease = table.lease(1)
    with pytest.raises(shmstage.OutOfRangeError):
        table.get(2)
    reader = blocked(table, table.get, 1)
    lease.ack()
    assert isinstance(reader.exception(), shmstage.OutOfRangeError)


def test_the_asyncio_versions_lease_and_list():
    async def main(table):
        await table.aio.put(1, 5), await table.aio.put(1, 6, replace=True), await table.aio.put(2, 7)
        async with table.aio.lease(2) as element:
            assert (element, await table.aio.keys()) == ((2, 7), [1])
        table.close()
        return [lease.ack() or lease.element async for lease in table.aio.leases()]

    assert asyncio.run(main(MapStagingArea("int64"))) == [(1, 6)]


@pytest.mark.parametrize("size", [1, 100_000])
def test_replacing_needs_no_room_and_no_reader_finds_the_key_missing(size):
    table = MapStagingArea("int64", capacity=1, memory_limit=8 * size)
    table.put(0, np.zeros(size, np.int64), replace=True)
    kept = table.peek(0, copy=False)

    def write():
        for number in range(1, 300):
            table.put(0, np.full(size, number), replace=True, timeout=0)
        with table.reserve(0, (size,), replace=True, timeout=0) as array:
            array[:] = 300

    writers, last = [Child(write)], 0
    while last < 300:
        found = table.peek(0, timeout=0)
        assert found.min() == found.max() >= last
        last = found[0]
    writers[0].result()
    assert (table.size(), table.stats().nbytes, kept.max()) == (1, 8 * size, 0)


def test_what_is_replaced_or_discarded_while_leased_does_not_come_back_and_only_a_whole_element_replaces():
    table = MapStagingArea({"a": "int64", "b": "int64"})
    table.put(0, {"a": 0, "b": 0}), table.put(1, {"a": 1, "b": 1}), table.put(2, {"a": 2})
    leases = table.lease(), table.lease()
    with pytest.raises(shmstage.InvalidArgumentError, match="whole element"):
        table.put(0, {"a": 5}, replace=True)
    for key in (0, 2):
        table.put(key, {"a": 5, "b": 6}, replace=True)
    assert table.discard(1)
    for lease in leases:
        lease.abort()
    assert [table.get() for _ in range(table.size())] == [(0, {"a": 5, "b": 6}), (2, {"a": 5, "b": 6})]
    assert (table.incomplete_size(), table.stats().nbytes, table._core.check()) == (0, 0, None)


def test_reordering_goes_on_one_past_its_capacity_when_the_worker_with_the_awaited_key_is_killed():
    jobs, results, gate = shmstage.StagingArea("int64", ()), MapStagingArea("int64", capacity=2), shmstage.Queue()
    for number in range(12):
        jobs.put(number)
    jobs.close()

    def work():
        for lease in jobs.leases():
            with lease as number:
                if (number, lease.attempt) == (0, 1):
                    die(gate.get())
                results.put(int(number), number)

    workers = [Child(work) for _ in range(3)]
    wait_for_waiters(results, 2)
    first = blocked(results, results.peek, 0), blocked(results, results.lease, 0)
    gate.put(None)
    first[1].result(PATIENCE).abort()
    assert first[0].result() == 0 and len(results.keys()) == 2 + 1 + 1  # with key 0 itself
    assert [results.get(key)[1] for key in range(12)] == list(range(12))
    assert sorted(worker.wait() for worker in workers) == [-9, 0, 0]
