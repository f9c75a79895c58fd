"""An earlier commit as a contender: it is built once, and runs this tree's cases in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

from harness import Figures

BENCH = Path(__file__).parent


def built(revision: str) -> Path:
    """A folder from which that commit's shmstage imports."""
    command = [sys.executable, BENCH.parent / "build_release.py", "--", revision]
    return Path(subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip())


def trial(folder: Path | None, key: str) -> Figures:
    """One trial of a case's first contender, with the shmstage in that folder or else the installed one."""
    command = [sys.executable, BENCH.resolve(), "--one-trial", key]
    environment = os.environ | ({"PYTHONPATH": str(folder)} if folder else {})
    # Ray's workers import from the working directory first.
    done = subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])
