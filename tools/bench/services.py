"""Tasks in a pool of two workers, and single calls of a server."""

import concurrent.futures
import contextlib
import ctypes
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from harness import FORK, TRIAL_SECONDS, Case, Figures

import shmstage

WORKERS = 2
IMAGE, SMALL = np.ones((3, 224, 224), np.float32), np.arange(16, dtype=np.float32)
Run = Callable[[list[Any]], object]


def same(value: Any) -> Any:
    return value


def _with_futures(executor: Any) -> Run:
    def run(values: list[Any]) -> None:
        futures = [executor.submit(same, value) for value in values]
        futures.reverse()
        while futures:
            np.max(result) if type(result := futures.pop().result()) is np.ndarray else None

    return run


@contextlib.contextmanager
def _pool(name: str) -> Iterator[Run]:
    """Each value is a task of its own. mpire has no futures, and its docs advise `imap` for that."""
    if name == "mpire":
        from mpire import WorkerPool

        def run(values: list[Any]) -> None:
            for result in pool.imap(same, [(value,) for value in values], chunk_size=1):
                np.max(result) if type(result) is np.ndarray else None

        with WorkerPool(WORKERS, keep_alive=True) as pool:
            yield run
        return
    if name == "loky":
        from loky import get_reusable_executor

        os.environ["PYTHONPATH"] = os.path.dirname(__file__)  # its workers are not forked
        executor = get_reusable_executor(WORKERS)
    else:
        executor = (shmstage if name == "shmstage" else concurrent.futures).ProcessPoolExecutor(WORKERS)
    with executor:
        yield _with_futures(executor)


def tasks(name: str, value: Any, at_once: int) -> Figures:
    with _pool(name) as run:
        run([value] * at_once)
        start, count = time.monotonic(), 0
        while time.monotonic() - start < TRIAL_SECONDS:
            run([value] * at_once)
            count += at_once
        return {"tasks/s": count / (time.monotonic() - start)}


def _ours(name: str, is_server: bool) -> Any:
    service = shmstage.Service(name)
    return service.serve(same) if is_server else service.call


def _zmq(name: str, is_server: bool) -> Any:
    import zmq

    socket = zmq.Context().socket(zmq.REP if is_server else zmq.REQ)
    (socket.bind if is_server else socket.connect)(f"ipc://@{name}")
    while is_server:
        socket.send_pyobj(same(socket.recv_pyobj()))
    return lambda request: socket.send_pyobj(request) or socket.recv_pyobj()


def _iceoryx2(name: str, is_server: bool) -> Any:
    """Its payloads have a fixed type and are not pickled, and both sides poll."""
    import iceoryx2 as iox

    iox.set_log_level(iox.LogLevel.Error)
    payload, node = ctypes.c_uint8 * SMALL.nbytes, iox.NodeBuilder.new().create(iox.ServiceType.Ipc)
    service = node.service_builder(iox.ServiceName.new(name)).request_response(payload, payload).open_or_create()
    port = (service.server_builder() if is_server else service.client_builder()).create()

    def array_of(sample: Any) -> Any:
        return np.frombuffer(payload.from_address(sample.payload_ptr), SMALL.dtype)

    while is_server:
        if (request := port.receive()) is not None:
            array_of(response := request.loan_uninit())[:] = same(array_of(request))
            response.assume_init().send()
            request.delete()
    time.sleep(1)  # a request that is sent before the server has come is lost

    def call(value: Any, _kept: Any = node) -> Any:
        array_of(request := port.loan_uninit())[:] = value
        pending = request.assume_init().send()
        while (response := pending.receive()) is None:
            pass
        return array_of(response).copy()

    return call


def one_call(side: Callable[[str, bool], Any]) -> Figures:
    (server := FORK.Process(target=side, args=(name := f"bench-{os.urandom(8).hex()}", True))).start()
    try:
        call, seconds = side(name, False), []
        if not np.array_equal(call(SMALL), SMALL):
            raise ValueError("the reply is wrong")
        for _ in range(20_000):
            start = time.perf_counter()
            call(SMALL)
            seconds.append(time.perf_counter() - start)
        return {"µs": 1e6 * float(np.median(seconds)), "µs at the 99th percentile": 1e6 * np.percentile(seconds, 99)}
    finally:
        server.kill()
        server.join()


def memory_of_calls() -> Figures:
    """Of a client and a server together, from the 50,000th call to the millionth."""
    import psutil

    (server := FORK.Process(target=(service := shmstage.Service()).serve, args=(same,))).start()
    used = []
    for count in (50_000, 950_000):
        sum(1 for _ in service.map(SMALL for _ in range(count // 2)))
        sum(1 for _ in range(count // 2) if service.call(SMALL) is not None)
        used.append(sum(psutil.Process(pid).memory_full_info().pss for pid in (os.getpid(), server.pid)))
    service.close()
    server.join()
    return {"MB more": (used[1] - used[0]) / 1e6}


_POOLS = ("shmstage", "concurrent.futures", "loky", "mpire")
_SIDES = {"shmstage": _ours, "pyzmq with pickle": _zmq, "iceoryx2, fixed types": _iceoryx2}
CASES = {
    "tasks-tiny": Case("tiny tasks", {name: partial(tasks, name, 1, 2000) for name in _POOLS}),
    "tasks-array": Case("a 602 KB array there and back", {name: partial(tasks, name, IMAGE, 200) for name in _POOLS}),
    "service-call": Case(
        "one call with a small array",
        {name: partial(one_call, side) for name, side in _SIDES.items()},
        lower_is_better=True,
    ),
    "service-memory": Case("a million calls", {"shmstage": memory_of_calls}, lower_is_better=True),
}
