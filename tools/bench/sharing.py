"""One stream for several readers, and the other ways to read: leases, deadlines and waiting for any."""

import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import psutil
import streams
import transports
from costs import cpu_share
from harness import FORK, Case, Figures
from transports import Array, Transport

import shmstage

SIZES = {"4 KiB": (4096, 256), "6 MB": (1920 * 1080 * 3, 4)}
"""Bytes, and the depth of every contender's queue."""
STALL_SECONDS = 10
MAX_WAIT = 0.005


def stalled() -> RuntimeError:
    return RuntimeError(f"stalled: a subscriber got nothing for {STALL_SECONDS} s")


class Broadcast(Transport):
    def create(self) -> None:
        options: dict[str, Any] = {"shared_name": f"bench-{os.urandom(8).hex()}", "temporary": True}
        self.queue = shmstage.Broadcast("uint64", (self.nbytes // 8,), capacity=self.depth, **options)

    def receiver(self, consumer: int) -> Callable[[], Array]:
        return self.queue.subscribe().get


class ZmqBroadcast(transports.Zmq):
    """XPUB with XPUB_NODROP, so that a full queue blocks the publisher."""

    def sender(self, producer: int) -> Callable[[Array], object]:
        socket = self._socket(self.zmq.XPUB)
        socket.xpub_nodrop = socket.xpub_verbose = 1
        socket.bind(f"ipc://{self.directory.name}/all")
        for _ in range(self.consumers):
            socket.recv()  # a subscription
        return socket.send if self.nbytes < transports.LARGE else lambda array: socket.send(array, copy=False)

    def receiver(self, consumer: int) -> Callable[[], Array]:
        socket = self._socket(self.zmq.SUB)
        socket.rcvtimeo = 1000 * STALL_SECONDS
        socket.subscribe(b"")
        socket.connect(f"ipc://{self.directory.name}/all")
        recv, copy, frombuffer, dtype = socket.recv, self.nbytes < transports.LARGE, np.frombuffer, np.dtype(np.uint64)

        def receive() -> Array:
            try:
                return frombuffer(recv(0, copy), dtype)
            except self.zmq.Again:
                raise stalled() from None

        return receive


class Iceoryx2Broadcast(transports.Iceoryx2):
    """One service for all. A subscriber that finds nothing yields its core."""

    def _service(self, consumer: int) -> Any:
        return super()._service(0, subscribers=self.consumers)

    def receiver(self, consumer: int) -> Callable[[], Array]:
        poll = self._service(consumer).subscriber_builder().create().receive
        view, frombuffer, dtype, held = self.payload.from_address, np.frombuffer, np.dtype(np.uint64), None

        def receive() -> Array:
            nonlocal held
            held = end = None
            while (held := poll()) is None:
                os.sched_yield()
                if time.monotonic() > (end := end or time.monotonic() + STALL_SECONDS):
                    raise stalled()
            return frombuffer(view(held.payload_ptr), dtype)

        return receive


def fan_out(kind: type[Transport], nbytes: int, depth: int, subscribers: int) -> Figures:
    """The rate at which the publisher's elements reach all subscribers, each of which sums every one."""
    transport, total = kind(nbytes, depth, 1, subscribers), streams.element(nbytes).sum()

    def publish() -> Callable[[int], None]:
        return partial(streams.repeat, transport.sender(0), streams.element(nbytes))

    def subscribe(number: int) -> Callable[[int], None]:
        receive, add = transport.receiver(number), np.add.reduce

        def work(count: int) -> None:
            for _ in range(count):
                if add(receive()) != total:
                    raise ValueError("the element is wrong")

        return work

    # Subscribers come first, so that their word of a stall is heard before a stuck publisher is waited for.
    figures = streams.rates(nbytes, [*(partial(subscribe, n) for n in range(subscribers)), publish], depth)
    return figures | ({"MB committed": transport.queue.stats().committed_bytes / 1e6} if kind is Broadcast else {})


class Leases(transports.Shmstage):
    def drainer(self, consumer: int, read: transports.Read) -> Callable[[int], Array]:
        lease = self.queue.lease

        def drain(count: int) -> Array:
            for _ in range(count):
                with lease() as element:
                    pass
            return element

        return drain


def batch_with_a_deadline() -> Figures:
    """From the put of an element to the return of its batch. One comes every 20 ms, so each waits alone."""
    queue = shmstage.FIFOQueue(64, "float64", ())

    def trickle() -> None:
        for _ in range(100):
            time.sleep(4 * MAX_WAIT)
            queue.enqueue(time.monotonic())
        queue.close()

    (producer := FORK.Process(target=trickle)).start()
    waits = [time.monotonic() - batch[0] for batch in queue.batches(32, max_wait=MAX_WAIT)]
    producer.join()
    middle, tail = np.percentile(waits, [50, 99])
    return {"ms, median": 1e3 * middle, "ms, 99th percentile": 1e3 * tail}


def blocked_on_many() -> Figures:
    areas = [shmstage.StagingArea("int64") for _ in range(64)]
    (waiter := FORK.Process(target=shmstage.wait, args=(areas,))).start()
    share = cpu_share([psutil.Process(waiter.pid)])
    areas[-1].put(0)
    waiter.join()
    return {"% of a core": share}


_PUBLISHERS = {"shmstage": Broadcast, "iceoryx2": Iceoryx2Broadcast, "pyzmq": ZmqBroadcast}
CASES = {
    **{
        f"broadcast-{size.replace(' ', '')}-to-{count}": Case(
            f"{size} broadcast to {count}",
            {name: partial(fan_out, kind, *SIZES[size], count) for name, kind in _PUBLISHERS.items()},
        )
        for size in SIZES
        for count in (1, 4)
    },
    "lease": Case(
        "4 KiB by way of reading",
        {
            name: partial(streams.stream, kind, *SIZES["4 KiB"])
            for name, kind in (("lease and ack", Leases), ("get", transports.Shmstage))
        },
    ),
    "max-wait": Case("a batch with max_wait of 5 ms", {"shmstage": batch_with_a_deadline}),
    "wait-idle": Case("a blocked wait() on 64 containers", {"shmstage": blocked_on_many}),
}
