"""Each peer behind one interface, used as its documentation advises. Arrays go in, and arrays come out."""

import ctypes
import os
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
from harness import FORK
from numpy.typing import NDArray

import shmstage

Array = NDArray[np.uint64]
Read = Callable[[Array], object] | None
LARGE = 64 << 10


class Transport:
    """Made before the fork. Producer i and consumer i ask for their ends afterwards."""

    queue: Any

    def __init__(self, nbytes: int, depth: int, producers: int = 1, consumers: int = 1) -> None:
        self.nbytes, self.depth, self.producers, self.consumers = nbytes, depth, producers, consumers
        self.create()

    def create(self) -> None:
        self.queue = FORK.Queue(self.depth)

    def sender(self, producer: int) -> Callable[[Array], object]:
        return self.queue.put

    def receiver(self, consumer: int) -> Callable[[], Array]:
        return self.queue.get

    def drainer(self, consumer: int, read: Read) -> Callable[[int], Array]:
        """Receives a count of elements, and returns the last."""
        receive = self.receiver(consumer)

        def drain(count: int) -> Array:
            for _ in range(count - 1):
                read(receive()) if read else receive()
            last = receive()
            return last if not read or read(last) else last[:0]

        return drain


class Shmstage(Transport):
    def create(self) -> None:
        name = f"bench-{os.urandom(8).hex()}"
        shape = (self.nbytes // 8,)
        self.queue = shmstage.StagingArea("uint64", shape, capacity=self.depth, shared_name=name, temporary=True)


class Fifo(Transport):
    def create(self) -> None:
        self.queue = shmstage.FIFOQueue(self.depth, "uint64", (self.nbytes // 8,))

    def sender(self, producer: int) -> Callable[[Array], object]:
        return self.queue.enqueue

    def receiver(self, consumer: int) -> Callable[[], Array]:
        return self.queue.dequeue


class Objects(Transport):
    def create(self) -> None:
        self.queue = shmstage.Queue(self.depth)


class Torch(Transport):
    def create(self) -> None:
        import torch.multiprocessing

        torch.set_num_threads(1)
        self.queue, self.from_numpy = torch.multiprocessing.get_context("fork").Queue(self.depth), torch.from_numpy

    def sender(self, producer: int) -> Callable[[Array], object]:
        return lambda array: self.queue.put(self.from_numpy(array))

    def receiver(self, consumer: int) -> Callable[[], Array]:
        return lambda: self.queue.get().numpy()


class FasterFifo(Transport):
    def create(self) -> None:
        import faster_fifo

        self.queue = faster_fifo.Queue(max_size_bytes=self.depth * (self.nbytes + 256))

    def sender(self, producer: int) -> Callable[[Array], object]:
        return lambda array: self.queue.put(array, timeout=600)

    def drainer(self, consumer: int, read: Read) -> Callable[[int], Array]:
        if self.nbytes > LARGE:
            return super().drainer(consumer, read)

        def drain(count: int) -> Array:
            while count:
                count -= len(arrays := self.queue.get_many(max_messages_to_get=count))
            return arrays[-1]

        return drain


class Dejaq(Transport):
    def create(self) -> None:
        import dejaq

        self.queue = dejaq.DejaQueue(buffer_bytes=self.depth * (self.nbytes + 256))

    def drainer(self, consumer: int, read: Read) -> Callable[[int], Array]:
        if not read:
            return super().drainer(consumer, read)

        def in_place(array: Array) -> Array:  # a callback saves its copy
            return array[: bool(read(array))].copy()

        return lambda count: [self.queue.get(callback=in_place) for _ in range(count)][-1]


class Zmq(Transport):
    """PUSH and PULL over ipc, as raw bytes. Each producer keeps to one consumer."""

    def create(self) -> None:
        import zmq

        self.zmq, self.directory = zmq, tempfile.TemporaryDirectory()

    def _socket(self, kind: int) -> Any:
        socket = self.zmq.Context.instance().socket(kind)
        socket.hwm = self.depth
        return socket

    def sender(self, producer: int) -> Callable[[Array], object]:
        socket = self._socket(self.zmq.PUSH)
        socket.connect(f"ipc://{self.directory.name}/{producer % self.consumers}")
        return socket.send if self.nbytes < LARGE else lambda array: socket.send(array, copy=False)

    def receiver(self, consumer: int) -> Callable[[], Array]:
        socket = self._socket(self.zmq.PULL)
        socket.bind(f"ipc://{self.directory.name}/{consumer}")
        receive, copy, frombuffer, dtype = socket.recv, self.nbytes < LARGE, np.frombuffer, np.dtype(np.uint64)
        return lambda: frombuffer(receive(0, copy), dtype)


class Iceoryx2(Transport):
    """Loaned samples, read in place, with a polling subscriber. Each producer keeps to one consumer."""

    overflows = False

    def create(self) -> None:
        import iceoryx2

        iceoryx2.set_log_level(iceoryx2.LogLevel.Error)
        self.iox, self.name = iceoryx2, f"bench-{os.urandom(8).hex()}"
        self.payload = ctypes.c_uint64 * (self.nbytes // 8)

    def _service(self, consumer: int, subscribers: int = 1) -> Any:
        self.node = self.iox.NodeBuilder.new().create(self.iox.ServiceType.Ipc)
        builder = self.node.service_builder(self.iox.ServiceName.new(f"{self.name}-{consumer}"))
        builder = builder.publish_subscribe(self.payload).payload_alignment(self.iox.Alignment.new(64))
        builder = builder.max_publishers(self.producers).max_subscribers(subscribers).history_size(0)
        return builder.subscriber_max_buffer_size(self.depth).enable_safe_overflow(self.overflows).open_or_create()

    def sender(self, producer: int) -> Callable[[Array], object]:
        builder = self._service(producer % self.consumers).publisher_builder()
        loan = builder.backpressure_strategy(self.iox.BackpressureStrategy.RetryUntilDelivered).create().loan_uninit
        view, frombuffer, dtype = self.payload.from_address, np.frombuffer, np.dtype(np.uint64)

        def send(array: Array) -> None:
            sample = loan()
            frombuffer(view(sample.payload_ptr), dtype)[:] = array
            sample.assume_init().send()

        return send

    def receiver(self, consumer: int) -> Callable[[], Array]:
        poll = self._service(consumer).subscriber_builder().create().receive
        view, frombuffer, dtype = self.payload.from_address, np.frombuffer, np.dtype(np.uint64)
        crowded, held = self.producers + self.consumers > len(os.sched_getaffinity(0)), None

        def receive() -> Array:
            nonlocal held
            held = None
            while (held := poll()) is None:
                if crowded:
                    os.sched_yield()
            return frombuffer(view(held.payload_ptr), dtype)

        return receive


ALL: dict[str, type[Transport]] = {
    "shmstage": Shmstage,
    "multiprocessing.Queue": Transport,
    "torch.multiprocessing": Torch,
    "faster-fifo": FasterFifo,
    "dejaq": Dejaq,
    "pyzmq": Zmq,
    "iceoryx2": Iceoryx2,
}
