"""How far apart the first two cores are. A virtual machine's host may move them at any time."""

import functools
import os
import subprocess
import tempfile
from pathlib import Path

FAR_NANOSECONDS = 70  # cores that share an L3 cache take less
_folder = functools.cache(tempfile.TemporaryDirectory)


@functools.cache
def _program() -> Path:
    program = Path(_folder().name, "distance")
    subprocess.run(["cc", "-O2", "-pthread", Path(__file__).with_suffix(".c"), "-o", program], check=True)
    return program


def nanoseconds() -> float:
    """For a cache line to go from one to the other."""
    first, second, *_ = sorted(os.sched_getaffinity(0))
    return float(subprocess.check_output([_program(), str(first), str(second)]))


def placement(before: float, after: float) -> str | None:
    """None if they have moved meanwhile."""
    return "near" if max(before, after) < FAR_NANOSECONDS else "far" if min(before, after) >= FAR_NANOSECONDS else None
