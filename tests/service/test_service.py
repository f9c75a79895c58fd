"""Service: requests and replies across real processes, some of which die."""

import asyncio
import concurrent.futures
import gc
import itertools
import os
import pickle
import sys
import threading
import traceback
import types

import numpy as np
import pytest

import shmstage
from shmstage import CancelledError, DeadlineExceededError, InvalidArgumentError, PeerLostError, Queue, Service
from shmstage._service import client
from tests.helpers import (
    PATIENCE,
    START_METHODS,
    Child,
    die,
    finish,
    in_thread,
    keep_checking,
    run_script,
    segments,
    small_shm,
    start_script,
    stopped_lock_holder,
    wait_until,
)


class Refusal(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")
        self.code = code


class Unpicklable:
    def __reduce__(self):
        raise TypeError("not this one")


class DoesNotUnpickle:
    def __reduce__(self):
        return int, ("no number",)


def fail(error):
    raise error


ACTIONS = {
    "refuse": lambda: fail(Refusal(404, "no such thing")),
    "time out": lambda: fail(TimeoutError("its own")),
    "stop": lambda: fail(StopIteration(3)),
    "bad reply": Unpicklable,
    "reply that does not unpickle": DoesNotUnpickle,
    "bad error": lambda: fail(KeyError(Unpicklable())),
    "large": lambda: np.zeros(2000, np.uint8),
    "die": die,
}


def answer(request):
    return ACTIONS[request]() if isinstance(request, str) else request * 2


def serve(service, function=answer, **options):
    (Service(service) if isinstance(service, str) else service).serve(function, **options)


def servers(service, count=1, function=answer, **options):
    return [Child(lambda: serve(service, function, **options)) for _ in range(count)]


WAYS = {
    "call": lambda service, request: service.call(request),
    "submit": lambda service, request: service.submit(request).result(),
    "aio": lambda service, request: asyncio.run(service.aio.call(request)),
    "map": lambda service, request: next(service.map([request])),
}


@pytest.fixture(params=WAYS)
def ask(request):
    return WAYS[request.param]


@pytest.mark.parametrize("method", START_METHODS)
@pytest.mark.parametrize("name", ["", "a"])
def test_a_server_answers_until_the_close_and_nothing_is_left(method, name):
    with Service(name) as service:
        early = service.submit(21)
        server = Child(serve, service, method=method)
        assert early.result() == 42 and (service.call(np.ones(100_000)) == 2).all()
        assert [info.kind for info in shmstage.list_containers()] == ["Service"] * bool(name)
        last = service.submit(2)
        service.close()
        assert last.result() == 4 and server.result() is None
        with pytest.raises(CancelledError, match="closed"):
            service.call(1)
    assert not segments()


def test_separate_programs_meet_by_name_in_either_order():
    first = start_script("print(shmstage.Service('a').call(np.arange(3)))")
    wait_until(lambda: [info.size for info in shmstage.list_containers()] == [1])
    server = start_script("shmstage.Service('a').serve(lambda x: x + 1)")
    assert finish(first) == "[1 2 3]\n"
    finish(start_script("s = shmstage.attach('a'); assert s.call(1) == 2; s.close()"))
    assert finish(server) == "" and not segments()


def test_an_error_has_its_type_attributes_and_traceback(ask):
    servers(service := Service())
    with pytest.raises(Refusal, match=r"^404: no such thing$") as raised:
        ask(service, "refuse")
    assert raised.value.code == 404 and "in fail" in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("bad", "error", "text"),
    [
        (Unpicklable(), TypeError, "not this one"),
        (DoesNotUnpickle(), ValueError, "no number"),
        ("bad reply", TypeError, "not this one"),
        ("reply that does not unpickle", ValueError, "no number"),
        ("bad error", KeyError, "Unpicklable"),
        ("time out", TimeoutError, "its own"),
        ("stop", (StopIteration, RuntimeError), "3|StopIteration"),
        ("large", shmstage.ResourceExhaustedError, "reply of .* memory_limit"),
        (np.zeros(2000, np.uint8), shmstage.ResourceExhaustedError, "can never fit"),
    ],
)
def test_bad_input_fails_only_its_own_call(ask, bad, error, text):
    servers(service := Service(memory_limit=1000))
    with pytest.raises(error, match=text):
        ask(service, bad)
    assert ask(service, 4) == 8


@pytest.mark.parametrize(("count", "attempts"), [(4, 3), (3, 3), (2, 1)])
def test_a_request_that_kills_its_servers_fails_alone_even_if_none_is_left(ask, count, attempts):
    service = Service("a")
    Service("a", max_attempts=attempts)
    started = servers("a", count)
    with pytest.raises(PeerLostError, match=f"cost {attempts} servers"):
        ask(service, "die")
    wait_until(lambda: sum(child.process.is_alive() for child in started) == count - attempts)
    servers("a")
    assert ask(service, 1) == 2


def test_another_server_gets_a_dead_ones_batch_one_by_one():
    service, sizes = Service(), Queue()

    def batched(requests):
        sizes.put(len(requests))
        return list(map(answer, requests))

    futures = [service.submit(request) for request in (1, 2, "die", 3)]
    for _ in range(3):
        assert servers(service, 1, batched, max_batch_size=8)[0].wait() == -9
        wait_until(service.size) if not futures[2].done() else None
    servers(service, 1, batched, max_batch_size=8)
    assert [future.exception() or future.result() for future in futures[:2] + futures[3:]] == [2, 4, 6]
    assert isinstance(futures[2].exception(), PeerLostError)
    assert [sizes.get() for _ in range(sizes.size())] == [4, 1, 1, 1, 1, 1]


def test_a_batch_waits_for_its_requests_and_must_have_as_many_replies():
    servers(service := Service(), 1, lambda batch: np.array(batch[: batch[0]]), max_batch_size=3, max_wait=PATIENCE)
    assert list(service.map([3, 4, 5])) == [3, 4, 5]
    for future in [service.submit(2) for _ in range(3)]:
        with pytest.raises(InvalidArgumentError, match="2 replies for 3 requests"):
            future.result()
    last = service.submit(9)
    service.close()
    assert last.result() == 9


@pytest.mark.parametrize("how", ["timeout", "cancel", "aio", "map", "detach", "death"])
def test_a_request_that_its_client_has_given_up_is_not_begun(how):
    service, begun = Service("a"), Queue()
    if how == "timeout":
        with pytest.raises(DeadlineExceededError, match="0 servers"):
            service.call(1, timeout=0.01)
    elif how == "cancel":
        assert (future := service.submit(1)).cancel() and concurrent.futures.wait([future]).done
    elif how == "aio":
        with pytest.raises(asyncio.TimeoutError):
            asyncio.run(asyncio.wait_for(service.aio.call(1), 0.01))
    elif how == "map":
        with pytest.raises(KeyboardInterrupt):
            list(service.map(number or fail(KeyboardInterrupt()) for number in (1, 0)))
    elif how == "detach":
        with Service("a") as other:
            future = other.submit(1)
        assert isinstance(future.exception(), CancelledError)
    else:
        Child(lambda: die(service.submit(1))).wait()
    servers("a", 1, begun.put)
    service.call(2)
    assert [begun.get() for _ in range(begun.size())] == [2]
    wait_until(lambda: len(segments()) <= 3 and not service.stats().leased)


def test_a_running_request_cannot_be_cancelled_and_a_late_reply_is_not_kept():
    service, gate = Service(), Queue()
    servers(service, 1, lambda request: gate.get() and request)
    first = service.submit(1)
    wait_until(first.running)
    assert not first.cancel()
    gate.put(True)
    assert first.result() == 1 and not first.running()
    late = in_thread(service.call, 2, 1)
    wait_until(lambda: service.stats().leased)
    assert isinstance(late.exception(), DeadlineExceededError)
    gate.put(True), gate.put(True)
    assert service.submit(3).result() == 3 and service._clients.direct.replies.stats().total_in == 0


@pytest.mark.parametrize("ordered", [True, False])
def test_map_reads_an_endless_input_only_so_far(ordered):
    servers(service := Service(), 2)
    numbers = itertools.count()
    found = list(itertools.islice(service.map(numbers, ordered=ordered), 1000))
    assert next(numbers) <= 1000 + 128 and len(set(found)) == 1000
    assert found == list(range(0, 2000, 2)) or not ordered


def test_the_smallest_limits_do_not_deadlock_threads_or_calls_from_callbacks_and_servers():
    service = Service(capacity=1, memory_limit=200)
    servers(service, 3, lambda number: service.call(-number) if number == 7 else -number)
    chained = concurrent.futures.Future()
    service.submit(1).add_done_callback(lambda _: chained.set_result([service.submit(n) for n in range(5)]))
    threads = [in_thread(lambda: [service.call(number) for number in range(1, 7)]) for _ in range(8)]
    assert list(service.map(range(10, 500))) == [-number for number in range(10, 500)] and service.call(7) == 7
    assert all(thread.result() == [-1, -2, -3, -4, -5, -6] for thread in threads)
    assert [future.result() for future in chained.result()] == [0, -1, -2, -3, -4]


def test_forked_children_and_pickles_are_clients_of_their_own():
    servers(service := Service())
    assert service.call(1) == service.submit(1).result() == pickle.loads(pickle.dumps(service)).call(1) == 2
    children = [Child(lambda n=n: [service.call(n), service.submit(n).result()]) for n in range(3)]
    assert [child.result() for child in children] == [[0, 0], [2, 2], [4, 4]]


def test_a_call_with_no_server_warns_and_goes_on_waiting(monkeypatch):
    monkeypatch.setattr(client, "NO_SERVER_SECONDS", 0.01)
    service = Service()
    monkeypatch.setattr(client, "warn_caller", lambda text: "no server" in text and servers(service))
    assert service.call(1) == 2


@pytest.mark.parametrize("ending", ["clear", "unlink"])
def test_a_call_whose_request_is_dropped_raises(ask, ending):
    waiting = in_thread(ask, service := Service("a"), 1)
    wait_until(service.size)
    getattr(shmstage.attach("a"), ending)()
    assert isinstance(waiting.exception(PATIENCE), CancelledError)


def test_ctrl_c_in_a_server_gives_its_request_to_the_next():
    future = (service := Service()).submit(1)
    with pytest.raises(KeyboardInterrupt):
        service.serve(lambda _: fail(KeyboardInterrupt()))
    servers(service)
    assert future.result() == 2


def test_a_dropped_service_ends_its_thread_and_closes_its_files():
    def job():
        gc.collect()  # what earlier tests have left in the parent
        before = len(os.listdir("/proc/self/fd"))
        thread = in_thread(Service("a").serve, answer)
        service = Service("a")
        assert service.submit(1).result() == service.call(1) == 2
        service.close(), thread.result()
        del service, thread
        wait_until(lambda: threading.active_count() == 1 and len(os.listdir("/proc/self/fd")) == before)

    Child(job).result()
    assert not segments()


def test_wrong_arguments_are_named():
    async def coroutine(request):
        pass

    for call, text in [
        (lambda: Service(max_attempts=0), "max_attempts"),
        (lambda: Service().serve(3), "function"),
        (lambda: Service().serve(coroutine), "await"),
        (lambda: Service().serve(abs, max_wait=1), "max_batch_size"),
        (lambda: Service().map([1], buffersize=0), "buffersize"),
        (lambda: Service().call(1, timeout=-1), "timeout"),
    ]:
        with pytest.raises(InvalidArgumentError, match=text):
            call()


def test_an_error_of_maps_input_comes_after_the_earlier_replies():
    servers(service := Service())
    replies = service.map(6 // number for number in (1, 2, 0))
    assert [next(replies), next(replies)] == [12, 6]
    with pytest.raises(ZeroDivisionError):
        next(replies)


def test_a_callback_may_call_while_another_thread_does_and_may_exit():
    service, gate, inner = Service(), Queue(), concurrent.futures.Future()
    first = service.submit(1)
    first.add_done_callback(lambda _: inner.set_result(service.call(2)) or sys.exit())
    slow = in_thread(service.call, 0)
    wait_until(lambda: service.size() == 2)
    other = service.submit(3)
    servers(service, 2, lambda number: number or gate.get())
    assert (inner.result(PATIENCE), other.result(PATIENCE)) == (2, 3)
    gate.put(4)
    assert slow.result() == 4


def test_a_call_that_times_out_behind_a_stopped_process_is_not_begun_later():
    service, begun = Service(), []
    late = in_thread(service.call, 1, 3)
    wait_until(service.size)
    holder = stopped_lock_holder(types.SimpleNamespace(container=service), keep_checking)
    assert isinstance(late.exception(), DeadlineExceededError)
    holder.kill(), service.close(), service.serve(begun.append)
    assert not begun


def serving(service, function, **options):
    return Child(lambda: service.serve(function, **options))


def test_in_a_batch_an_exception_fails_its_own_call_and_a_tuple_is_refused():
    def function(numbers):
        return tuple(numbers) if 7 in numbers else [KeyError(n) if n == 1 else n for n in numbers]

    serving(service := shmstage.Service(), function, max_batch_size=2, max_wait=60)
    first, second, *others = (service.submit(number) for number in (0, 1, 7, 8))
    assert first.result() == 0 and isinstance(second.exception(), KeyError)
    assert all("returned a tuple" in str(future.exception()) for future in others)
    service.close()


def test_a_batch_does_not_wait_once_all_known_clients_are_in_it():
    serving(
        service := shmstage.Service(), lambda requests: [len(requests)] * len(requests), max_batch_size=8, max_wait=0.5
    )
    assert service.call(0) == 1 and all(service.call(0) == 1 for _ in range(1000))  # which would take 500 s
    service.close()


def test_limits_that_a_client_has_left_open_are_the_servers_to_set_and_hold_for_errors_too():
    def fail(nbytes):
        raise ValueError(bytes(nbytes))

    client = shmstage.Service("late")
    server = shmstage.Service("late", capacity=1, memory_limit="1MB")
    with pytest.raises(shmstage.InvalidArgumentError, match="capacity"):
        shmstage.Service("late", capacity=2)
    waiting = client.submit(2_000_000)
    with pytest.raises(shmstage.DeadlineExceededError):
        client.call(1, 0.01)
    assert server.stats().total_in == 1 and "can never fit" in str(client.submit(bytes(2_000_000)).exception())
    serving(server, fail)
    assert "above the memory_limit" in str(waiting.exception())
    server.close()


def test_under_ulimit_v_a_server_keeps_hundreds_of_clients_and_large_replies_arrive():
    code = """
        import multiprocessing, resource
        resource.setrlimit(resource.RLIMIT_AS, (16 << 30, 16 << 30))
        def mapped(size):
            return np.ones(size), open("/proc/self/maps").read().count("replies") + len(os.listdir("/proc/self/fd"))
        def clients(count, done, leave):
            services = [shmstage.Service("many") for _ in range(count)]
            sizes = [len(service.call(10**6 if number % 9 else 1)[0]) for number, service in enumerate(services)]
            done.put(sizes.count(10**6) + sum(len(each) for each, _ in services[0].map([10**6] * 4)) // 10**6)
            leave.wait()
        service, context = shmstage.Service("many"), multiprocessing.get_context("fork")
        done, leave = context.SimpleQueue(), context.Event()
        processes = [context.Process(target=service.serve, args=(mapped,))]
        processes += [context.Process(target=clients, args=(20, done, leave)) for _ in range(6)]
        for process in processes:
            process.start()
        assert [done.get() for _ in range(6)] == [17 + 4] * 6 and service.call(1)[1] > 120
        leave.set(), service.close()
    """
    run_script(code)


def test_a_stopped_clients_replies_leave_shared_memory_for_others(forking):
    code = """
        import multiprocessing, signal
        service = shmstage.Service("crowded")
        def stopped():
            futures = [service.submit(100_000) for _ in range(100)]
            os.kill(os.getpid(), signal.SIGSTOP)
        (client := multiprocessing.Process(target=stopped)).start()
        os.waitpid(client.pid, os.WUNTRACED)
        multiprocessing.Process(target=service.serve, args=(bytes,)).start()
        assert len(service.call(2_000_000)) == 2_000_000
        client.kill(), service.close()
    """
    run_script(code, prefix=small_shm(8))
