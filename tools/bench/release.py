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


def trial(folder: Path, key: str) -> Figures:
    """One trial of a case's first contender."""
    command = [sys.executable, BENCH, "--one-trial", key]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(folder)}, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])
