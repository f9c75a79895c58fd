import contextlib
import ctypes
import gc
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from hypothesis import HealthCheck, settings

import shmstage
from shmstage._broker import listing
from shmstage._broker.names import Address
from tests import helpers

PR_SET_CHILD_SUBREAPER = 36
ORPHAN_SECONDS = 10  # for one to notice that its parent has gone

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Each worker would import these for itself, which takes seconds. One that is not installed is passed over.
multiprocessing.set_forkserver_preload(["numpy", "pytest", "hypothesis.strategies", "PIL.Image", "torch"])
os.environ["PYTHONPATH"] = str(helpers.ROOT)
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # its threads slow every start and fork
os.environ.pop("SHMSTAGE_CONTAINER", None)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with Ctrl-C ignored


def pytest_xdist_auto_num_workers():
    """Tests spend much of their time waiting for other processes, so there is one more worker than cores."""
    return len(os.sched_getaffinity(0)) + 1


@pytest.fixture(scope="session", autouse=True)
def _adopt_orphans():
    """A grandchild whose parent dies becomes our child, so that no test can lose track of one."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    yield
    multiprocessing.forkserver._forkserver._stop()


def _is_a_live_child(pid):
    """It runs for every process around every test, and psutil would take a hundred times as long."""
    try:
        return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None
    except ChildProcessError:
        return False


def _strays():
    """Our children and the fork server's, less Python's own helpers."""
    server = multiprocessing.forkserver._forkserver._forkserver_pid
    ours = set(filter(_is_a_live_child, psutil.pids()))
    if server in ours:
        ours.update(map(int, Path(f"/proc/{server}/task/{server}/children").read_text().split()))
    return ours - {server, multiprocessing.resource_tracker._resource_tracker._pid}


def _kill_family(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        head = psutil.Process(pid)
        for member in [head, *head.children(recursive=True)]:
            with contextlib.suppress(ProcessLookupError):
                helpers.kill(member.pid)


def _end_processes(earlier):
    """Returns those that the test did not start through the helpers, and that did not end by themselves."""
    while helpers.started:
        process = helpers.started.pop()
        if process.pid in _strays():
            _kill_family(process.pid)
        process.kill()
        if isinstance(process, subprocess.Popen):
            with process:
                pass
    end = time.monotonic() + ORPHAN_SECONDS
    while (left := _strays() - earlier) and time.monotonic() < end:
        gc.collect()
    while stubborn := _strays() - earlier:
        _kill_family(stubborn.pop())
    return left


def _check_and_unlink_containers():
    for info in shmstage.list_containers():
        try:
            problem = listing.check(Address.of(info.container, info.shared_name))
            assert problem is None
            shmstage.unlink(info.shared_name, info.container)
        except shmstage.NotFoundError:
            # It went with its last handle, which may be collected at any moment.
            assert info.temporary or (info.temporary is None and info.closed)


@pytest.fixture(autouse=True)
def _own_directory(monkeypatch):
    """Gives each test a directory of its own. Afterwards, what is left in it must be sound."""
    directory, earlier = tempfile.mkdtemp(prefix="test-", dir="/dev/shm"), _strays()
    monkeypatch.setenv("SHMSTAGE_DIR", directory)
    yield
    try:
        left = _end_processes(earlier)
        os.environ["SHMSTAGE_DIR"] = directory
        _check_and_unlink_containers()
        assert not left, "the test left a process behind"
    finally:
        shutil.rmtree(directory)


@pytest.fixture
def forking(monkeypatch):
    """Makes fork the default here and in scripts, as it is before Python 3.14, for tests whose workers run closures."""
    monkeypatch.setattr(
        multiprocessing.context._default_context, "_actual_context", multiprocessing.get_context("fork")
    )
    monkeypatch.setattr(helpers, "set_up", "import multiprocessing; multiprocessing.set_start_method('fork'); ")


@pytest.fixture
def enabled():
    shmstage.torch.enable()
    yield
    shmstage.torch.disable()


@pytest.fixture(params=helpers.KINDS)
def kind(request):
    return request.param
