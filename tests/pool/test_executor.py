"""ProcessPoolExecutor. Each test with `kind` runs on the standard class too, so that it is known to describe that."""

import asyncio
import concurrent.futures as standard
import gc
import itertools
import multiprocessing
import operator
import os
import pickle
import signal
import sys
import threading
import time
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import pytest

import shmstage
from shmstage._pool import pool
from tests.helpers import (
    PATIENCE,
    START_METHODS,
    Child,
    in_thread,
    is_gone,
    kill,
    run_script,
    small_shm,
    start,
    wait_until,
)
from tests.pool import tasks

KINDS = {"ours": shmstage.ProcessPoolExecutor, "standard": standard.ProcessPoolExecutor}


@pytest.fixture(params=KINDS)
def kind(request):
    return KINDS[request.param]


@pytest.fixture(params=START_METHODS)
def context(request):
    return multiprocessing.get_context(request.param)


@pytest.fixture
def gate(tmp_path):
    yield tmp_path / "gate"
    (tmp_path / "gate").touch()


def occupy(executor, gate):
    """One task that runs until the gate exists, and some behind it."""
    futures = [executor.submit(tasks.wait_for, gate, number) for number in range(8)]
    wait_until(gate.with_suffix(".begun").exists)
    return futures


def test_results_errors_and_initializers_under_each_start_method(kind, context):
    with kind(2, context, tasks.remember, (1, 2)) as executor:
        assert executor.submit(dict, fn=1, self=2).result() == {"fn": 1, "self": 2}
        assert executor.submit(tasks.remembered).result() == [1, 2]
        assert (executor.submit(np.negative, np.ones(100_000)).result() == -1).all()
        assert executor.submit(tasks.start_a_child).result() == 0
        for error in (KeyError("a"), OSError(2, "gone", "x"), StopIteration(1), SystemExit(3), KeyboardInterrupt()):
            raised = executor.submit(tasks.fail, error).exception()
            assert (type(raised), str(raised)) == (type(error), str(error)) and "in fail" in str(raised.__cause__)
        for bad in (executor.submit(lambda: 1), executor.submit(tasks.unpicklable)):
            assert isinstance(bad.exception(), pickle.PicklingError | AttributeError)
        pids = set(executor._processes)
    assert all(map(is_gone, pids))
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(abs, 1)


@pytest.mark.parametrize("chunksize", [1, 3, 100])
def test_map_keeps_its_order_and_runs_without_being_iterated(kind, chunksize):
    with kind(2) as executor:
        results = executor.map(pow, range(20), itertools.repeat(2), chunksize=chunksize)
        failing = executor.map(divmod, [1, 1], [1, 0], chunksize=chunksize)
    assert list(results) == [number**2 for number in range(20)]
    with pytest.raises(ZeroDivisionError):
        list(failing)


def test_maps_timeout_counts_from_the_call(kind, gate):
    with kind(1) as executor:
        with pytest.raises(standard.TimeoutError):
            next(executor.map(tasks.wait_for, [gate] * 3, timeout=0.01))
        gate.touch()


def test_only_a_task_that_has_not_begun_can_be_cancelled(kind, context, gate):
    with kind(1, context) as executor:
        first, *_, last = futures = occupy(executor, gate)
        called = []
        last.add_done_callback(called.append)
        assert (first.running(), first.cancel(), last.running(), last.cancel(), last.cancel()) == (1, 0, 0, 1, 1)
        assert called == [last] and last.cancelled() and last.done()
        gate.touch()
        assert not standard.wait(futures).not_done
    assert [future.result() for future in futures[:-1]] == list(range(7)) and not first.cancel()
    with pytest.raises(standard.CancelledError):
        last.result()


@pytest.mark.parametrize("cancels", [False, True])
def test_a_shutdown_that_does_not_wait_lets_what_has_begun_finish(kind, gate, cancels):
    futures = occupy(executor := kind(1), gate)
    (pid,) = executor._processes
    executor.shutdown(wait=False, cancel_futures=cancels)
    wait_until(lambda: futures[-1].cancelled() == cancels)
    gate.touch()
    assert futures[0].result() == 0 and (cancels or futures[-1].result() == 7)
    wait_until(lambda: is_gone(pid))
    executor.shutdown()


def test_wait_as_completed_and_asyncio(kind, gate):
    async def main(executor):
        loop = asyncio.get_running_loop()
        return await asyncio.gather(*(loop.run_in_executor(executor, operator.neg, number) for number in range(3)))

    with kind(2) as executor:
        slow, quick = executor.submit(tasks.wait_for, gate), executor.submit(tasks.fail, KeyError())
        assert standard.wait([slow, quick], return_when=standard.FIRST_EXCEPTION) == ({quick}, {slow})
        assert asyncio.run(main(executor)) == [0, -1, -2]
        assert [gate.touch() or future for future in standard.as_completed([slow, quick])] == [quick, slow]


def test_a_callback_may_submit_and_raise(kind):
    with kind(1) as executor:
        second = standard.Future()
        (first := executor.submit(time.sleep, 0.01)).add_done_callback(lambda _: 1 / 0)
        first.add_done_callback(lambda _: second.set_result(executor.submit(abs, -2)))
        assert second.result().result() == 2


def test_an_initializer_that_raises_breaks_the_pool(kind, context):
    with kind(1, context, tasks.fail, (KeyError(),)) as executor:
        assert isinstance(executor.submit(abs, 1).exception(), BrokenProcessPool)
        with pytest.raises(BrokenProcessPool):
            executor.submit(abs, 1)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="the standard class lacks it")
@pytest.mark.parametrize("method", [None, "forkserver"])
def test_a_worker_is_replaced_after_its_tasks(kind, method):
    with kind(1, method and multiprocessing.get_context(method), max_tasks_per_child=2) as executor:
        pids = [executor.submit(os.getpid).result() for _ in range(5)]
    assert [len(list(group)) for _, group in itertools.groupby(pids)] == [2, 2, 1]


def test_wrong_arguments_raise_the_same_types(kind):
    for call, error in [
        (lambda: kind(0), ValueError),
        (lambda: kind("2"), TypeError),
        (lambda: kind(initializer=3), TypeError),
        (lambda: kind(1).map(abs, [1], chunksize=0), ValueError),
        (lambda: kind(max_tasks_per_child=1.5), TypeError),
    ]:
        with pytest.raises(error):
            call()


def test_a_dropped_executor_finishes_its_tasks_and_ends_its_workers(kind, gate):
    futures = occupy(executor := kind(2), gate)
    pids = set(executor._processes)
    del executor
    gc.collect()
    gate.touch()
    assert [future.result() for future in futures] == list(range(8))
    wait_until(lambda: all(map(is_gone, pids)))


PROGRAM = """
import atexit, concurrent.futures, multiprocessing, os, sys, time, shmstage
from tests.pool import tasks
kind = (shmstage if sys.argv[1] == "ours" else concurrent.futures).ProcessPoolExecutor
if __name__ == "__main__":
    executor = kind(2, multiprocessing.get_context(sys.argv[2]))
"""


def program(tmp_path, name, method, body, prefix=(), **options):
    (path := tmp_path / "program.py").write_text(PROGRAM + "".join(f"    {line}\n" for line in body))
    return start(*prefix, sys.executable, path, name, method, **options)


@pytest.mark.parametrize("method", START_METHODS)
@pytest.mark.parametrize("name", KINDS)
def test_a_program_exits_only_when_its_tasks_are_done(name, method, tmp_path):
    body = ["futures = [executor.submit(time.sleep, 0.05) for _ in range(6)]"]
    body += ["atexit.register(lambda: print([future.result(0) for future in futures]))"]
    assert program(tmp_path, name, method, body).communicate(timeout=PATIENCE) == (f"{[None] * 6}\n", "")


@pytest.mark.parametrize("method", START_METHODS)
@pytest.mark.parametrize("name", KINDS)
def test_ctrl_c_interrupts_the_tasks_and_the_program(name, method, tmp_path):
    gates = [str(tmp_path / each) for each in "ab"]
    body = ["with executor:", f"    futures = [executor.submit(tasks.wait_for, gate) for gate in {gates}]"]
    body += ["    atexit.register(lambda: print([type(future.exception()).__name__ for future in futures]))"]
    body += ["    print(flush=True); futures[0].result()"]
    running = program(tmp_path, name, method, body, start_new_session=True)
    running.stdout.readline(), wait_until(lambda: len(list(tmp_path.glob("*.begun"))) == 2)
    os.killpg(running.pid, signal.SIGINT)
    out, err = running.communicate(timeout=PATIENCE)
    assert out == f"{['KeyboardInterrupt'] * 2}\n" and running.returncode == -signal.SIGINT, err


def test_a_process_exits_only_when_its_tasks_are_done(tmp_path):
    def job():
        tasks.state.append(executor := shmstage.ProcessPoolExecutor(1))
        executor.submit(time.sleep, 0.1), executor.submit(os.mkdir, tmp_path / "done")

    assert Child(job).wait() == 0 and (tmp_path / "done").exists()


def test_a_dead_worker_fails_only_its_own_task_and_is_replaced(context):
    with shmstage.ProcessPoolExecutor(2, context) as executor:
        futures = [executor.submit(tasks.die_if, number in (3, 19), number) for number in range(20)]
    errors = {number: future.exception() for number, future in enumerate(futures) if future.exception()}
    assert list(errors) == [3, 19] and [futures[number].result() for number in (2, 4, 18)] == [2, 4, 18]
    assert isinstance(errors[3], BrokenProcessPool) and isinstance(errors[3], shmstage.PeerLostError)


def test_a_task_is_run_again_up_to_max_attempts_and_an_idle_workers_death_costs_nothing(tmp_path):
    with shmstage.ProcessPoolExecutor(1, max_attempts=2) as executor:
        assert executor.submit(tasks.die_once, tmp_path / "died").result() == "again"
        with pytest.raises(shmstage.PeerLostError, match=r"pid \d+.*SIGKILL.*as had 1 before"):
            executor.submit(tasks.die_if, True).result()
        kill(executor.submit(os.getpid).result())
        assert executor.submit(abs, -1).result() == 1


def test_workers_that_keep_dying_as_they_start_break_the_pool():
    with shmstage.ProcessPoolExecutor(1, initializer=tasks.die_if, initargs=(True,)) as executor:
        assert "keep dying" in str(executor.submit(abs, 1).exception())


def test_a_program_without_a_main_guard_is_told_so(tmp_path):
    code = "shmstage.ProcessPoolExecutor(1, multiprocessing.get_context('spawn')).submit(abs, 1).result()"
    (tmp_path / "program.py").write_text(f"import multiprocessing, shmstage\n{code}")
    assert '__main__":`.' in start(sys.executable, tmp_path / "program.py").communicate(timeout=PATIENCE)[1][-100:]


@pytest.mark.parametrize("method", START_METHODS)
def test_workers_end_with_their_killed_owner(method, tmp_path):
    body = [f"executor.submit(tasks.wait_for, {str(tmp_path / 'gate')!r})"]
    running = program(tmp_path, "ours", method, [*body, "print(*executor._processes, flush=True); time.sleep(600)"])
    pids = running.stdout.readline().split()
    wait_until((tmp_path / "gate.begun").exists), running.kill()
    wait_until(lambda: all(is_gone(int(pid)) for pid in pids))


def test_it_needs_no_room_in_dev_shm(tmp_path):
    body = ["import numpy; print(executor.submit(numpy.negative, numpy.ones(2_000_000)).result().sum())"]
    assert program(tmp_path, "ours", "fork", body, small_shm(1)).communicate(timeout=PATIENCE) == ("-2000000.0\n", "")


def test_arguments_are_pickled_in_submit_at_any_load(gate):
    buffer, futures = np.zeros(1 << 20, np.uint8), []
    with shmstage.ProcessPoolExecutor(1) as executor:
        executor.submit(tasks.wait_for, gate)
        for buffer[:] in range(40):
            futures.append(executor.submit(np.max, buffer))
        gate.touch()
    assert [future.result() for future in futures] == list(range(40))


def test_submit_waits_while_unfinished_tasks_hold_too_much(gate, monkeypatch):
    monkeypatch.setattr(pool, "MOST_STAGED_BYTES", 3_500_000)
    monkeypatch.setattr(pool, "PATIENCE", 3600)
    with shmstage.ProcessPoolExecutor(1) as executor:
        executor.submit(tasks.wait_for, gate)
        sending = in_thread(lambda: [executor.submit(len, bytes(1 << 20)) for _ in range(20)])
        wait_until(lambda: executor._pool._waiting_for_room)
        assert len(executor._pool.pending) == 5
        gate.touch()
        assert [future.result() for future in sending.result()] == [1 << 20] * 20


def test_a_task_that_takes_too_long_fails_once_and_the_wait_before_it_does_not_count(context, gate):
    with shmstage.ProcessPoolExecutor(1, context, max_attempts=3, task_timeout=0.5) as executor:
        slow = [executor.submit(tasks.wait_for, gate.with_name(name)) for name in "ab"]
        quick = executor.submit(abs, -1)
        assert all(isinstance(future.exception(), shmstage.DeadlineExceededError) for future in slow)
        assert quick.result() == 1


def test_kill_cancels_a_waiting_task_and_ends_a_running_one(gate):
    with shmstage.ProcessPoolExecutor(1, max_attempts=3) as executor:
        first, second, *_, last = futures = occupy(executor, gate)
        assert (last.kill(), last.cancelled(), first.kill(), first.kill()) == (True, True, True, False)
        assert isinstance(first.exception(0), shmstage.CancelledError)
        gate.touch()
        assert [future.result() for future in futures[1:-1]] == list(range(1, 7)) and not second.kill()


def test_a_kill_that_comes_as_its_task_ends_hits_no_other():
    with shmstage.ProcessPoolExecutor(1) as executor:
        for number in range(100):
            doomed, other = executor.submit(time.sleep, number % 10 / 10_000), executor.submit(abs, -1)
            wait_until(lambda doomed=doomed: doomed.running() or doomed.done())
            assert doomed.kill() == (doomed.exception() is not None) and other.result() == 1


def test_a_callback_may_kill_another_task(gate):
    with shmstage.ProcessPoolExecutor(2) as executor:
        slow, killed = executor.submit(tasks.wait_for, gate), standard.Future()
        wait_until(slow.running)
        quick = executor.submit(tasks.wait_for, other := gate.with_name("other"))
        quick.add_done_callback(lambda _: killed.set_result(slow.kill()))
        other.touch()
        assert killed.result() and isinstance(slow.exception(), shmstage.CancelledError)


def test_a_result_owns_its_memory_and_a_task_keeps_its_arguments_alive(kind, gate):
    with kind(1) as executor:
        executor.submit(tasks.wait_for, gate)
        length = executor.submit(len, shmstage.SharedList([1, 2, 3]))
        gc.collect(), gate.touch()
        array = executor.submit(np.ones, 100_000).result()
        assert length.result() == 3 and (array.base is None or kind is KINDS["standard"])
        assert isinstance(executor, standard.ProcessPoolExecutor)


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_a_shared_tensor_stays_shared_as_an_argument(strategy):
    pytest.importorskip("torch")
    code = f"""
        import operator, torch
        torch.multiprocessing.set_sharing_strategy({strategy!r})
        with shmstage.ProcessPoolExecutor(1) as executor:
            executor.submit(int).result()
            shared, plain = torch.zeros(2, 3).share_memory_(), torch.zeros(3)
            for number in range(3):
                for out in (shared.T[:, 1], plain):
                    executor.submit(operator.setitem, out, number, number + 1)
        print(shared.tolist(), plain.tolist())
    """
    assert run_script(code) == "[[0.0, 0.0, 0.0], [1.0, 2.0, 3.0]] [0.0, 0.0, 0.0]\n"


def test_an_error_that_is_frozen_or_from_a_module_being_imported_arrives(tmp_path, forking):
    module = """import dataclasses, shmstage
@dataclasses.dataclass(frozen=True)
class Refused(Exception):
    code: int
def refuse():
    raise Refused(404)
print(shmstage.ProcessPoolExecutor(1).submit(refuse).exception().code)"""
    (tmp_path / "settings.py").write_text(module)
    assert run_script("import settings", cwd=tmp_path) == "404\n"


def interrupted(step, function, *arguments):
    """Calls a function, with a Ctrl-C as the step-th Python function begins. It returns whether it got so far."""

    def count(frame, event, argument):
        if event == "call" and next(steps) == step:
            sys.setprofile(None)
            raise KeyboardInterrupt

    steps = itertools.count()
    try:
        sys.setprofile(count)
        function(*arguments)
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.parametrize("call", ["submit", "cancel", "shutdown"])
def test_after_ctrl_c_at_any_step_every_future_ends_and_so_does_the_pool(call, tmp_path):
    for step in itertools.count():
        executor, gate = shmstage.ProcessPoolExecutor(1), tmp_path / str(step)
        futures = [executor.submit(tasks.wait_for, gate), executor.submit(abs, -1)]
        calls = {
            "submit": (executor.submit, abs, 1),
            "cancel": (futures[1].cancel,),
            "shutdown": (executor.shutdown, 0),
        }
        was_interrupted = interrupted(step, *calls[call])
        gate.touch(), executor.shutdown()
        assert not standard.wait(futures, 0).not_done
        if not was_interrupted:
            break
    assert step > 2


@pytest.mark.parametrize("chunksize", [1, 4])
def test_map_with_a_buffersize_reads_an_endless_input_only_so_far(chunksize):
    with shmstage.ProcessPoolExecutor(2) as executor:
        results = executor.map(abs, numbers := itertools.count(), buffersize=3, chunksize=chunksize)
        assert list(itertools.islice(results, 20)) == list(range(20)) and next(numbers) == 20 + 3 * chunksize
    with pytest.raises(RuntimeError, match="after shutdown"):
        list(results)


def test_killing_the_workers_ends_everything(gate):
    first, *_, last = occupy(executor := shmstage.ProcessPoolExecutor(1), gate)
    executor.kill_workers(), executor.shutdown()
    assert isinstance(first.exception(0), BrokenProcessPool) and last.cancelled()


def test_an_executor_that_has_ended_leaves_no_thread_or_descriptor():
    def job():
        def use():
            with shmstage.ProcessPoolExecutor(2) as executor:
                executor.submit(abs, 1)
            return threading.active_count()

        before = use() and (gc.collect(), len(os.listdir("/proc/self/fd")))[1]
        threads = [use() for _ in range(5)]
        gc.collect()
        return threads, len(os.listdir("/proc/self/fd")) - before

    assert Child(job).result() == ([1] * 5, 0)


def test_one_that_was_made_before_a_fork_works_in_the_child(kind, forking):
    def job():
        with executor:
            return executor.submit(os.getppid).result() == os.getpid()

    executor = kind(1)
    assert Child(job).result()


def test_threads_that_submit_at_once_each_get_a_spawned_worker(tmp_path):
    with shmstage.ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as executor:
        calls = [in_thread(executor.submit, tasks.meet, tmp_path, 2, tasks.SlowToPickle(0.3)) for _ in range(2)]
        assert [call.result().result() for call in calls] == [None, None]
