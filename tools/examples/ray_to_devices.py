"""Ray Data computes batches anywhere in the cluster, and two emulated devices on this host sum them.

Needs `pip install '.[ray]'`, in the shmstage checkout.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import ray

import shmstage
from shmstage import ops

ROWS, BATCH = 10_000, 500


def step() -> None:
    ops.outfeed_enqueue(ops.infeed_dequeue("int64", (-1,)).sum(keepdims=True))


def main() -> None:
    squares = ray.data.range(ROWS).map_batches(lambda batch: {"square": batch["id"] ** 2})
    area, container, total = shmstage.StagingArea({"square": "int64"}, capacity=4), f"squares-{os.getpid()}", 0
    with ThreadPoolExecutor(1) as thread, area, shmstage.DeviceEmulator(step, 2, container=container):
        thread.submit(shmstage.ray.stream, squares, area, batch_size=BATCH)
        for batch in area:
            ops.infeed_enqueue_sharded(batch["square"], container=container)
            total += ops.outfeed_dequeue_sharded(["int64"], [(2,)], container=container)[0].sum()
    print(f"the devices' sum is {total}, and the formula gives {(ROWS - 1) * ROWS * (2 * ROWS - 1) // 6}")


if __name__ == "__main__":
    main()
