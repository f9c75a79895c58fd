"""ls, top and inspect on staged failures."""

import contextlib
import json
import os
import pty
import re
import subprocess
import sys

import numpy as np
import pytest

import shmstage
from shmstage import ops
from tests.helpers import (
    Child,
    die,
    finish,
    segments,
    shmstage_command,
    started,
    wait_for_waiters,
    wait_until,
    without_jobs,
)

TOP = ("top", "-n1", "--interval=0.05")


def output(*arguments):
    return without_jobs(finish(shmstage_command(*arguments)))


def outputs(name):
    """The output of ls, top and inspect."""
    listing, *others = [shmstage_command(*each) for each in (["ls"], TOP, ["inspect", name])]
    listed = listing.communicate(timeout=60)[0]
    assert listing.returncode == any(info.lost for info in shmstage.list_containers())
    return [listed, *(without_jobs(finish(process)) for process in others)]


def on_a_terminal(*arguments):
    """What an 80-column terminal is sent."""
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "80"}
    command = [sys.executable, "-m", "shmstage", *arguments]
    started.append(process := subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment))
    os.close(theirs)
    sent = b""
    with open(ours, "rb", buffering=0) as screen, contextlib.suppress(OSError):  # which is how it ends
        while more := screen.read(4096):
            sent += more
    assert process.wait() == 0
    return sent.decode()


@pytest.mark.parametrize(("block", "who"), [("producing", "a producer"), ("consuming", "its last consumer")])
@pytest.mark.parametrize("outcome", ["died", r"failed with OSError: \x1b[2Jdisk"])
def test_a_lost_peer_is_named_though_nobody_has_called_since(block, who, outcome):
    def fail():
        with contextlib.suppress(OSError), getattr(shmstage.attach("pipe"), block)():
            if outcome == "died":
                die()
            raise OSError("\x1b[2Jdisk")

    shmstage.StagingArea(shared_name="pipe").detach()
    (child := Child(fail)).wait()
    listed, watched, inspected = texts = outputs("pipe")
    assert all(f"'pipe': {who} (pid {child.pid}) {outcome}." in text and "\x1b" not in text for text in texts)
    assert listed.splitlines()[1].split()[-1] == "lost" and f"lost {who.split()[-1]}" in watched
    assert ("in fail" in inspected) == (outcome != "died")


def test_peers_that_end_well_or_are_replaced_are_not_lost():
    area = shmstage.StagingArea(shared_name="pipe")
    with contextlib.suppress(KeyError), area.producing():
        raise KeyError
    with area.producing(), area.consuming():
        pass
    assert [line.split()[-1] for line in output("ls").splitlines()] == ["state", "open"]


def test_leases_and_views_are_shown_by_their_holder():
    def hold():
        held = area.lease(), area.get(copy=False), area.get(copy=False)
        shmstage.StagingArea().get(), held

    area = shmstage.StagingArea("int64", shared_name="work")
    for number in range(4):
        area.put(number)
    child = Child(hold)
    wait_until(lambda: area.stats().peers[-1].views == 2)
    assert all(f"pid {child.pid} holds elements: 1 leased, 2 viewed." in text for text in outputs("work"))
    child.kill()
    assert "1 leased elements have lost their reader" in output("ls")


def test_the_slowest_subscriber_is_named():
    def subscribe_and_hang():
        with stream.subscribe():
            shmstage.StagingArea().get()

    stream = shmstage.Broadcast("int64", capacity=3, subscribers=2, shared_name="frames")
    slow, quick = Child(subscribe_and_hang), stream.subscribe()
    for number in range(3):
        stream.put(number)
    quick.get()
    assert all(f"the slowest subscriber is pid {slow.pid}, with 3 unread." in text for text in outputs("frames"))


@pytest.mark.parametrize("stuck", ["consumers", "producers"])
def test_quick_subscribers_do_not_hide_the_side_that_holds_a_broadcast_up(stuck):
    stream = shmstage.Broadcast("int64", capacity=2, subscribers=4, shared_name="frames")
    for _ in range(3):
        Child(lambda: list(stream.subscribe()))
    with stream.subscribe():
        stream.put(0)
        if stuck == "consumers":
            stream.put(1)
            Child(stream.put, 2)
        wait_for_waiters(stream, 3 + (stuck == "consumers"))
        assert output(*TOP).splitlines()[1].split()[-1] == stuck


def test_a_key_that_a_full_map_waits_for_is_blamed_on_neither_side_also_in_a_terminal():
    table = shmstage.MapStagingArea("int64", capacity=1, shared_name="results")
    table.put(1, 1)
    reader = Child(table.get, 0)
    Child(table.put, 2, 2), Child(table.put, 3, 3)
    wait_for_waiters(table, 3)
    finding = f"pid {reader.pid} waits for key 0, and the map is full of other keys"
    texts = outputs("results")
    assert all(finding in text for text in texts) and texts[1].splitlines()[1].rstrip().endswith("missing key")
    for arguments in (["ls"], TOP, ["inspect", "results"]):
        sent = on_a_terminal(*arguments)
        lines = re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", sent).splitlines()
        assert "\x1b[" in sent and max(map(len, lines)) <= 80 and finding in " ".join(" ".join(lines).split())


def test_each_devices_busy_share_is_shown():
    def shares(text):
        return [int(share) for share in re.findall(r"infeed\.\d': its device is (\d+)% busy", text)]

    def step():
        ops.infeed_dequeue("int64", ())
        shmstage.attach("gate").get()
        ops.outfeed_enqueue(np.int64(0))

    gate = shmstage.Queue(shared_name="gate")
    with shmstage.DeviceEmulator(step, 2) as emulator:
        ops.infeed_enqueue(1, 0)
        wait_until(lambda: emulator.stats()[0].busy_seconds > 0.6)
        for command in (["ls"], TOP):
            wait_until(lambda command=command: shares(output(*command)) == [100, 0])
        assert json.loads(output("inspect", "shmstage.infeed.0", "--json"))["utilisation"] > 0.9
        gate.put(None)
        ops.outfeed_dequeue("int64", (), 0)


def test_every_command_takes_its_namespace_from_the_environment(monkeypatch):
    def make(**options):
        return [shmstage.StagingArea(container=namespace, **options) for namespace in ("one", "two")]

    def listed(*arguments):
        return sorted({line.split()[0] for line in output(*arguments).splitlines()[1:]})

    make(shared_name="kept")
    Child(lambda: die(make(shared_name="abandoned", temporary=True))).wait()
    monkeypatch.setenv("SHMSTAGE_CONTAINER", "one")
    assert listed("ls") == listed(*TOP) == ["one"] and listed("ls", "-c", "two") == ["two"]
    assert listed("ls", "--all") == ["one", "two"]
    assert json.loads(output("inspect", "kept", "--json"))["container"] == "one"
    assert "Removed 1 " in output("gc") and len(segments()) == 3
    output("rm", "kept")
    assert {info.container for info in shmstage.list_containers()} == {"two"}
