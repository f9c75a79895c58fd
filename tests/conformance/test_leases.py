"""An element outlives its reader, in every kind that has leases."""

import asyncio
import gc
import os
import pickle
import signal
from queue import Empty

import numpy as np
import pytest

import shmstage
from shmstage import CancelledError, DeadlineExceededError, InvalidArgumentError, OutOfRangeError
from tests.helpers import (
    RINGS,
    Child,
    Uniform,
    assert_sound,
    blocked,
    die,
    element,
    keep_checking,
    number_of,
    snapshot,
    stopped_lock_holder,
    wait_for_waiters,
    wait_until,
)

LARGE = 100_000


@pytest.fixture(params=RINGS)
def kind(request):
    return request.param


def filled(kind, count, capacity=None, size=8, **options):
    box = Uniform(kind, capacity, shared_name="leased", **options)
    for number in range(count):
        box.put(number, size)
    return box


def counts(box):
    info = box.container.stats()
    return info.size, info.leased, info.redelivered


def test_leaving_the_block_acknowledges_and_an_exception_gives_back(kind):
    box = filled(kind, 2)
    with pytest.raises(KeyError), (lease := box.container.lease()) as found:
        assert (number_of(found), lease.attempt, counts(box)) == (0, 1, (1, 1, 0)) and found is lease.element
        raise KeyError
    with (lease := box.container.lease()) as found:
        assert (number_of(found), lease.attempt) == (0, 2) and isinstance(lease, shmstage.Lease)
    assert (counts(box), box.drain()) == ((1, 0, 1), [1])


@pytest.mark.parametrize("size", [8, LARGE])
@pytest.mark.parametrize("copy", [None, False, True])
def test_a_later_attempt_does_not_see_what_was_written_to_a_lease(kind, size, copy):
    box = filled(kind, 1, size=size)
    lease = box.container.lease(copy)
    lease.element[1][:] = 9
    lease.abort()
    with box.container.lease(copy) as found:
        assert number_of(found) == 0 and (lease.element[1] == 9).all()


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 2, 1, 0), (2, 0, 3, 1)])
def test_elements_go_back_in_the_order_of_their_puts(kind, order):
    box = filled(kind, 6)
    leases = [box.container.lease() for _ in order]
    for index in order:
        leases[index].abort()
    assert box.drain() == list(range(6))


def test_thousands_go_back_in_order_past_a_ring_that_has_filled_meanwhile():
    box = filled("StagingArea", 3000)
    leases = [box.container.lease() for _ in range(3000)]
    for number in range(3000, 4090):
        box.put(number)
    for index in np.random.default_rng(0).permutation(3000):
        leases[index].abort()
    assert_sound(box.container)
    assert box.drain() == list(range(4090))


@pytest.mark.parametrize("size", [8, LARGE])
def test_a_killed_readers_elements_reach_a_waiting_reader(kind, size):
    box = filled(kind, 2, size=size)
    box.container.close()
    holder = Child(lambda: ([box.container.lease(), box.container.lease()], os.kill(os.getpid(), signal.SIGSTOP)))
    wait_until(lambda: counts(box) == (0, 2, 0))
    assert [peer.leased for peer in box.container.stats().peers] == [0, 2]
    reader = blocked(box.container, list, box)
    holder.kill()
    assert reader.result() == [0, 1]


def test_attempt_lets_a_program_give_up_on_an_element_that_kills_its_readers(kind):
    box = filled(kind, 2)
    box.container.close()

    def work():
        done = []
        for lease in box.container.leases():
            with lease as found:
                if number_of(found) == 0 and lease.attempt < 3:
                    die()
                done.append((number_of(found), lease.attempt))
        return done

    for _ in range(2):
        assert Child(work).wait() == -signal.SIGKILL and box.container.size() == 2
    assert work() == [(0, 3), (1, 1)]


def test_detaching_gives_back_and_leaves_the_arrays_valid(kind):
    box = filled(kind, 1, size=LARGE)
    other = shmstage.attach("leased")
    lease = other.lease()
    other.detach()
    assert counts(box) == (1, 0, 1)
    with pytest.raises(CancelledError, match="detached"):
        lease.ack()
    assert box.drain() == [0] == [number_of(lease.element)]


def test_a_lease_keeps_its_handle_attached(kind):
    box = filled(kind, 1)
    lease = shmstage.attach("leased").lease()
    gc.collect()
    lease.ack()
    assert counts(box) == (0, 0, 0)


def test_a_dropped_lease_gives_back_and_warns_though_its_arrays_are_kept(kind):
    box = filled(kind, 1, size=LARGE)
    with pytest.warns(RuntimeWarning, match="dropped unsettled"):
        kept = box.container.lease().element
    assert box.drain() == [0] == [number_of(kept)]


@pytest.mark.parametrize("in_child", [False, True])
def test_the_next_reader_cannot_change_a_former_holders_views(kind, in_child):
    box, gate = filled(kind, 2, size=LARGE), shmstage.Queue()
    box.take()
    lease = box.container.lease()
    kept = [lease.element]
    child = in_child and Child(lambda: gate.get() and number_of(kept[0]))
    lease.abort()
    if child:
        del lease, kept[0]
    box.take()[1][:] = 9
    gate.put(True)
    assert (child.result() if child else number_of(kept[0])) == 1


def test_leased_elements_take_no_room_outlast_a_clear_and_return_past_limits_and_close(kind):
    box = filled(kind, 1, capacity=1)
    writer = blocked(box.container, box.put, 1)
    lease = box.container.lease()
    writer.result()
    box.container.clear()
    box.put(2, timeout=0)
    box.container.close()
    lease.abort()
    assert list(box) == [0, 2]


@pytest.mark.parametrize("ending", ["ack", "abort"])
def test_nobody_sees_the_end_while_a_lease_is_open(kind, ending):
    box = filled(kind, 1)
    lease = box.container.lease()
    box.container.close(cancel_pending_enqueues=True)
    with pytest.raises(DeadlineExceededError, match="1 more are leased"):
        box.get(timeout=0)
    reader = Child(list, box)
    wait_for_waiters(box.container)
    getattr(lease, ending)()
    assert reader.result() == [0] * (ending == "abort")


def test_a_read_that_waits_only_for_its_own_leases_warns_once():
    box = filled("StagingArea", 1)
    box.container.close()
    with box.container.lease(), pytest.warns(RuntimeWarning, match="its own handle has leased") as warned:  # noqa: SIM117
        with pytest.raises(DeadlineExceededError):
            box.get(timeout=1.5)
    assert len(warned) == 1


def test_settling_twice_is_an_error_that_changes_nothing(kind):
    box = filled(kind, 3)
    for first in ("ack", "abort"):
        with (lease := box.container.lease()):
            getattr(lease, first)()
        before = counts(box)
        for again in (lease.ack, lease.abort, lease.__enter__):
            with pytest.raises(InvalidArgumentError, match="settled already"):
                again()
        assert counts(box) == before
    assert box.drain() == [1, 2]


@pytest.mark.filterwarnings("error")
def test_a_forked_child_can_read_a_lease_but_not_settle_it(kind):
    box = filled(kind, 1, size=LARGE)
    leases = [box.container.lease()]

    def misuse():
        for call in (leases[0].ack, leases[0].abort, leases[0].__enter__):
            with pytest.raises(InvalidArgumentError, match="forked"):
                call()
        box.container.detach()
        return number_of(leases.pop().element)

    assert Child(misuse).result() == 0 and counts(box) == (0, 1, 0)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(leases[0])
    leases[0].ack()


@pytest.mark.parametrize("ending", ["ack", "abort"])
def test_settling_never_waits_for_the_lock_and_outlasts_a_death(ending):
    box, gate = filled("StagingArea", 1), shmstage.Queue()

    def settle():
        lease = box.container.lease()
        gate.get()
        getattr(lease, ending)()
        die()

    reader = Child(settle)
    wait_until(lambda: counts(box) == (0, 1, 0))
    holder = stopped_lock_holder(box, work=keep_checking)
    gate.put(None)
    reader.wait()
    holder.kill()
    assert counts(box) == ((0, 0, 0) if ending == "ack" else (1, 0, 1))


def test_the_coroutines(kind):
    async def main(container):
        (await asyncio.create_task(container.aio.lease())).abort()
        async with container.aio.lease(True) as found:
            assert number_of(found) == 0 and found[1].flags.writeable
        seen = []
        async for lease in container.aio.leases():
            async with lease as found:
                seen.append(number_of(found))
        return seen

    box = filled(kind, 3)
    box.container.close()
    assert asyncio.run(main(box.container)) == [1, 2] and counts(box) == (0, 0, 1)


def test_an_element_that_has_come_back_is_leased_alone_and_without_waiting_for_more():
    queue = shmstage.FIFOQueue(8, "int64", ())
    queue.enqueue_many([0, 1, 2])
    failed = queue.lease_up_to(2)
    waiting = blocked(queue, queue.lease_up_to, 4)
    failed.abort()
    leases = [waiting.result(), queue.lease_up_to(4, timeout=0)]
    with pytest.raises(DeadlineExceededError):
        queue.lease_up_to(4, timeout=0)
    queue.enqueue(3)
    leases.append(queue.lease_up_to(2))
    assert [(lease.element.tolist(), lease.attempt) for lease in leases] == [([0], 2), ([1], 2), ([2, 3], 1)]
    for lease in leases:
        lease.ack()


def test_a_batch_is_leased_whole():
    box = filled("PaddingFIFOQueue", 5)
    queue = box.container
    lease = queue.lease_up_to(4, return_shapes=True)
    (numbers, payloads), (_, shapes) = lease.element
    assert (numbers.tolist(), payloads[:, 0].tolist(), shapes.tolist()) == ([0, 1, 2, 3], [0, 1, 2, 3], [[8]] * 4)
    assert (lease.attempt, counts(box)) == (1, (1, 4, 0))
    queue.close()
    with pytest.raises(DeadlineExceededError):
        queue.dequeue_many(2, timeout=0)
    with queue.lease_up_to(3) as (numbers, _):
        assert numbers.tolist() == [4]
    lease.ack()
    with pytest.raises(OutOfRangeError):
        queue.lease_up_to(3)
    assert not snapshot(queue).views


def test_an_element_that_returns_joins_the_batch_that_is_being_gathered():
    box = filled("PaddingFIFOQueue", 1)
    lease = box.container.lease()
    box.put(1, 50)
    batch = blocked(box.container, box.container.dequeue_many, 3)
    lease.abort()
    assert_sound(box.container)
    box.put(2)
    assert batch.result()[0].tolist() == [0, 1, 2]


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


def test_an_object_that_cannot_be_unpickled_stays_until_it_is_acknowledged():
    queue = shmstage.Queue()
    queue.put(Unloadable())
    with pytest.raises(ValueError, match="no number"), queue.lease():
        pass
    lease = queue.lease(timeout=0)
    assert lease.attempt == 2
    lease.ack()
    with pytest.raises(Empty):
        queue.lease(timeout=0)


@pytest.mark.filterwarnings("error")
def test_a_leased_tensor_is_its_readers_own():
    torch = pytest.importorskip("torch")
    queue = shmstage.Queue()
    queue.put({"tensor": torch.ones(LARGE), "array": element(1, LARGE)[1]})
    lease = queue.lease()
    lease.element["tensor"].zero_()
    lease.abort()
    assert queue.get()["tensor"].sum() == LARGE


def wait_at_the_gate(name):
    return shmstage.attach(name).get()


class SlowToLoad:
    def __reduce__(self):
        return wait_at_the_gate, ("gate",)


def test_a_child_that_is_forked_while_a_thread_unpickles_can_lease():
    queue, gate = shmstage.Queue(), shmstage.Queue(shared_name="gate")
    queue.put(SlowToLoad()), queue.put("second")

    def lease():
        with queue.lease() as found:
            return found

    first = blocked(gate, lease)
    assert Child(lease).result() == "second"
    gate.put("first")
    assert first.result() == "first"
