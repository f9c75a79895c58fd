"""An exposed container beside Ray's own queue. A task produces, and the driver consumes."""

import os
import time
from functools import partial
from typing import Any

import cluster
import streams
from harness import TRIAL_SECONDS, Case, Figures

import shmstage


def stream(ours: bool, node: str, nbytes: int, depth: int) -> Figures:
    with cluster.running(two_nodes=node == "far"):
        import ray.util.queue

        @ray.remote(resources={node: 1})
        def produce(queue: Any, array: Any, count: int) -> None:
            for _ in range(count):
                queue.put(array)

        if ours:
            local = shmstage.StagingArea("uint64", capacity=depth, shared_name=f"bench-{os.getpid()}", temporary=True)
            exposed = shmstage.ray.expose(local)
        else:
            local = exposed = ray.util.queue.Queue(depth, {"resources": {"near": 1}, "num_cpus": 0})
        count, seconds, array = 8, 0.0, streams.element(nbytes)
        while count < 64 or seconds < TRIAL_SECONDS:
            count *= 2
            start, task = time.monotonic(), produce.remote(exposed, array, count)
            for _ in range(count):
                last = local.get(timeout=60)
                if nbytes > streams.LARGE:
                    last.sum()
            seconds = time.monotonic() - start
            ray.get(task)
        return {"/s": count / seconds}


CASES = {
    f"ray-{node}-{size.replace(' ', '')}": Case(
        f"Ray, {size}, {where}",
        {
            name: partial(stream, ours, node, *streams.SIZES[size])
            for name, ours in (("shmstage", True), ("ray.util.queue", False))
        },
    )
    for node, where in (("near", "same host"), ("far", "from another node"))
    for size in ("64 B", "602 KB")
}
