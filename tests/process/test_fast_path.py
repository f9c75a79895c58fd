"""The fast path changes nothing but the speed. The models, the crash points and the stress tool cover it too."""

import collections
import os
import signal

import numpy as np
import pytest

import shmstage
from shmstage import DeadlineExceededError
from shmstage._containers.internals import Internals
from tests.helpers import (
    RINGS,
    Child,
    Uniform,
    assert_sound,
    blocked,
    die,
    fast_path_calls,
    number_of,
    open_fast_path,
    snapshot,
    stop_when,
    wait_for_waiters,
    wait_until,
)

pytestmark = pytest.mark.parametrize("kind", RINGS)


@pytest.mark.parametrize(("capacity", "producers", "consumers"), [(1, 1, 1), (256, 1, 1), (None, 1, 1), (16, 3, 2)])
def test_streams_arrive_whole_once_and_in_order(kind, capacity, producers, consumers):
    def produce(first):
        for number in range(first, count, producers):
            u.put(number, 1 + number % 8)

    u, count = Uniform(kind, capacity), 6000
    readers = [Child(lambda: [u.get() for _ in range(count // consumers)]) for _ in range(consumers)]
    writers = [Child(produce, first) for first in range(producers)]
    seen = [reader.result() for reader in readers]
    assert [writer.result() for writer in writers] == [None] * producers
    assert sorted(number for numbers in seen for number in numbers) == list(range(count))
    for numbers in seen:
        by_producer = collections.defaultdict(list)
        for number in numbers:
            by_producer[number % producers].append(number)
        assert all(own == sorted(own) for own in by_producer.values())
    info = u.container.stats()
    assert (info.total_in, info.total_out, info.nbytes, info.bytes_out) == (count, count, 0, info.bytes_in)
    assert fast_path_calls(u.container)[1]
    assert_sound(u.container)


@pytest.mark.parametrize("depth", [0, 99])
def test_an_empty_or_a_full_container_keeps_its_fast_path_and_its_exact_capacity(kind, depth):
    open_fast_path(u := Uniform(kind, 100))
    for _ in range(depth):
        u.put(0)
    before = fast_path_calls(u.container)
    for _ in range(200):
        u.put(0)
        if depth:
            with pytest.raises(DeadlineExceededError):
                u.put(0, timeout=0)
        u.get()
        if not depth:
            with pytest.raises(DeadlineExceededError):
                u.get(timeout=0)
    puts, gets = np.subtract(fast_path_calls(u.container), before)
    assert (puts > 150, gets, u.container.size()) == (True, 200, depth)


def test_memory_limit_is_exact_on_the_fast_path(kind):
    probe = Uniform(kind)
    probe.put(0, 2)
    open_fast_path(u := Uniform(kind, memory_limit=3 * probe.container.stats().nbytes), spares=3, size=1)
    for _ in range(20):
        u.put(0, 2), u.put(0, 3)
        with pytest.raises(DeadlineExceededError):
            u.put(0, 2, timeout=0)
        u.put(0, 1, timeout=0)
        assert u.drain() == [0] * 3
    assert fast_path_calls(u.container)[0] > 40


def test_a_waiters_share_is_set_aside_from_the_fast_path(kind):
    open_fast_path(u := Uniform(kind, 3), 3)
    reader = Child(u.get)
    wait_for_waiters(u.container)
    stop_when(reader, lambda: not snapshot(u.container).lock_holder)
    u.put(1), u.put(2)
    assert u.get(timeout=0) == 1
    try:
        u.get(timeout=0)
    except DeadlineExceededError:
        pass
    else:  # only if it has been stopped for long enough to lose its turn
        assert snapshot(u.container).tickets[0].waited_ns > 0.5e9
        u.put(2)
    os.kill(reader.pid, signal.SIGCONT)
    assert reader.result() == 2


def test_a_close_and_an_unlink_reach_the_fast_path(kind):
    open_fast_path(u := Uniform(kind, shared_name="fast_path"))
    u.put(1)
    u.container.close()
    with pytest.raises(shmstage.CancelledError):
        u.put(2)
    assert u.get() == 1
    with pytest.raises(shmstage.OutOfRangeError):
        u.get()
    u.container.unlink()
    open_fast_path(u := Uniform(kind, shared_name="fast_path"))
    reader = blocked(u.container, u.get)
    shmstage.attach("fast_path").unlink()
    with pytest.raises(shmstage.CancelledError):
        u.put(2)
    with pytest.raises(shmstage.CancelledError):
        reader.result(20)


def test_elements_that_came_through_the_fast_path_outlast_every_handle(kind):
    def produce():
        open_fast_path(u := Uniform(kind, shared_name="fast_path"), 5)
        u.put(0), u.put(1), u.get(), u.put(2)
        os.kill(os.getpid(), signal.SIGKILL)

    Child(produce).wait()
    (info,) = shmstage.list_containers()
    assert (info.size, info.total_in - info.total_out) == (2, 2)
    u = Uniform(kind, shared_name="fast_path")
    assert u.drain() == [1, 2]
    u.container.unlink()


def test_the_fast_path_follows_the_traffic_and_gives_its_spare_records_back(kind):
    open_fast_path(u := Uniform(kind), 340, 4000)
    wait_until(lambda: snapshot(u.container).used_bytes < 1_100_000)  # the heap's own lists keep up to 1 MiB
    before = fast_path_calls(u.container)
    for _ in range(100):
        u.put(1, 8), u.get()
    assert min(np.subtract(fast_path_calls(u.container), before)) > 50
    assert_sound(u.container)


def test_an_unlink_frees_what_only_the_fast_path_has_counted(kind):
    open_fast_path(u := Uniform(kind, shared_name="fast_path"), 200, 4000)
    other = shmstage.attach("fast_path")
    u.container.stats()
    for number in range(200):
        u.put(number, 4000)
    u.container.unlink()
    assert Internals(other).committed_bytes() < 400_000


@pytest.mark.parametrize("capacity", [64, None])
def test_elements_of_varying_size_use_the_fast_path_only_where_a_capacity_bounds_the_waste(kind, capacity):
    u, sizes = Uniform(kind, capacity), np.random.default_rng(0).integers(0, 3000, 2000).tolist()
    for number, size in enumerate(sizes):
        u.put(number, size)
        if number >= 40:
            found, payload = u.take()
            assert (found, payload.tolist()) == (number - 40, [found % 251] * sizes[found])
    assert (min(fast_path_calls(u.container)) > 1500) == bool(capacity)
    assert_sound(u.container)


def test_leases_come_to_use_the_fast_path_by_themselves(kind):
    u = Uniform(kind, 8)
    for number in range(300):
        u.put(number)
        lease = u.container.lease()
        assert (number_of(lease.element), lease.attempt) == (number, 1)
        lease.ack()
    assert min(fast_path_calls(u.container)) > 200
    assert_sound(u.container)


def test_what_was_acknowledged_on_the_fast_path_is_not_leased_and_does_not_come_back(kind):
    def acknowledge_and_die():
        u.container.lease().ack()
        die()

    open_fast_path(u := Uniform(kind, shared_name="fast_path"))
    u.put(0), u.put(1)
    Child(acknowledge_and_die).wait()
    (seen,) = shmstage.list_containers()
    assert (seen.size, seen.leased, [peer.leased for peer in seen.peers]) == (1, 0, [0])
    u.container.close()
    assert (u.drain(), u.container.stats().redelivered) == ([1], 0)


def test_a_lease_of_the_fast_path_comes_back_in_its_place(kind):
    open_fast_path(u := Uniform(kind))
    for number in range(200):
        u.put(number)
    acknowledged = 0
    while True:
        before = fast_path_calls(u.container)[1]
        lease = u.container.lease()
        if fast_path_calls(u.container)[1] > before:
            break
        lease.ack()
        acknowledged += 1
    assert snapshot(u.container).leased == 1
    lease.abort()
    again = u.container.lease()
    assert (number_of(again.element), again.attempt) == (acknowledged, 2)
    again.ack()
    assert u.drain() == list(range(acknowledged + 1, 200))


def test_the_views_of_an_acknowledged_lease_keep_their_values(kind):
    open_fast_path(u := Uniform(kind))
    u.put(7)
    lease = u.container.lease(copy=False)
    lease.ack()
    for number in range(50):
        u.put(number)
        u.container.lease().ack()
    assert number_of(lease.element) == 7


def test_elements_of_12_kib_use_the_fast_path(kind):
    u = Uniform(kind, 256)
    for number in range(100):
        u.put(number, 12 << 10)
        assert u.get() == number
    assert min(fast_path_calls(u.container)) > 50
