import fcntl
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig

import numpy as np
import pytest

from tests.helpers import ROOT, finish, start


def build(directory):
    shutil.copytree(ROOT / "shmstage", directory / "shmstage", ignore=shutil.ignore_patterns("*.so"))
    includes = [f"-I{path}" for path in (ROOT / "shmstage/_core", np.get_include(), sysconfig.get_path("include"))]
    flags = ["-shared", "-fPIC", "-O1", "-D_GNU_SOURCE=1", "-DSHMSTAGE_FAULTS", "-fno-strict-aliasing", "-pthread"]
    flags += shlex.split(os.environ.get("CFLAGS", ""))
    sources = (ROOT / "shmstage/_core").rglob("*.c")
    subprocess.run(["cc", *flags, *includes, *sources, "-o", directory / "shmstage/_core.so"], check=True)


@pytest.fixture(scope="session")
def faulty_build(tmp_path_factory, worker_id):
    """A copy of the package whose core has its crash points compiled in. The workers of a run share it."""
    own = tmp_path_factory.getbasetemp()
    directory = (own if worker_id == "master" else own.parent) / "faults"
    with directory.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not directory.exists():
            build(directory)
    return directory


@pytest.fixture
def drive(faulty_build):
    """Calls a function of this folder under that build, and returns the number that it gives."""

    def call(function, *arguments, module="driver", unit="points"):
        code = f"from tests.crash import {module}; print({module}.{function}(*{arguments!r}))"
        number = int(finish(start(sys.executable, "-c", code, cwd=faulty_build), patience=300))
        print(f"\n{function}{arguments}: {number} {unit}")
        return number

    return call
