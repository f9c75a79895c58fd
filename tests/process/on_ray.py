"""Checks that run on a real cluster. With one node, a handle that cannot attach stands in for a far one."""

import asyncio
import os
import pickle
import sys

import numpy as np
import pytest

import shmstage
from tests.helpers import KINDS, wait_for_waiters, wait_until
from tools.bench import cluster

TWO_NODES = sys.argv[1] == "two"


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


def on_its_own_host_a_handle_attaches_directly():
    area = shmstage.StagingArea("int64")
    task = ray.remote(resources={"near": 1})(lambda handle: (handle.put(1), type(handle._target).__name__)[1])
    assert ray.get(task.remote(shmstage.ray.expose(area))) == "StagingArea" and area.get() == 1


def every_element_arrives_once_in_order_and_capacity_pushes_back():
    def produce(handle, lane):
        assert type(handle._target).__name__ == "Remote"
        with handle.producing():
            for number in range(100):
                handle.put((lane, np.full({0: 600_000, 5: 50_000}.get(number % 20, 1), number)))

    area = shmstage.StagingArea(["int64"] * 2, capacity=4, producers=2, shared_name="ordered")
    handle = exposed(area)
    tasks = [far(produce, handle, lane) for lane in range(2)]
    wait_for_waiters(area, 2)
    assert area.size() == 4 == ray.get(far(lambda handle: handle.size(), handle))
    read = [(int(lane), int(values[-1])) for lane, values in area]
    assert all([number for lane, number in read if lane == own] == list(range(100)) for own in range(2))
    ray.get(tasks)


def every_kind_has_its_methods_and_errors():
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


def blocked_calls_starve_nobody():
    async def crowd(handle):
        readers = [asyncio.create_task(handle.aio.get(key)) for key in range(1100)]
        for key in reversed(range(1100)):
            await handle.aio.put(key, key)
        return [int(value) for _, value in await asyncio.gather(*readers)]

    handle = exposed(shmstage.MapStagingArea("int64", shared_name="crowd"))
    assert ray.get(far(lambda handle: asyncio.run(crowd(handle)), handle)) == list(range(1100))


def a_lost_actor_is_peer_lost():
    area = shmstage.StagingArea("int64", capacity=1, shared_name="lost")
    handle = exposed(area)
    task = far(lambda handle: [handle.put(1), handle.put(2)], handle)
    wait_for_waiters(area)
    ray.kill(handle._actors.gateway)
    with pytest.raises(shmstage.PeerLostError, match="not been retried"):
        ray.get(task)
    assert area.get() == 1 and area.size() == 0


def a_dataset_streams_in_and_its_failure_is_passed_on():
    area = shmstage.StagingArea({"id": "int64"})
    assert shmstage.ray.stream(ray.data.range(10, override_num_blocks=1), area, batch_size=4) == 3
    assert [batch["id"].tolist() for batch in area] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    area = shmstage.StagingArea("int64")
    with pytest.raises(Exception, match="ZeroDivisionError"):
        shmstage.ray.stream(ray.data.range(1).map(lambda row: 1 / 0), area)
    with pytest.raises(shmstage.PeerLostError, match="ZeroDivisionError"):
        area.get()


def a_lost_producer_is_peer_lost_after_what_it_had_put():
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


with cluster.running(TWO_NODES) as node:
    import ray.data

    on_its_own_host_a_handle_attaches_directly()
    every_element_arrives_once_in_order_and_capacity_pushes_back()
    every_kind_has_its_methods_and_errors()
    blocked_calls_starve_nobody()
    a_lost_actor_is_peer_lost()
    a_dataset_streams_in_and_its_failure_is_passed_on()
    a_lost_producer_is_peer_lost_after_what_it_had_put()
print("all passed")
