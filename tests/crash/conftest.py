import os
import shlex
import shutil
import subprocess
import sys
import sysconfig

import numpy as np
import pytest

from tests.helpers import ROOT, finish, start


@pytest.fixture(scope="session")
def faulty_build(tmp_path_factory):
    """A copy of the package whose core has its crash points compiled in."""
    directory = tmp_path_factory.mktemp("faults")
    shutil.copytree(ROOT / "shmstage", directory / "shmstage", ignore=shutil.ignore_patterns("*.so"))
    includes = [f"-I{path}" for path in (np.get_include(), sysconfig.get_path("include"))]
    flags = ["-shared", "-fPIC", "-O1", "-D_GNU_SOURCE=1", "-DSHMSTAGE_FAULTS", "-fno-strict-aliasing", "-pthread"]
    flags += shlex.split(os.environ.get("CFLAGS", ""))
    sources = (directory / "shmstage/_core").glob("*.c")
    subprocess.run(["cc", *flags, *includes, *sources, "-o", directory / "shmstage/_core.so"], check=True)
    return directory


@pytest.fixture
def drive(faulty_build):
    """Calls a function of `driver` under that build, and returns the number of points that it tried."""

    def call(function, *arguments):
        code = f"from tests.crash import driver; print(driver.{function}(*{arguments!r}))"
        points = int(finish(start(sys.executable, "-c", code, cwd=faulty_build), patience=600))
        print(f"\n{function}{arguments}: {points} points")
        return points

    return call
