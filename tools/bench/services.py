"""Tasks in a pool of two workers, and single calls of a server."""

import collections
import concurrent.futures
import contextlib
import ctypes
import os
import resource
import statistics
import sys
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from harness import FORK, TRIAL_SECONDS, Case, Figures, Worker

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


def image(_: Any) -> Any:
    return IMAGE.copy()  # one pickle would hold the same array only once for a whole batch


def first_of(array: Any, _: Any) -> Any:
    return array[0]


def _rate(run: Callable[[], object], count: int) -> Figures:
    run()
    start, done = time.monotonic(), 0
    while time.monotonic() - start < TRIAL_SECONDS:
        run()
        done += count
    return {"calls/s": done / (time.monotonic() - start)}


def pool_map(is_ours: bool, function: Callable[[Any], Any], count: int, chunksize: int | None) -> Figures:
    with (shmstage.Pool if is_ours else FORK.Pool)(WORKERS) as pool:
        if chunksize is None:
            return _rate(lambda: pool.map(function, range(count)), count)
        return _rate(lambda: collections.deque(pool.imap(function, range(count), chunksize), 0), count)


def end_lokys_workers() -> None:
    """Ends the workers that joblib would keep for five minutes."""
    from joblib.externals.loky import get_reusable_executor

    get_reusable_executor(reuse=True).shutdown()


def parallel(backend: str, function: Callable[..., Any], count: int, nbytes: int) -> Figures:
    """With joblib's defaults, which batch quick tasks. With `nbytes`, every task takes one array of that size."""
    import joblib

    os.environ["PYTHONPATH"] = os.pathsep.join([os.path.dirname(__file__), *sys.path])  # its workers are not forked
    shmstage.joblib.register()
    shared, call = [np.ones(nbytes // 8)] if nbytes else [], joblib.delayed(function)
    with joblib.Parallel(WORKERS, backend=backend, return_as="generator") as run:
        figures = _rate(lambda: collections.deque(run(call(*shared, number) for number in range(count)), 0), count)
    end_lokys_workers()
    return figures


def _family() -> list[Any]:
    import psutil

    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def idle(kind: Any) -> Figures:
    """Eight workers and their owner."""

    def nanoseconds() -> int:
        threads = (Path(f"/proc/{process.pid}/task").iterdir() for process in family)
        return sum(int((thread / "schedstat").read_text().split()[0]) for each in threads for thread in each)

    with kind(8) as executor:
        list(executor.map(same, range(100)))
        time.sleep(2)
        family = _family()
        before = nanoseconds()
        time.sleep(10)
        return {"% of a core": (nanoseconds() - before) / 1e8}


def memory_of_tasks(with_imap: bool) -> Figures:
    """Of the owner and its workers, from the 100,000th task to the millionth."""
    with (shmstage.Pool if with_imap else shmstage.ProcessPoolExecutor)(WORKERS) as pool:
        numbers = range(1_000_001)
        results = pool.imap(same, numbers) if with_imap else pool.map(same, numbers, buffersize=256)
        ends = (number for number in results if number in (100_000, 1_000_000))
        first, last = (sum(process.memory_full_info().pss for process in _family()) for _ in ends)
    return {"MB more": (last - first) / 1e6}


def many_clients(count: int, is_limited: bool) -> Figures:
    """The server's processor time for a call. Clients take turns, and each twenty are in one process."""

    def clients(number: int) -> Callable[[Any], float]:
        services = [shmstage.Service(name) for _ in range(number)]
        return lambda _: [service.call(None) for service in services][-1]

    if is_limited:
        resource.setrlimit(resource.RLIMIT_AS, (16 << 30, 16 << 30))
    name = f"bench-{os.urandom(8).hex()}"
    (server := FORK.Process(target=lambda: shmstage.Service(name).serve(lambda _: time.process_time()))).start()
    workers, times = [Worker(partial(clients, min(count, 20))) for _ in range(-(-count // 20))], []
    for worker in workers:
        worker.answer()
    for worker in workers * (1 + 10_000 // count):
        times.append(worker.ask(True) or worker.answer())
    shmstage.Service(name).close()
    for worker in workers:
        worker.stop()
    server.join()
    return {"µs": 1e6 * (times[-1] - times[len(workers) - 1]) / 10_000}


def epoch_start() -> Figures:
    """Whole epochs of two batches, with torch loaded and workers that do not persist."""
    from shmstage.torch import DataLoader

    loader = DataLoader(range(2), num_workers=WORKERS)
    return {"ms": 1e3 * statistics.median(timeit.repeat(lambda: list(loader), number=1, repeat=40))}


def _beside_multiprocessing(title: str, *arguments: Any) -> Case:
    return Case(
        title,
        {"shmstage": partial(pool_map, True, *arguments), "multiprocessing": partial(pool_map, False, *arguments)},
    )


def _beside_loky(title: str, *arguments: Any) -> Case:
    return Case(title, {backend: partial(parallel, backend, *arguments) for backend in ("shmstage", "loky")})


_POOLS = ("shmstage", "concurrent.futures", "loky", "mpire")
_SIDES = {"shmstage": _ours, "pyzmq with pickle": _zmq, "iceoryx2, fixed types": _iceoryx2}
CASES = {
    "tasks-tiny": Case("tiny tasks", {name: partial(tasks, name, 1, 2000) for name in _POOLS}),
    "tasks-array": Case("a 602 KB array there and back", {name: partial(tasks, name, IMAGE, 200) for name in _POOLS}),
    "pool-map": _beside_multiprocessing("Pool.map over 200,000 integers", same, 200_000, None),
    "pool-tiny": _beside_multiprocessing("Pool.imap of tiny tasks", same, 10_000, 1),
    "pool-array": _beside_multiprocessing("Pool.imap with 602 KB results", image, 400, 1),
    "joblib-tiny": _beside_loky("joblib, tiny tasks", same, 20_000, 0),
    "joblib-array": _beside_loky("joblib, 602 KB results", image, 400, 0),
    "joblib-argument": _beside_loky("joblib, a 48 MB argument", first_of, 400, 48_000_000),
    "pool-idle": Case(
        "an idle pool",
        {
            "shmstage": lambda: idle(shmstage.ProcessPoolExecutor),
            "concurrent.futures": lambda: idle(concurrent.futures.ProcessPoolExecutor),
        },
        lower_is_better=True,
    ),
    "pool-memory": Case(
        "a million tasks",
        {"imap": partial(memory_of_tasks, True), "buffersize": partial(memory_of_tasks, False)},
        lower_is_better=True,
    ),
    "service-clients": Case(
        "a server's time for a call",
        {
            f"{count} clients{', under ulimit -v' * is_limited}": partial(many_clients, count, is_limited)
            for count in (1000, 10)
            for is_limited in (False, True)
        },
        lower_is_better=True,
    ),
    "epoch-start": Case("an epoch of new workers", {"shmstage": epoch_start}, lower_is_better=True),
    "service-call": Case(
        "one call with a small array",
        {name: partial(one_call, side) for name, side in _SIDES.items()},
        lower_is_better=True,
    ),
    "service-memory": Case("a million calls", {"shmstage": memory_of_calls}, lower_is_better=True),
}
