"""Containers on a real Ray cluster. With one node, a handle that cannot attach stands in for a far one.

The cluster takes this process off the network, so run this folder alone.
"""

import asyncio
import contextlib
import os
import pickle
import sys
import unittest.mock

import numpy as np
import pytest

import shmstage
from tests.helpers import KINDS, snapshot, wait_for_waiters, wait_until
from tools.bench import cluster

TWO_NODES = bool(os.environ.get("SHMSTAGE_TEST_TWO_NODES"))
os.environ.update(cluster.SETTINGS)  # which Ray reads as it is imported
ray = pytest.importorskip("ray")


@pytest.fixture(scope="module", autouse=True)
def node():
    """The cluster. This is its second node, or None."""
    with cluster.running(TWO_NODES) as second:
        pytest.importorskip("ray.data")
        yield second


class Unreachable:
    def __reduce__(self):
        return shmstage.attach, ("nothing has this name",)


def exposed(container):
    handle = shmstage.ray.expose(container)
    if not TWO_NODES:
        handle._pickled = pickle.dumps(Unreachable())
    return handle


def far(function, *args):
    resources = {"far" if TWO_NODES else "near": 1}
    return ray.remote(num_cpus=0, max_retries=0, resources=resources)(function).remote(*args)


def test_on_its_own_host_a_handle_attaches_directly():
    area = shmstage.StagingArea("int64")
    task = ray.remote(resources={"near": 1})(lambda handle: (handle.put(1), type(handle._target).__name__)[1])
    assert ray.get(task.remote(shmstage.ray.expose(area))) == "StagingArea" and area.get() == 1


def test_every_element_arrives_once_in_order_and_capacity_pushes_back():
    def produce(handle, writer):
        assert type(handle._target).__name__ == "Remote"
        with handle.producing():
            for number in range(100):
                handle.put((writer, np.full({0: 600_000, 5: 50_000}.get(number % 20, 1), number)))

    area = shmstage.StagingArea(["int64"] * 2, capacity=4, producers=2, shared_name="ordered")
    handle = exposed(area)
    tasks = [far(produce, handle, writer) for writer in range(2)]
    wait_for_waiters(area, 2)
    assert area.size() == 4 == ray.get(far(lambda handle: handle.size(), handle))
    read = [(int(writer), int(values[-1])) for writer, values in area]
    assert all([number for writer, number in read if writer == own] == list(range(100)) for own in range(2))
    ray.get(tasks)


def test_every_kind_has_its_methods_and_errors():
    def use(area, queue, padding, table, objects):
        with pytest.raises(shmstage.DeadlineExceededError):
            area.get(timeout=0.01)
        with pytest.raises(shmstage.InvalidArgumentError, match="shape"):
            area.put(np.zeros(3))
        with pytest.raises(shmstage.InvalidArgumentError, match="timeout"):
            area.put(np.zeros(2), timeout=-1)
        with area.reserve() as array:
            array[:] = 1, 2
        assert asyncio.run(area.aio.peek(0)).tolist() == [1, 2] and area.get().flags.writeable
        queue.enqueue_many([1, 2, 3]), queue.close()
        with pytest.raises(shmstage.CancelledError):
            queue.enqueue(4)
        assert [batch.tolist() for batch in queue.batches(2)] == [[1, 2], [3]]
        padding.enqueue([1]), padding.enqueue([2, 3])
        assert padding.dequeue_many(2).tolist() == [[1, 0], [2, 3]]
        table.put(5, 50), table.put(3, 30), table.close()
        assert list(table) == [(3, 30), (5, 50)]
        objects.put({"a": np.arange(2)})
        assert objects.get()["a"].tolist() == [0, 1] and objects.empty()

    arguments = [("float64", (2,)), (-1, "int64", ()), (-1, "int64", (-1,)), ("int64",), ()]
    containers = [getattr(shmstage, kind)(*args, shared_name=kind) for kind, args in zip(KINDS, arguments, strict=True)]
    ray.get(far(use, *map(exposed, containers)))


def test_blocked_calls_starve_nobody():
    async def crowd(handle):
        readers = [asyncio.create_task(handle.aio.get(key)) for key in range(1100)]
        for key in reversed(range(1100)):
            await handle.aio.put(key, key)
        return [int(value) for _, value in await asyncio.gather(*readers)]

    handle = exposed(shmstage.MapStagingArea("int64", shared_name="crowd"))
    assert ray.get(far(lambda handle: asyncio.run(crowd(handle)), handle)) == list(range(1100))


def test_a_remote_producer_reserves_and_exits_as_a_local_one_does():
    def use(area):
        with contextlib.suppress(SystemExit), area.producing(timeout=60):
            with pytest.raises(shmstage.InvalidArgumentError, match="nothing was written"), area.reserve():
                pass
            with area.reserve() as element:
                element["label"] = 5
            sys.exit(0)

    area = shmstage.StagingArea({"image": "uint8", "label": "int64"}, {"image": (9,), "label": ()}, producers=1)
    ray.get(far(use, exposed(area)))
    assert [(each["label"], each["image"].any()) for each in area] == [(5, False)]


def test_leases_and_deadlines_cross():
    async def use_coroutines(queue):
        async with queue.aio.lease_up_to(5, max_wait=0.01) as batch:
            assert batch.tolist() == [7]
        await queue.aio.enqueue(8)
        assert (await queue.aio.dequeue_up_to(5, max_wait=0)).tolist() == [8]

    def use(queue, objects):
        queue.enqueue_many([1, 2, 3])
        with pytest.raises(KeyError), queue.lease() as value:
            assert value == 1 and value.flags.writeable and queue.stats().leased == 1
            raise KeyError
        lease = queue.lease_up_to(8, max_wait=0.01)
        assert (lease.element.tolist(), lease.attempt) == ([1], 2)
        lease.ack()
        with queue.lease_up_to(8, max_wait=0.01) as batch:
            assert batch.tolist() == [2, 3]
        with pytest.raises(shmstage.InvalidArgumentError, match="settled already"):
            lease.abort()
        queue.enqueue(7)
        with pytest.warns(RuntimeWarning, match="dropped unsettled"):
            queue.lease()
        asyncio.run(use_coroutines(queue))
        queue.enqueue(9)
        assert next(queue.batches(4, max_wait=0.01)).tolist() == [9]
        objects.put({"a": np.arange(2)}), objects.put("kept"), objects.close()
        leases = objects.leases()
        with next(leases) as found:
            assert found["a"].tolist() == [0, 1]
        kept = next(leases)
        objects.detach()
        return kept.element

    queue, objects = shmstage.FIFOQueue(-1, "int64", (), shared_name="leased"), shmstage.Queue(shared_name="objects")
    assert ray.get(far(use, exposed(queue), exposed(objects))) == "kept" == objects.get(timeout=0)
    assert (queue.size(), queue.stats().leased) == (0, 0)


def test_a_dead_readers_lease_comes_back():
    area = shmstage.StagingArea("int64", shared_name="orphan")
    area.put(5)
    handle = exposed(area)
    with pytest.raises(ray.exceptions.WorkerCrashedError):
        ray.get(far(lambda handle: (handle.lease(), os.kill(os.getpid(), 9)), handle))
    with (lease := area.lease(timeout=60)) as value:
        assert (value, lease.attempt) == (5, 2)


def test_a_cancelled_read_loses_nothing():
    async def cancel_once_it_has_taken(read, has_taken):
        task = asyncio.ensure_future(read)
        await asyncio.sleep(0)
        wait_until(has_taken)  # the loop is busy while the answer comes
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()

    async def poll(handle, queue):
        got = []
        for number in range(40):
            queue.enqueue(number)
            with contextlib.suppress(asyncio.TimeoutError):
                got.append(int(await asyncio.wait_for(handle.aio.dequeue(), 0.0001 * number)))
        return got

    def interrupt_once_it_has_taken(
        reply,
    ):
        ray.wait([reply])
        raise KeyboardInterrupt

    def unreachable(container):
        handle = shmstage.ray.expose(container)
        handle._pickled = pickle.dumps(Unreachable())
        return handle

    queue, table = shmstage.FIFOQueue(-1, "int64", ()), shmstage.MapStagingArea(["int64"] * 2)
    far_queue, far_table = unreachable(queue), unreachable(table)
    queue.enqueue_many([1, 2, 3]), table.put(4, (5, 6))
    for read in (far_queue.aio.dequeue(), far_queue.aio.dequeue_many(2), far_queue.aio.lease()):
        asyncio.run(cancel_once_it_has_taken(read, lambda: queue.size() < 3))
        assert queue.size() == 3
    for indices in (None, [1]):
        asyncio.run(cancel_once_it_has_taken(far_table.aio.get(4, indices), lambda: table.stats().nbytes < 16))
    with unittest.mock.patch("ray.get", interrupt_once_it_has_taken), pytest.raises(KeyboardInterrupt):
        far_queue.dequeue()
    assert queue.dequeue_many(3).tolist() == [1, 2, 3] and table.get(4, timeout=0) == (4, (5, 6))
    got = asyncio.run(poll(far_queue, queue))
    assert got + queue.dequeue_many(queue.size()).tolist() == list(range(40))
    far_queue.detach()
    wait_until(lambda: not snapshot(queue).views)


def test_calls_that_cannot_cross_are_refused_by_name():
    kept = shmstage.MapStagingArea("int64"), shmstage.Broadcast("int64")
    table, stream = map(shmstage.ray.expose, kept)
    calls = {
        "discard": [lambda: table.discard(1), lambda: table.aio.discard(1)],
        "copy=False": [lambda: table.peek(1, None, False), lambda: table.aio.peek(1, copy=False)],
        "consuming": [table.consuming],
        "subscribe": [stream.subscribe, lambda: iter(stream)],
        "wait": [lambda: shmstage.wait([table])],
    }
    for name, spellings in calls.items():
        for call in spellings:
            with pytest.raises(shmstage.InvalidArgumentError, match=f"{name}.* Ray"):
                call()
    stream.put(3)
    assert kept[1].subscribe(latest=True).get() == 3


def test_a_lost_actor_is_peer_lost():
    area = shmstage.StagingArea("int64", capacity=1, shared_name="lost")
    handle = exposed(area)
    task = far(lambda handle: [handle.put(1), handle.put(2)], handle)
    wait_for_waiters(area)
    ray.kill(handle._actors.gateway)
    with pytest.raises(shmstage.PeerLostError, match="not been retried"):
        ray.get(task)
    assert area.get() == 1 and area.size() == 0


def test_a_dataset_streams_in_and_its_failure_is_passed_on():
    area = shmstage.StagingArea({"id": "int64"})
    assert shmstage.ray.stream(ray.data.range(10, override_num_blocks=1), area, batch_size=4) == 3
    assert [batch["id"].tolist() for batch in area] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    area = shmstage.StagingArea("int64")
    with pytest.raises(Exception, match="ZeroDivisionError"):
        shmstage.ray.stream(ray.data.range(1).map(lambda row: 1 / 0), area)
    with pytest.raises(shmstage.PeerLostError, match="ZeroDivisionError"):
        area.get()


def test_a_lost_producer_is_peer_lost_after_what_it_had_put(node):
    """With two nodes it kills the far one, so it comes last."""

    def produce(handle):
        with handle.producing():
            handle.put(os.getpid())
            handle.peek(9)

    area = shmstage.StagingArea("int64", producers=1, shared_name="bereft")
    handle = exposed(area)
    task = far(produce, handle)
    wait_for_waiters(area)
    node.kill() if TWO_NODES else os.kill(int(area.peek(0)), 9)
    wait_until(lambda: area.stats().producers_lost)
    area.get()
    with pytest.raises(shmstage.PeerLostError, match="was lost"):
        area.get()
    del task


def test_shared_state_crosses_or_is_refused_with_the_reason():
    def use(frames, weights):
        frames.put(1), frames.put(2), weights.put({"step": 1}, timeout=5)
        with pytest.raises(shmstage.InvalidArgumentError, match="another node"):
            frames.put(shmstage.SharedArray([1]))
        with pytest.raises(KeyError), frames.producing():
            raise KeyError
        return list(frames), frames.stats().dropped

    frames = shmstage.Queue(1, on_full="drop_oldest", producers=1, on_peer_lost="ignore", shared_name="frames")
    news = (weights := shmstage.Broadcast(object, shared_name="weights")).subscribe(depth=2)
    assert ray.get(far(use, exposed(frames), exposed(weights))) == ([2], 1) and news.get() == {"step": 1}
    with pytest.raises(shmstage.InvalidArgumentError, match="one host"):
        shmstage.ray.expose(shmstage.SharedArray([1]))
