"""What an emulator says of its run: the trace, the utilisation and the exit code."""

import itertools
import json
import os
import signal

import numpy as np
import pytest

import shmstage
from shmstage import DeviceEmulator, InvalidArgumentError, ops
from tests.helpers import finish, kill, segments, shmstage_command, wait_until

STATES = ("busy", "starved", "blocked", "transfer")


def echo(count, devices=1):
    for _, ordinal in itertools.product(range(count), range(devices)):
        ops.infeed_enqueue(np.zeros(1000, np.uint8), ordinal, timeout=60)
        ops.outfeed_dequeue("uint8", (1000,), ordinal, timeout=60)


def spans_by_track(events):
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    return {name: [each for each in events if each["ph"] == "X" and each["tid"] == tid] for tid, name in tracks.items()}


@pytest.mark.parametrize("processes", [False, True])
def test_a_trace_has_each_devices_states_end_to_end(tmp_path, processes):
    (path := tmp_path / "trace.json").write_text("an earlier one")
    with DeviceEmulator(None, 2, processes=processes, step_time=0.002, bandwidth="1MB", trace=path) as emulator:
        echo(5, 2)
    tracks = spans_by_track(json.loads(path.read_text()))
    assert list(tracks) == ["device 0", "device 1"]
    for spans, device in zip(tracks.values(), emulator.stats(), strict=True):
        assert {span["name"] for span in spans} == set(STATES)
        assert all(one["ts"] + one["dur"] == later["ts"] for one, later in itertools.pairwise(spans))
        transfers = [span["dur"] / 1e6 for span in spans if span["name"] == "transfer"]
        assert len(transfers) == 10 and sum(transfers) == pytest.approx(device.transfer_seconds, abs=1e-4)


def test_the_trace_of_a_killed_command_lacks_only_its_bracket(tmp_path):
    emulator = shmstage_command("device", "--trace", tmp_path / "trace.json", "--step-time", 0.001)
    echo(3)
    kill(emulator.pid)
    spans = spans_by_track(json.loads((tmp_path / "trace.json").read_text() + "]"))["device 0"]
    assert sum(span["dur"] >= 900 for span in spans if span["name"] == "busy") >= 3


def test_an_emulator_that_is_refused_leaves_the_running_ones_trace(tmp_path):
    with DeviceEmulator(trace=(path := tmp_path / "trace.json"), bandwidth="1MB"):
        echo(1)
        with pytest.raises(shmstage.AlreadyExistsError), DeviceEmulator(trace=path):
            pass
    assert [event["name"] for event in json.loads(path.read_text())].count("transfer") == 2


def test_a_trace_that_cannot_be_written_is_refused_or_reported(tmp_path):
    with pytest.raises(InvalidArgumentError, match="writable folder"), DeviceEmulator(trace=tmp_path / "no" / "trace"):
        pass
    with pytest.warns(RuntimeWarning, match="trace is incomplete"), DeviceEmulator(trace="/dev/full"):
        echo(1)


def test_the_wait_after_the_last_input_does_not_count():
    with DeviceEmulator(None, 2, step_time=0.001) as emulator:
        echo(2, 2)
        wait_until(lambda: all(each.state == "starved" and each.state_seconds > 0.3 for each in emulator.stats()))
        running = emulator.stats()
    for before, after in zip(running, emulator.stats(), strict=True):
        assert 0 <= after.starved_seconds < before.starved_seconds - 0.25


def test_a_device_that_waits_while_another_works_is_starved():
    with DeviceEmulator(None, 2, step_time=0.05) as emulator:
        echo(2)
    assert emulator.stats()[1].starved_seconds >= 0.09


@pytest.fixture
def crashing(tmp_path):
    (tmp_path / "crash.py").write_text(
        "from shmstage import ops\ndef step(): 1 // int(ops.infeed_dequeue('int64', ()))"
    )
    return shmstage_command("device", "crash:step", "--devices", 2, cwd=tmp_path)


def test_the_command_reports_a_crash_at_once_and_fails_at_its_end(crashing):
    ops.infeed_enqueue(0, 1, timeout=60)
    assert crashing.stderr.readline().startswith("device 1 ")
    os.kill(crashing.pid, signal.SIGINT)
    assert crashing.wait(60) == 1 and not segments()


def test_the_command_ends_when_every_device_has_crashed_and_keeps_what_was_fed(crashing):
    for ordinal in (0, 1):
        ops.infeed_enqueue(0, ordinal, timeout=60)
    errors = crashing.communicate(timeout=60)[1]
    assert crashing.returncode == 1 and errors.count("ZeroDivisionError") == 2 and "kept for --resume" in errors
    with pytest.raises(shmstage.PeerLostError, match="ZeroDivisionError"):
        ops.outfeed_dequeue("int64", (), 0, timeout=60)


def test_the_command_writes_a_whole_trace(tmp_path):
    emulator = shmstage_command("device", "--trace", tmp_path / "trace.json")
    echo(1)
    emulator.stdout.readline()
    emulator.terminate()
    finish(emulator)
    assert spans_by_track(json.loads((tmp_path / "trace.json").read_text()))["device 0"]


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [
        ("10GB", 10e9),
        ("10 GB/s", 10e9),
        ("10GBps", 10e9),
        ("10G", 10e9),
        ("10Gb", 1.25e9),
        ("10gbps", 1.25e9),
        ("8 Kibit/s", 1024),
    ],
)
def test_a_small_b_in_a_bandwidth_is_bits(text, nbytes):
    assert DeviceEmulator(bandwidth=text)._settings.bandwidth == nbytes


def test_a_bandwidth_that_may_be_either_is_refused():
    with pytest.raises(InvalidArgumentError, match="for bits"):
        DeviceEmulator(bandwidth="10gb")
