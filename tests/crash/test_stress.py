"""Short runs of tools/stress, which kills at random."""

import os
import sys

import pytest

from tests.helpers import ROOT, finish, start


@pytest.mark.parametrize(
    "options", [[], ["--spare-readers"], ["--leases"], ["--drop-oldest", "--kind=PaddingFIFOQueue"], ["--kind=Pool"]]
)
def test_a_short_stress_run_balances_its_books(options, monkeypatch):
    # Under tools/sanitize, freed memory that is held in quarantine would look like a leak.
    monkeypatch.setenv("ASAN_OPTIONS", os.environ.get("ASAN_OPTIONS", "") + ":quarantine_size_mb=1")
    run = start(sys.executable, ROOT / "tools/stress", "--seconds=1", "--kills=30", "--max-stall=30", *options)
    assert finish(run).split()[-1] == "passed"


@pytest.mark.parametrize(
    ("method", "fault", "found"),
    [
        ("StagingArea.get", "real(*a, **k); return real(*a, **k)", "lost"),
        (
            "StagingArea.get",
            "return a[0].peek(0, timeout=k['timeout']) if a[0].size() % 2 else real(*a, **k)",
            "doubled",
        ),
        ("StagingArea.get", "x = real(*a, **k); x[1][-1:] += 1; return x", "torn"),
        ("Lease.abort", "a[0].ack()", "lost"),
        ("Subscription.get", "real(*a, **k); return real(*a, **k)", "lost"),
        ("Service.call", "x = real(*a, **k); x[1][-1:] += 1; return x", "torn"),
    ],
)
def test_the_stress_tool_notices_a_faulty_container(method, fault, found):
    code = f"import runpy, shmstage\nreal = shmstage.{method}\n"
    code += f"def faulty(*a, **k): {fault}\nshmstage.{method} = faulty\n"
    code += f"runpy.run_path({str(ROOT / 'tools/stress')!r}, run_name='__main__')"
    kind = {"Subscription": "Broadcast", "Service": "Service"}.get(method.partition(".")[0], "StagingArea")
    options = [f"--kind={kind}", "--seconds=0.5"]
    options += ["--spare-readers"] + ["--leases"] * ("Lease" in method)
    run = start(sys.executable, "-c", code, *options)
    lines = [line.split() for line in run.communicate(timeout=60)[0].splitlines()]
    assert run.returncode == 1 and int(dict(line[-2:] for line in lines if len(line) == 2)[found]) > 0
