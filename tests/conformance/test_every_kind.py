"""What all containers share: limits, timeouts, closing, unlinking and pickling."""

import os
import pickle
import signal

import pytest

import shmstage
from shmstage import CancelledError, DeadlineExceededError, OutOfRangeError, PeerLostError
from tests.helpers import (
    START_METHODS,
    Child,
    Uniform,
    assert_sound,
    blocked,
    die,
    in_thread,
    number_of,
    wait_for_waiters,
)


@pytest.mark.parametrize("timeout", [0, 0.1])
def test_a_timeout_says_what_it_waited_for_and_changes_nothing(kind, timeout):
    box = Uniform(kind, 1)
    attached = f".*pid {os.getpid()}" if timeout else ""
    with pytest.raises(DeadlineExceededError, match=f"an element. It holds 0{attached}"):
        box.get(timeout=timeout)
    box.put(1)
    with pytest.raises(DeadlineExceededError, match=r"room for.*1 of 1"):
        box.put(2, timeout=timeout)
    assert box.drain() == [1]


def test_ctrl_c_ends_a_wait_and_changes_nothing(kind):
    box = Uniform(kind, 1)
    box.put(1)
    child = Child(box.put, 2)
    wait_for_waiters(box.container)
    os.kill(child.pid, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        child.result()
    assert box.drain() == [1]
    box.put(3, timeout=0)


def test_blocked_inserts_go_in_arrival_order(kind):
    box = Uniform(kind, 1)
    box.put(0)
    for number in range(1, 5):
        Child(box.put, number)
        wait_for_waiters(box.container, number)
    assert [box.get() for _ in range(5)] == [0, 1, 2, 3, 4]


def test_blocked_reads_go_in_arrival_order(kind):
    box, readers = Uniform(kind), []
    for count in range(1, 4):
        readers.append(Child(box.get))
        wait_for_waiters(box.container, count)
    for number, reader in enumerate(readers):
        box.put(number)
        assert reader.result() == number


def test_another_process_sees_every_insert_at_once(kind):
    box = Uniform(kind)
    for number in range(3):
        box.put(number)
    assert Child(lambda: (box.container.size(), box.get(timeout=0))).result() == (3, 0)


def test_close_lets_blocked_inserts_finish_and_then_ends_readers(kind):
    box = Uniform(kind, 1, shared_name="a")
    box.put(0)
    pending = blocked(box.container, box.put, 1)
    box.container.close()
    with pytest.raises(CancelledError, match=f"closed by process {os.getpid()} at 2"):
        box.put(2)
    assert list(box) == [0, 1]
    assert pending.result() is None
    with pytest.raises(OutOfRangeError):
        box.get()


def test_a_cancelling_close_fails_blocked_inserts(kind):
    box = Uniform(kind, 1, shared_name="a")
    box.put(0)
    pending = blocked(box.container, box.put, 1)
    box.container.close(cancel_pending_enqueues=True)
    assert isinstance(pending.exception(), CancelledError)
    assert list(box) == [0]


def test_clear_frees_blocked_inserts(kind):
    box = Uniform(kind, 1)
    box.put(0)
    pending = blocked(box.container, box.put, 1)
    box.container.clear()
    pending.result()
    assert box.drain() == [1]


def test_unlink_wakes_other_processes_and_iteration_raises(kind):
    box = Uniform(kind, shared_name="a")
    reader = Child(list, box)
    wait_for_waiters(box.container)
    shmstage.unlink("a")
    with pytest.raises(CancelledError, match="unlinked"):
        reader.result()


def test_detach_ends_only_this_handle(kind):
    box = Uniform(kind, shared_name="a")
    reader = blocked(box.container, box.get)
    box.container.detach()
    assert isinstance(reader.exception(), CancelledError)
    assert type(shmstage.attach("a")).__name__ == kind


def _echo(inbox, outbox):
    outbox.put(inbox.get() + 1, 50_000)


@pytest.mark.parametrize("method", START_METHODS)
def test_a_private_container_reaches_a_child(kind, method):
    there, back = Uniform(kind), Uniform(kind)
    child = Child(_echo, there, back, method=method)
    there.put(1)
    child.result()
    assert back.get() == 2


def test_a_pickle_keeps_nothing_alive(kind):
    container = Uniform(kind).container
    pickled = pickle.dumps(container)
    container.detach()
    with pytest.raises(shmstage.NotFoundError, match="sender"):
        pickle.loads(pickled)


def test_many_producers_and_consumers_move_each_element_once_and_in_order(kind):
    box = Uniform(kind, 8, producers=6)

    def produce(writer):
        with box.container.producing():
            for serial in range(500):
                box.put(serial * 6 + writer, 30_000 if serial % 7 == 0 else serial)

    def two_threads(function, *each):
        return [future.result() for future in [in_thread(function, argument) for argument in each]]

    producers = [Child(two_threads, produce, writer, writer + 3) for writer in range(3)]
    consumers = [Child(two_threads, list, box, box) for _ in range(2)]
    streams = [stream for consumer in consumers for stream in consumer.result()]
    assert sorted(number for stream in streams for number in stream) == list(range(3000))
    for stream in streams:
        for writer in range(6):
            own = [number for number in stream if number % 6 == writer]
            assert own == sorted(own)
    assert [producer.wait() for producer in producers] == [0] * 3
    assert_sound(box.container)


def test_consumer_gets_peer_lost_after_draining_a_killed_producer(kind):
    box = Uniform(kind, producers=1)

    def produce():
        with box.container.producing():
            box.put(1)
            die()

    producer = Child(produce)
    assert box.get() == 1
    with pytest.raises(PeerLostError, match="died") as failure:
        box.get()
    assert failure.value.pid == producer.pid
    with box.container.producing():
        with pytest.raises(DeadlineExceededError):
            box.get(timeout=0)
        box.put(2)
    assert list(box) == [2]


def test_an_array_outlives_everything(kind):
    box = Uniform(kind, shared_name="a")
    Child(box.put, 7, 100_000).result()
    kept = box.take()
    assert not kept[1].flags.owndata
    for number in range(20):
        box.put(number, 100_000)
        box.container.clear()
    box.container.unlink()
    del box
    assert number_of(kept) == 7


def test_stats_count_both_sides(kind):
    box = Uniform(kind, 4, memory_limit="1KiB", shared_name="a", container="c")
    reader = blocked(box.container, box.get)
    box.put(1)
    reader.result()
    box.put(2)
    (info,) = shmstage.list_containers("c")
    assert (info.kind, info.size, info.total_in, info.total_out) == (kind, 1, 2, 1)
    assert (info.capacity, info.memory_limit, info.closed, info.temporary) == (4, 1024, False, None)
    assert info.consumer_blocked_seconds > 0 == info.producer_blocked_seconds
    assert [peer.pid for peer in info.peers] == [os.getpid()]
