"""Streams that let old elements go: on_full="drop_oldest", subscribe(depth=), and ignoring lost producers."""

import asyncio
import collections
import pickle
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shmstage
from tests.helpers import (
    RINGS,
    Child,
    Uniform,
    assert_same,
    assert_sound,
    blocked,
    die,
    finish,
    shmstage_command,
    wait_until,
)


@pytest.mark.parametrize("kind", RINGS)
@pytest.mark.parametrize("size", [8, 100_000])
def test_an_insert_drops_the_oldest_and_counts_it(kind, size):
    u = Uniform(kind, 3, on_full="drop_oldest")
    for number in range(10):
        u.put(number, size)
    assert u.drain() == [7, 8, 9] and (u.container.stats().dropped, u.container.stats().total_out) == (7, 3)


@given(st.lists(st.tuples(st.sampled_from("ppppglaAr"), st.sampled_from([1, 1, 1, 30, 90])), max_size=80))
def test_any_history_drops_what_a_model_does(steps):
    area = shmstage.StagingArea("int64", capacity=5, memory_limit=800, on_full="drop_oldest")
    staged, leases, dropped = [], [], 0
    for number, (step, length) in enumerate(steps):
        if step in "pr":
            if step == "p":
                area.put(np.full(length, number + 1), timeout=0)
            else:
                with area.reserve((length,), timeout=0) as room:
                    room[:] = number + 1
            staged.append((number + 1, length))
            while len(staged) > 5 or sum(length for _, length in staged) > 100:
                dropped, staged = dropped + 1, staged[1:]
        elif step in "gl" and staged:
            leases += [(area.lease(), staged[0])] if step == "l" else []
            assert (leases[-1][0].element if step == "l" else area.get())[0] == staged.pop(0)[0]
        elif step in "aA" and leases:
            lease, element = leases.pop(-(step == "a"))
            lease.abort()
            staged = sorted([*staged, element])
        assert_sound(area)
    [lease.ack() for lease, _ in leases], area.close()
    assert [(each[0], len(each)) for each in area] == staged and area.stats().dropped == dropped


def test_a_reservation_drops_nothing_until_it_is_published_and_holds_nobody_up():
    area = shmstage.StagingArea("int64", (), capacity=1, on_full="drop_oldest")
    area.put(1)
    reservation = area.reserve()
    assert area.peek(0) == 1
    area.put(2, timeout=0), reservation.abort()
    assert area.get() == 2 and area.stats().dropped == 1


def test_what_a_batch_has_claimed_is_not_dropped():
    queue = shmstage.FIFOQueue(2, "int64", (), on_full="drop_oldest")
    batch = blocked(queue, queue.dequeue_many, 5)
    queue.enqueue_many(range(50))
    assert batch.result().tolist() == [0, 1, 2, 3, 4] and queue.dequeue_many(2).tolist() == [48, 49]


@pytest.mark.parametrize(
    ("create", "text"),
    [
        (lambda: shmstage.Queue(on_full="drop_oldest"), "capacity or a memory_limit"),
        (lambda: shmstage.Queue(1, on_full="drop"), '"wait" or "drop_oldest"'),
        (lambda: shmstage.Broadcast(capacity=1, on_full="drop_oldest"), "depth="),
        (lambda: shmstage.MapStagingArea("u1", capacity=1, on_full="drop_oldest"), "cannot have"),
        (lambda: shmstage.JoinableQueue(1, on_full="drop_oldest"), "cannot have"),
        (lambda: [shmstage.Queue(1, shared_name="a", on_full=each) for each in (None, "drop_oldest")], "on_full wait"),
        (lambda: shmstage.Broadcast().subscribe(depth=0), "depth is 0"),
        (lambda: shmstage.Broadcast().subscribe(True, depth=2), "Leave one out"),
        (lambda: shmstage.Broadcast(object, (2,)), "shapes"),
        (lambda: [shmstage.Broadcast(each, shared_name="a") for each in (object, None)], r"Broadcast\(object\)"),
    ],
)
def test_wrong_options_are_refused(create, text):
    with pytest.raises(shmstage.InvalidArgumentError, match=text):
        create()


def test_the_commands_show_what_was_dropped():
    queue = shmstage.Queue(1, shared_name="frames", on_full="drop_oldest")
    queue.put(0), queue.put(1)
    listed, top, metrics = (shmstage_command(*each) for each in (["ls"], ["top", "-n1", "--interval=.01"], ["metrics"]))
    assert "drops the oldest" in finish(listed) and "dropped 1 of its 2" in finish(top)
    assert 'dropped_elements_total{kind="Queue",name="frames",shmstage_container=""} 1.0' in finish(metrics)


@given(st.lists(st.tuples(st.sampled_from("pppPgggsec"), st.sampled_from([None, 1, 3, 400])), max_size=40))
def test_each_subscription_gets_the_newest_of_its_depth_and_counts_the_rest(steps):
    stream, readers, total = shmstage.Broadcast("int64"), collections.deque(), 0
    for step, depth in steps:
        for _ in range({"p": 1, "P": 300}.get(step, 0)):
            stream.put(total, timeout=0)
            [unread.append(total) for _, unread, _ in readers]
            total += 1
        if step == "s":
            readers.append((stream.subscribe(depth=depth), collections.deque(maxlen=depth), [total]))
        elif step == "e" and readers:
            readers.popleft()[0].close()
        elif step == "c":
            stream.clear(), [unread.clear() for _, unread, _ in readers]
        elif step == "g" and readers and readers.rotate() is None and readers[0][1]:
            subscription, unread, accounted = readers[0]
            assert (number := subscription.get(timeout=0)) == unread.popleft()
            accounted[0] += 1
            assert accounted[0] + subscription.missed == number + 1
        assert_sound(stream)
    stream.close()
    assert [list(subscription) for subscription, _, _ in readers] == [list(unread) for _, unread, _ in readers]


def test_a_depth_delays_nobody_and_takes_memory_only_for_what_is_unread():
    stream, frame = shmstage.Broadcast("uint8", capacity=1), np.ones(1 << 20, np.uint8)
    recorder = stream.subscribe(depth=300)
    for _ in range(30):
        stream.put(frame, timeout=0), stream.put(frame, timeout=0), recorder.get(), recorder.get()
    assert stream.stats().committed_bytes < 8 << 20 and not recorder.missed


def test_a_broadcast_of_objects_gives_each_subscriber_its_own():
    stream, weights = shmstage.Broadcast(object, shared_name="policy"), {"w": np.ones(99_999), "step": 3}
    first, second = stream.subscribe(), shmstage.attach("policy", kind=shmstage.Broadcast).subscribe(depth=2)
    pickle.loads(pickle.dumps(stream)).put(weights), asyncio.run(stream.aio.put("next")), stream.close()
    first.get()["w"][:] = 0
    assert_same(list(second), [weights, "next"])
    assert asyncio.run(first.aio.get()) == "next"


def act(u, number, fails):
    with u.container.producing():
        u.put(number)
        fails()


@pytest.mark.parametrize("kind", ["StagingArea", "MapStagingArea", "Queue"])
def test_a_handle_that_ignores_lost_producers_warns_of_each_once_and_comes_to_the_end(kind):
    u = Uniform(kind, producers=3, on_peer_lost="ignore", shared_name="steps")
    Child(act, u, 0, die).wait()  # the next one takes its place
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        with u.container.producing():
            with pytest.raises(ZeroDivisionError):
                act(u, 1, lambda: 1 / 0)
            assert sorted([u.get(), u.get()]) == [0, 1] and not u.container.is_closed()
            last = blocked(u.container, u.take)
        assert isinstance(last.exception(), shmstage.OutOfRangeError) and u.container.is_closed()
        assert list(u.container) == []
    assert len(seen) == 2 and any("ZeroDivisionError" in str(each.message) for each in seen)
    with pytest.raises(shmstage.PeerLostError):
        list(shmstage.attach("steps"))
    with pytest.warns(RuntimeWarning):
        assert list(pickle.loads(pickle.dumps(u.container))) == []


def test_a_timeout_names_the_lost_producer_that_it_has_waited_for():
    u = Uniform("FIFOQueue", on_peer_lost="wait")
    (dead := Child(act, u, 0, die)).wait()
    u.get(), wait_until(lambda: u.container.stats().lost)
    for timeout in (0, 0.01):
        with pytest.raises(TimeoutError, match=f"lost: pid {dead.pid}"):
            u.get(timeout=timeout)
