import dataclasses
import json
import os
import signal

import pytest

import shmstage
from shmstage import ops
from tests.helpers import (
    Child,
    Uniform,
    die,
    finish,
    is_gone,
    path_of,
    run_script,
    segments,
    shmstage_command,
    start_script,
    stopped_lock_holder,
    wait_for_waiters,
    wait_until,
    without_jobs,
)


def output(*arguments):
    return without_jobs(finish(shmstage_command(*arguments)))


def failure(*arguments):
    process = shmstage_command(*arguments)
    text = "".join(process.communicate(timeout=60))
    assert process.returncode > 0 and "Traceback" not in text
    return text


def test_ls_lists_every_field_and_filters_by_namespace():
    shmstage.StagingArea({"x": "float32"}, {"x": (-1, 2)}, capacity=3, shared_name="a", container="one").put(
        {"x": [[1, 2]]}
    )
    shmstage.Queue(shared_name="b", container="two")
    first, second = json.loads(output("ls", "--json"))
    assert list(first) == [field.name for field in dataclasses.fields(shmstage.ContainerInfo)]
    assert (first["dtypes"], first["shapes"], first["nbytes"]) == ({"x": "float32"}, {"x": [-1, 2]}, 8)
    assert second["kind"] == "Queue"
    assert [line.split()[:4] for line in output("ls", "-c", "one").splitlines()[1:]] == [
        ["one", "a", "StagingArea", "1/3"]
    ]


def test_names_are_printed_as_text():
    name = "[bold]\x1b[2J\n:smile:\u202e"
    shmstage.StagingArea({name: "int8"}, shared_name=name, container=name)
    for arguments in (
        ["ls"],
        ["inspect", name, "-c", name],
        ["check", name, "-c", name],
        ["top", "-n1", "--interval=0.01"],
    ):
        text = output(*arguments)
        assert r"[bold]\x1b[2J\n:smile:\u202e" in text and "\x1b" not in text and "\u202e" not in text
    assert json.loads(output("ls", "--json"))[0]["shared_name"] == name


def test_inspect_says_who_waits_for_what():
    table = shmstage.MapStagingArea("int64", shared_name="stuck")
    waiter = start_script("shmstage.attach('stuck').get(42)")
    wait_for_waiters(table)
    peer = json.loads(output("inspect", "stuck", "--json"))["peers"][1]
    assert (peer["pid"], peer["waits"][0]["waits_for"]) == (waiter.pid, "key 42") and "get(42)" in peer["command_line"]
    assert "s for key 42" in output("inspect", "stuck")


def test_top_names_the_bottleneck():
    full, empty = Uniform("StagingArea", 1, shared_name="full"), Uniform("StagingArea", shared_name="empty")
    full.put(0)
    Child(full.put, 1), Child(empty.take)
    wait_for_waiters(full.container), wait_for_waiters(empty.container)
    rows = [line.split() for line in output("top", "-n1", "--interval=0.1").splitlines()[1:]]
    assert [(row[0], row[-1]) for row in rows] == [("empty", "producers"), ("full", "consumers")]


@pytest.mark.parametrize("holder", ["stopped", "killed"])
def test_looking_neither_waits_for_the_lock_nor_changes_a_byte(holder):
    u = Uniform("StagingArea", shared_name="frozen")
    child = stopped_lock_holder(u)
    commands = [["ls"], ["inspect", "frozen"], ["top", "-n1", "--interval=0.01"], ["gc"]]
    if holder == "killed":
        u.container.detach()
        child.kill()
        commands.append(["check", "frozen"])
    else:
        assert "is ok" in output("check", "frozen")
    before = path_of(u.container).read_bytes()
    for command in commands:
        output(*command)
    assert path_of(u.container).read_bytes() == before


def test_check_reports_damage_and_rm_removes_it():
    with shmstage.StagingArea("int64", shared_name="broken") as area:
        area.put(1)
    assert json.loads(output("check", "broken", "--json")) == {"ok": True, "problem": None}
    with path_of(area).open("r+b") as file:
        file.seek(264)  # the ledger's bytes
        file.write(b"\x07")
    assert json.loads(failure("check", "broken", "--json"))["problem"].startswith("ledger")
    output("rm", "broken")
    assert not segments()
    assert all("does not exist" in failure(command, "broken") for command in ("rm", "check", "inspect"))


def test_gc_removes_only_abandoned_temporary_containers():
    live = shmstage.StagingArea(shared_name="live", temporary=True)
    Child(
        lambda: die(shmstage.StagingArea(shared_name="kept"), Uniform("Queue", shared_name="x", temporary=True))
    ).wait()
    assert "Removed 1 " in output("gc")
    assert [info.shared_name for info in shmstage.list_containers()] == ["kept", live.stats().shared_name]


def test_device_runs_a_program_until_ctrl_c(tmp_path):
    step = "def step(): ops.outfeed_enqueue(2 * ops.infeed_dequeue('int64', ()))"
    (tmp_path / "doubling.py").write_text(f"from shmstage import ops\n{step}")
    emulator = shmstage_command("device", "doubling:step", "--devices", 2, cwd=tmp_path)
    ops.infeed_enqueue(21, 1, timeout=60)
    assert ops.outfeed_dequeue("int64", (), 1) == 42
    assert "ready" in emulator.stdout.readline()
    emulator.send_signal(signal.SIGINT)
    assert finish(emulator).splitlines()[-1].split()[:2] == ["1", "1"]
    assert not segments()
    assert "module:function" in failure("device", "no_such_module:step")


def test_the_demo_checks_awkward_files_and_leaves_nothing(tmp_path):
    for name, size in {"empty": 0, "a b\n[red]": 10, os.fsdecode(b"\xff"): 5000, "large": 20_000_000}.items():
        (tmp_path / name).write_bytes(os.urandom(size))
    (tmp_path / "dangling").symlink_to("nowhere")
    (tmp_path / "loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "fifo")
    text = output("demo", tmp_path)
    assert "4 files, 20" in text and "4 checksums" in text and "utilisation" in text
    assert not segments()
    (tmp_path / "bare").mkdir()
    assert "no readable file" in failure("demo", tmp_path / "bare")


@pytest.mark.parametrize("stage", ["files", "heads"])
def test_the_demo_cleans_up_on_ctrl_c(stage):
    demo = shmstage_command("demo", start_new_session=True)

    def busy_peers():
        found = shmstage.list_containers()
        if any(info.shared_name == stage and info.total_in for info in found):
            return {peer.pid for info in found for peer in info.peers}

    pids = wait_until(busy_peers)
    os.killpg(demo.pid, signal.SIGINT)
    assert "Traceback" not in demo.communicate(timeout=60)[1]
    assert demo.returncode == 1 and not segments() and all(map(is_gone, pids))


def test_a_reader_of_the_demo_that_starts_too_late_ends_quietly():
    run_script("from shmstage._cli import demo_programs; demo_programs.main(os.getppid(), 'gone', 'heads')")
