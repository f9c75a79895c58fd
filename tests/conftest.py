import gc
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import shutil
import subprocess
import tempfile

import psutil
import pytest
from hypothesis import HealthCheck, settings

import shmstage
from shmstage._broker import listing
from shmstage._broker.names import Address
from tests import helpers

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ["PYTHONPATH"] = str(helpers.ROOT)
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # its threads slow every start and fork
os.environ.pop("SHMSTAGE_CONTAINER", None)


@pytest.fixture(scope="session", autouse=True)
def _stop_multiprocessing_helpers():
    yield
    multiprocessing.forkserver._forkserver._stop()


def _strays():
    helpers_of_python = (
        multiprocessing.forkserver._forkserver._forkserver_pid,
        multiprocessing.resource_tracker._resource_tracker._pid,
    )
    children = psutil.Process().children()
    return {child.pid for child in children if child.pid not in helpers_of_python and not helpers.is_gone(child.pid)}


@pytest.fixture(autouse=True)
def _own_directory(monkeypatch):
    """Gives each test a directory of its own. Afterwards, what is left in it must be sound."""
    directory, before = tempfile.mkdtemp(prefix="test-", dir="/dev/shm"), _strays()
    monkeypatch.setenv("SHMSTAGE_DIR", directory)
    yield
    try:
        while helpers.started:
            process = helpers.started.pop()
            process.kill()
            if isinstance(process, subprocess.Popen):
                with process:
                    pass
        os.environ["SHMSTAGE_DIR"] = directory
        for info in shmstage.list_containers():
            problem = listing.check(Address.of(info.container, info.shared_name))
            shmstage.unlink(info.shared_name, info.container)
            assert problem is None
        if _strays() - before:
            gc.collect()
            assert not _strays() - before, "the test left a process behind"
    finally:
        shutil.rmtree(directory)


@pytest.fixture(params=helpers.KINDS)
def kind(request):
    return request.param
