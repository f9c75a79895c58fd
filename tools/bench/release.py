"""An earlier commit as a contender: it is built once, and runs this tree's cases in a process of its own."""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from harness import Figures

BENCH = Path(__file__).parent
ROOT = BENCH.parent.parent


def _git(*arguments: str) -> bytes:
    return subprocess.run(["git", "-C", ROOT, *arguments], stdout=subprocess.PIPE, check=True).stdout


def built(revision: str) -> Path:
    """A folder from which that commit's shmstage imports."""
    commit = _git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}").decode().strip()
    folder = ROOT / "build" / "releases" / commit
    if not folder.exists():
        with (
            tempfile.TemporaryDirectory() as source,
            tarfile.open(fileobj=io.BytesIO(_git("archive", commit))) as files,
        ):
            files.extractall(source, filter="data")
            install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder, source]
            subprocess.run(install, check=True)
    return folder


def trial(folder: Path, key: str) -> Figures:
    """One trial of a case's first contender."""
    command = [sys.executable, BENCH, "--one-trial", key]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(folder)}, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])
