"""Every mutating operation, with the contents that a survivor may find if it is cut short."""

import asyncio
import contextlib
import dataclasses
import os
import pickle
import time
from collections.abc import Callable

import numpy as np

import shmstage
from shmstage._containers.internals import Internals
from tests.crash.faults import faults
from tests.helpers import (
    KINDS,
    RINGS,
    blocked,
    die,
    element,
    fast_path_calls,
    in_thread,
    open_fast_path,
    snapshot,
    wait_for_waiters,
)

LARGE, FIRST_HEAP, KEPT_TICKETS = 140_000, 48 << 10, 1984
QUEUES, MAP = ["FIFOQueue", "PaddingFIFOQueue"], ["MapStagingArea"]
RESERVING = [kind for kind in KINDS if kind != "Queue"]


@dataclasses.dataclass
class Scenario:
    operation: Callable
    outcomes: list  # the first is that of doing nothing, and the last that of finishing
    kinds: list
    filled: int = 2
    size: int = 8
    capacity: int = 1000
    setup: Callable = lambda u: None  # in the survivor. It may return what to do before the contents are read.
    prepare: Callable = lambda u: None  # in the victim, before crash points count
    alone: bool = False  # the survivor attaches only afterwards


SCENARIOS = {}


def scenario(*outcomes, kinds=KINDS, **options):
    def register(operation):
        SCENARIOS[operation.__name__] = Scenario(operation, list(map(list, outcomes)), kinds, **options)

    return register


def reserve(u, number, size):
    return u.container.reserve(*[number] * (u.kind in MAP), ((), (size,)))


def in_child(function):
    if not (pid := os.fork()):
        function()
        os._exit(0)
    os.waitpid(pid, 0)


def times_out(call, *arguments):
    with contextlib.suppress(TimeoutError):
        call(*arguments, timeout=0.0005)
        raise AssertionError("it did not wait")


def warm_up(u):
    for number in range(-3, 0):
        u.put(number, LARGE)
    u.drain()


@scenario([], [0], filled=0)
def first_put(u):
    u.put(0)


@scenario([0, 1], [0, 1, 2])
def put(u):
    u.put(2)


@scenario([0, 1], [0, 1, 2])
def put_into_new_pages(u):
    u.put(2, LARGE)


@scenario([0, 1], [0, 1, 2], size=9000)
def put_that_grows_the_heap(u):
    u.put(2, 50_000)


@scenario([], [0], filled=0, setup=warm_up)
def put_into_used_pages(u):
    u.put(0, LARGE)


@scenario(range(256), range(257), filled=256)
def put_that_grows_the_ring(u):
    u.put(256)


@scenario([0, 1], [1])
def get(u):
    u.take()


@scenario([0, 1], [1], size=LARGE)
def get_a_view_and_drop_it(u):
    u.take()


@scenario([0], [], filled=1)
def get_the_last(u):
    u.take()


@scenario([48], [], filled=49, kinds=RESERVING, prepare=lambda u: [u.take(copy=False) for _ in range(48)])
def get_that_grows_the_tickets(u):
    u.take(copy=False)


@scenario([0, 1], size=LARGE, kinds=["StagingArea", *MAP])
def peek(u):
    u.container.peek(1)


@scenario([0, 1], [0, 1, 2], kinds=RESERVING)
def reserve_and_commit(u):
    with reserve(u, 2, LARGE) as (number, payload):
        number[...], payload[:] = element(2, LARGE)


@scenario([0, 1], kinds=RESERVING)
def reserve_and_abort(u):
    reserve(u, 2, LARGE).abort()


@scenario([0, 1], kinds=MAP)
def abort_the_first_of_several_reservations(u):
    reservations = [reserve(u, key, 8) for key in range(2, 7)]
    for reservation in reservations:
        reservation.abort()


@scenario(range(3), [], filled=3)
def clear(u):
    u.container.clear()


@scenario([0, 1])
def close(u):
    u.container.close(cancel_pending_enqueues=True)


@scenario([0, 1])
def produce(u):
    with contextlib.suppress(KeyError), u.container.producing():
        raise KeyError
    with u.container.producing():
        pass


@scenario([], filled=0)
def wait_for_an_element(u):
    times_out(u.take)


@scenario([0, 1], capacity=2)
def wait_for_room(u):
    times_out(u.put, 2)


@scenario([], filled=0, kinds=["StagingArea"])
def wait_in_an_event_loop(u):
    times_out(lambda timeout: asyncio.run(u.container.aio.get(timeout=timeout)))


def blocked_reader(u):
    first = blocked(u.container, u.get)

    def finish():
        u.put(1)
        # Either the victim's element came first, and ours is left; or ours was taken, and none is.
        assert first.result(10) == 1 - u.container.size()

    return finish


@scenario([], [1], filled=0, setup=blocked_reader)
def put_that_wakes_a_reader(u):
    u.put(0)


def blocked_writer(u):
    writer = blocked(u.container, u.put, 2)

    def finish():
        u.take()
        writer.result(10)

    return finish


@scenario([1, 2], [2], capacity=2, setup=blocked_writer)
def get_that_wakes_a_writer(u):
    u.take()


@scenario([0, 1])
def attach_and_detach(u):
    pickle.loads(pickle.dumps(u.container)).detach()


@scenario([], filled=0, setup=warm_up, alone=True)
def give_pages_back(u):
    u.container.detach()


@scenario([1], size=LARGE, prepare=lambda u: u.take())
def fork_with_a_view(u):
    if not (pid := os.fork()):
        os._exit(0)
    os.waitpid(pid, 0)


def leave_a_mess(u):
    def die_holding_everything():
        with u.container.producing():
            held = u.take(), u.kind in RESERVING and reserve(u, 5, LARGE), u.put(2)
            in_thread(lambda: [u.put(3, LARGE * 6), held])
            wait_for_waiters(u.container)
            die()

    in_child(die_holding_everything)


@scenario([1, 2], size=LARGE, prepare=leave_a_mess)
def sweep(u):
    u.container.stats()


@scenario(*[range(n) for n in range(2, 6)], kinds=QUEUES)
def enqueue_many(u):
    numbers = np.arange(2, 5)
    u.container.enqueue_many((numbers, np.stack([element(number)[1] for number in numbers])))


@scenario(range(4), [3], filled=4, kinds=["PaddingFIFOQueue"])
def dequeue_many(u):
    u.container.dequeue_many(3)


@scenario([0, 1], kinds=["PaddingFIFOQueue"])
def claim_part_of_a_batch(u):
    times_out(u.container.dequeue_many, 3)


@scenario([0, 1], [], kinds=["PaddingFIFOQueue"], setup=lambda u: u.container.close())
def dequeue_the_rest(u):
    u.container.dequeue_up_to(3)


def put_number(u):
    u.container.put(2, [2], [0])


def put_payload(u):
    u.container.put(2, [element(2)[1]], [1])


def complete_if_begun(u):
    return lambda: u.container.incomplete_size() and put_payload(u)


@scenario([0, 1], [0, 1, 2], kinds=MAP, setup=complete_if_begun)
def begin_a_key(u):
    put_number(u)


def begun(u):
    put_number(u)

    def finish():
        assert u.container.incomplete_size() + u.container.size() == 3

    return finish


@scenario([0, 1], [0, 1, 2], kinds=MAP, setup=begun)
def complete_a_key(u):
    put_payload(u)


@scenario([0, 1, 2], [0, 1], kinds=MAP, setup=lambda u: put_number(u) or put_payload(u))
def get_a_key_of_two_parts(u):
    u.container.get(2)


def drop_if_partly_taken(u):
    def finish():
        try:
            u.container.peek(1)
        except shmstage.InvalidArgumentError:
            assert u.container.get(1, [0])[1][0] == 1

    return finish


@scenario([0, 1], [0], kinds=MAP, setup=drop_if_partly_taken)
def get_one_component(u):
    u.container.get(1, [1])


@scenario([0, 1], [], kinds=MAP, setup=put_number)
def clear_an_incomplete_key(u):
    u.container.clear()


@scenario(range(29), range(-1, 29), filled=29, kinds=MAP)
def put_that_splits_the_index(u):
    u.put(-1)


@scenario(*[range(n) for n in range(28, 31)], filled=28, kinds=MAP)
def put_that_appends_to_the_index(u):
    u.put(28), u.put(29)


def nearly_empty_the_first_leaf(u):
    for _ in range(12):
        u.take()


@scenario(*[range(n, 30) for n in range(12, 16)], filled=30, kinds=MAP, setup=nearly_empty_the_first_leaf)
def gets_that_shrink_the_index(u):
    u.take(), u.take(), u.take()


def leave_one_free_line(u):
    """A large block is then carved from that line and from the block behind it."""
    u.put(0, 20_000)
    spare = FIRST_HEAP - snapshot(u.container).used_bytes
    u.take()
    u.put(0, 20_000 + spare - 64)
    assert FIRST_HEAP - snapshot(u.container).used_bytes == 64


@scenario([0], [0, 1], filled=0, kinds=["StagingArea", *MAP], setup=leave_one_free_line)
def put_across_a_tiny_fragment(u):
    u.put(1, LARGE)


def starving(call, *arguments):
    faults.starves = True
    try:
        with contextlib.suppress(MemoryError):
            call(*arguments)
            raise AssertionError("it did not fail")
    finally:
        faults.starves = False


@scenario([0, 1], [1], [0, 1])
def get_that_fails(u):
    starving(u.take)


@scenario([0, 1], [1], [0, 1], size=LARGE)
def get_of_a_view_that_fails(u):
    starving(u.take)


@scenario(range(4), [3], range(4), filled=4, kinds=["PaddingFIFOQueue"])
def dequeue_many_that_fails(u):
    starving(u.container.dequeue_many, 3)


@scenario([0, 1], [0], [0, 1], kinds=MAP, setup=drop_if_partly_taken)
def get_of_one_component_that_fails(u):
    starving(u.container.get, 1, [1])


@scenario([0, 1], [0], kinds=MAP, size=LARGE, setup=drop_if_partly_taken)
def get_that_leaves_little_of_a_key(u):
    u.container.get(1, [1])


def hold_past_the_kept_slabs(u):
    return [u.put(number) or u.take(copy=False) for number in range(KEPT_TICKETS + 1)]


@scenario([], [0], [], filled=0, kinds=["StagingArea"], prepare=hold_past_the_kept_slabs)
def use_a_ticket_of_a_late_slab(u):
    u.put(0)
    u.take(copy=False)


@scenario([], filled=0, kinds=["StagingArea"], prepare=lambda u: len(hold_past_the_kept_slabs(u)))
def free_a_late_slab(u):
    before = Internals(u.container).snapshot().used_bytes
    assert before - snapshot(u.container).used_bytes > 192 * KEPT_TICKETS


def blocked_batch(u):
    batch = blocked(u.container, u.container.dequeue_many, 4)

    def finish():
        u.put(2), u.put(3)
        assert batch.result(10)[0].tolist() == [0, 1, 2, 3]

    return finish


@scenario([], kinds=["PaddingFIFOQueue"], setup=blocked_batch)
def claim_in_the_place_of_an_absent_reader(u):
    faults.poll_interval = 4_000_000  # so that a reader who looks at the usual interval soon seems absent
    try:
        time.sleep(0.02)
        times_out(u.container.dequeue_many, 3)
    finally:
        faults.poll_interval = 0


@scenario([0, 1], [1])
def lease_and_acknowledge(u):
    u.container.lease().ack()


@scenario([0, 1], size=LARGE)
def lease_a_view_and_abort(u):
    u.container.lease().abort()


@scenario(range(4), [3], filled=4, kinds=["PaddingFIFOQueue"])
def lease_a_batch_and_acknowledge(u):
    u.container.lease_up_to(3).ack()


@scenario(range(4), filled=4, kinds=["PaddingFIFOQueue"])
def lease_a_batch_and_abort(u):
    u.container.lease_up_to(3).abort()


@scenario(
    [0, 1],
)
def lease_that_fails(u):
    starving(u.container.lease)


def return_out_of_order(u):
    leases = [u.container.lease() for _ in range(4)]
    for index in (1, 3, 0, 2):
        leases[index].abort()


@scenario(range(5), range(1, 5), filled=5, kinds=RINGS, setup=return_out_of_order)
def get_that_sorts_what_has_returned(u):
    u.take()


@scenario([0, 1], size=LARGE, prepare=lambda u: in_child(lambda: die(u.container.lease(), u.container.lease())))
def return_the_leases_of_the_dead(u):
    u.container.stats()


@scenario(
    [0, 1],
)
def detach_with_a_lease(u):
    with shmstage.attach("victim") as other:
        u.kept = other.lease()
    del u.kept


@scenario([0, 1], [], kinds=["PaddingFIFOQueue"])
def dequeue_when_it_is_due(u):
    u.container.dequeue_up_to(3, max_wait=0.0005)


@scenario([0, 1], kinds=["StagingArea", *MAP])
def peek_at_a_view(u):
    u.container.peek(1, copy=False)


@scenario([], filled=0, kinds=["StagingArea"])
def wait_for_any(u):
    shmstage.wait([u.container], 0.0005)


@scenario([0, 1])
def consume(u):
    with contextlib.suppress(KeyError), u.container.consuming():
        raise KeyError
    with u.container.consuming():
        pass


@scenario([0, 1], [1], kinds=MAP)
def discard_a_key(u):
    u.container.discard(0)


@scenario([0, 1], kinds=MAP)
def discard_what_is_yet_to_come(u):
    u.container.discard(2, or_next=True), u.container.discard(3, or_next=True)
    u.put(2)
    u.put(3, LARGE)


def discard_is_pending_unless_it_has_dropped_the_key(u):
    u.container.discard(2, or_next=True)
    put_number(u)

    def finish():
        info = u.container.stats()
        assert info.pending_discards == info.incomplete_size

    return finish


@scenario([0, 1], kinds=MAP, setup=discard_is_pending_unless_it_has_dropped_the_key)
def complete_a_discarded_key(u):
    put_payload(u)


@scenario([0, 1], [], kinds=MAP, setup=lambda u: u.container.discard(5, or_next=True) or None)
def clear_a_pending_discard(u):
    u.container.clear()


def replace(u, key, number, size=8):
    u.container.put(key, element(number, size), replace=True)


@scenario([0, 1], [0, 7], [8, 7], kinds=MAP, capacity=2)
def replace_keys(u):
    replace(u, 1, 7), replace(u, 0, 8, LARGE)


@scenario([0, 1], [0, 1, 7], kinds=MAP, setup=put_number)
def replace_an_incomplete_key(u):
    replace(u, 2, 7)


@scenario([0, 1], [7, 1], [7], kinds=MAP)
def replace_and_discard_leased_keys(u):
    first, second = u.container.lease(), u.container.lease()
    replace(u, 0, 7), u.container.discard(1)
    first.abort(), second.abort()


@scenario([0, 1], [0], kinds=MAP)
def clear_around_a_lease(u):
    lease = u.container.lease()
    u.container.clear()
    lease.abort()


def on_the_fast_path(*numbers, then=lambda u: None):
    """The options of a scenario that begins with these elements, which have come through the fast path."""

    def setup(u):
        open_fast_path(u)
        for number in numbers:
            u.put(number)
        return then(u)

    return {"kinds": RINGS, "filled": 0, "setup": setup}


@scenario([0], [0, 1], **on_the_fast_path(0))
def put_on_the_fast_path(u):
    u.put(1)


@scenario([0, 1], [1], **on_the_fast_path(0, 1))
def get_on_the_fast_path(u):
    puts, gets = fast_path_calls(u.container)
    u.take()
    assert fast_path_calls(u.container) == (puts, gets + 1)


@scenario([0], [0, 1], [1], [1, 2], [2], **on_the_fast_path(0))
def use_the_fast_path_around_a_critical_section(u):
    u.put(1), u.take(), u.container.stats(), u.put(2), u.take()


@scenario([0, 1], [0, 1, 2], **on_the_fast_path(0, 1))
def put_past_the_free_list(u):
    u.put(2)


@scenario([0, 1], [1], [0, 1], **on_the_fast_path(0, 1))
def get_on_the_fast_path_that_fails(u):
    starving(u.take)


@scenario([], [1], **on_the_fast_path(then=blocked_reader))
def put_that_leaves_the_fast_path_to_wake_a_reader(u):
    u.put(0)


@scenario([1, 2], [2], capacity=2, **on_the_fast_path(0, 1, then=blocked_writer))
def get_that_leaves_the_fast_path_to_wake_a_writer(u):
    u.take()


def acknowledge_on_the_fast_path(u):
    u.container.lease().ack()


@scenario([0, 1], [1], **on_the_fast_path(0, 1))
def lease_and_ack_on_the_fast_path(u):
    acknowledge_on_the_fast_path(u)
    assert Internals(u.container).snapshot().leased == 0


@scenario([1, 2], [2], prepare=acknowledge_on_the_fast_path, **on_the_fast_path(0, 1, 2))
def lease_with_the_ticket_left_on_the_fast_path(u):
    puts, gets = fast_path_calls(u.container)
    u.container.lease().ack()
    assert fast_path_calls(u.container) == (puts, gets + 1)


@scenario([1, 2], **on_the_fast_path(0, 1, 2, then=acknowledge_on_the_fast_path))
def abort_a_lease_with_anothers_ticket(u):
    u.container.lease().abort()


@scenario([1], prepare=acknowledge_on_the_fast_path, **on_the_fast_path(0, 1))
def release_the_ticket_left_on_the_fast_path(u):
    u.container.stats()


def read_one_short_of_a_fast_path(u):
    for number in range(8):
        u.put(number)
    for _ in range(7):
        u.take()


@scenario([7], [], [8], [], kinds=RINGS, filled=0, setup=read_one_short_of_a_fast_path)
def get_that_builds_the_fast_path(u):
    u.take(), u.put(8), u.take()
    assert fast_path_calls(u.container) == (0, 1)


def bypass_three_times(u):
    for _ in range(3):
        u.container.lease().abort()


@scenario([0], prepare=bypass_three_times, **on_the_fast_path(0))
def lease_that_removes_the_fast_path(u):
    before = Internals(u.container).snapshot().used_bytes
    u.container.lease().abort()
    assert Internals(u.container).snapshot().used_bytes < before


def die_on_the_fast_path(u):
    def put():
        faults.crash_in = 2
        u.put(1)

    in_child(put)
    assert Internals(u.container).snapshot().lock_holder


@scenario([0], [0, 2], prepare=die_on_the_fast_path, **on_the_fast_path(0))
def take_a_side_over_from_the_dead(u):
    u.put(2)
