"""A replacement starts from the state that the first workers had, and workers end well whoever reaps them."""

import multiprocessing
import os
import resource
import shlex
import signal
import subprocess
import sys
import threading
import time
import warnings

import numpy as np
import pytest

import shmstage
from tests.helpers import START_METHODS, is_gone, kill, run_script, wait_until
from tests.pool import tasks

FORK, LOCK = multiprocessing.get_context("fork"), threading.Lock()


def under_the_lock():
    with LOCK:
        return os.getpid(), list(tasks.state), signal.pthread_sigmask(signal.SIG_BLOCK, [])


def test_a_replacement_has_no_lock_pipe_or_change_that_came_after_the_first_workers(monkeypatch):
    monkeypatch.setattr(tasks, "state", [1])
    with shmstage.ProcessPoolExecutor(1, FORK) as executor:
        first, *expected = executor.submit(under_the_lock).result()
        tasks.state.append(2)
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as reader, LOCK:
            kill(first)
            wait_until(lambda: first not in executor._processes)
            second, *found = executor.submit(under_the_lock).result()
            reader.stdin.close()
            assert (reader.wait(), found) == (0, expected)
        (process,) = multiprocessing.active_children()
        assert process.pid == second
    assert (process.is_alive(), process.exitcode) == (False, 0)


class Rows:
    def __init__(self, method):
        self.scale, self.reads = 1, multiprocessing.get_context(method).Value("i")

    def __len__(self):
        return 8

    def __getitem__(self, index):
        with self.reads.get_lock():
            self.reads.value += 1
        return index * self.scale, os.getpid()


@pytest.mark.parametrize("method", START_METHODS)
def test_a_loaders_replacement_has_the_dataset_that_its_siblings_have(method):
    loader = shmstage.Loader(
        rows := Rows(method), 2, num_workers=2, persistent_workers=True, multiprocessing_context=method
    )
    pid = list(loader)[-1][1][0]
    rows.scale = 100
    kill(pid)
    with pytest.warns(RuntimeWarning, match="has been replaced"):
        assert np.concatenate([batch[0] for batch in loader]).tolist() == list(range(8)) and rows.reads.value == 16


def test_without_its_template_a_pool_goes_on_until_it_needs_a_replacement():
    with shmstage.ProcessPoolExecutor(1, FORK) as executor:
        assert executor.submit(tasks.die_if, True).exception().pid
        pid = executor.submit(os.getpid).result()
        kill(executor._pool.supervisor._template.pid)
        assert executor.submit(os.getpid).result() == pid
        assert "forks replacements" in str(executor.submit(tasks.die_if, True).exception())


def test_a_killed_owner_takes_its_template_and_a_replacement_that_is_stuck_with_the_gil(forking):
    code = """
        import ctypes, signal
        def stuck():
            print(os.getpid(), os.getppid(), flush=True)
            os.kill(owner, signal.SIGKILL)
            ctypes.PyDLL(None).sleep(600)
        if not os.fork():
            owner, executor = os.getpid(), shmstage.ProcessPoolExecutor(1)
            executor.submit(os._exit, 1).exception()
            executor.submit(stuck).result()
        os.wait()
    """
    pids = list(map(int, run_script(code).split()))
    wait_until(lambda: all(map(is_gone, pids)))
    assert len(pids) == 2


@pytest.mark.parametrize("handler", ["signal.SIG_IGN", "reap"])
def test_workers_end_and_are_replaced_whoever_reaps_them(handler, forking):
    code = f"""
        import contextlib, signal
        def reap(*_):
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
        signal.signal(signal.SIGCHLD, {handler})
        with shmstage.ProcessPoolExecutor(1) as executor:
            assert all(executor.submit(os._exit, 1).exception().pid for _ in range(2))
            assert executor.submit(signal.getsignal, signal.SIGCHLD).result() == {handler}
        for epoch in range(2):
            assert len(list(shmstage.Loader(range(8), 2, num_workers=2))) == 4
    """
    run_script(code)


@pytest.mark.parametrize("method", ["fork", "forkserver"])
@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR1])
def test_a_loaders_worker_ignores_a_signal_that_its_trainer_handles(number, method):
    former = signal.signal(number, lambda *_: os._exit(1))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)
            loader = shmstage.Loader(Rows(method), 1, num_workers=1, multiprocessing_context=method)
            assert len([os.kill(pids[0], number) for index, pids in loader if index[0] < 3]) == 3
    finally:
        signal.signal(number, former)


def blocks_sigterm():
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    os.kill(os.getpid(), signal.SIGTERM)
    return signal.sigwait({signal.SIGTERM}), threading.active_count()


def test_a_worker_has_no_thread_that_would_take_a_signal_and_may_cap_its_address_space():
    cap = resource.RLIMIT_AS, (16 << 30, 16 << 30)
    with shmstage.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), tasks.set_limit, cap) as executor:
        assert executor.submit(blocks_sigterm).result() == (signal.SIGTERM, 1)
        assert executor.submit(tasks.allocate, 200 << 20).result() == 200 << 20
        assert isinstance(executor.submit(tasks.allocate, 17 << 30).exception(), MemoryError)


def test_a_worker_behind_a_wrapper_that_does_not_exec_runs_and_can_be_killed(tmp_path):
    (wrapper := tmp_path / "python").write_text(f'#!/bin/sh\n{shlex.quote(sys.executable)} "$@"\nexit $?\n')
    wrapper.chmod(0o700)
    (context := multiprocessing.get_context("spawn")).Lock()  # which starts the resource tracker, with no wrapper
    context.set_executable(str(wrapper))
    try:
        with shmstage.ProcessPoolExecutor(1, context) as executor:
            pid, future = executor.submit(os.getpid).result(), executor.submit(time.sleep, 600)
            wait_until(future.running)
            assert future.kill()
            wait_until(lambda: is_gone(pid))
    finally:
        context.set_executable(sys.executable)
