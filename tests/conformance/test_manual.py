"""Every Python block of the manual is a program that must succeed."""

import ast
import re
import runpy
import signal
import sys

import pytest

import shmstage
from tests.helpers import ROOT, Child, die, finish, segments, start, wait_until

ON_A_CLUSTER = """
import runpy, sys
from tools.bench import cluster
with cluster.running(two_nodes=False):
    runpy.run_path(sys.argv[1], run_name="__main__")
"""


def blocks_of(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text())


def examples():
    """Blocks that begin with a file name run at the same time as the others of their page that do."""
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        blocks = blocks_of(page)
        if together := [block for block in blocks if re.match(r"# \w+\.py", block)]:
            yield pytest.param(together, id=f"{page.stem}-programs")
        for number, block in enumerate(blocks):
            if block not in together:
                yield pytest.param([block], id=f"{page.stem}-{number}")


@pytest.mark.parametrize("programs", list(examples()))
def test_example(programs, tmp_path):
    runs = []
    for number, program in enumerate(programs):
        extras = [extra for extra in ("torch", "ray") if re.search(rf"\b{extra}\b", program)]
        for extra in extras:
            pytest.importorskip(extra)
        (path := tmp_path / f"example{number}.py").write_text(program)
        runs.append(start(sys.executable, *["-c", ON_A_CLUSTER] * ("ray" in extras), path, cwd=tmp_path))
    for run in runs:
        if ON_A_CLUSTER in run.args:  # which logs
            assert run.communicate(timeout=110) and run.returncode == 0
        else:
            finish(run)
    assert not segments()


@pytest.mark.parametrize("victims", [["producer"], ["consumer"], ["producer", "consumer"]])
def test_a_kill_of_the_readmes_programs_is_reported_and_they_can_run_again(victims):
    def start_both():
        return {name: start(sys.executable, "-c", code) for name, code in reversed(programs.items())}

    *_, producer, consumer = blocks_of(ROOT / "README.md")
    programs = {"producer": producer.replace("range(60)", "range(10**9)"), "consumer": consumer}
    running = start_both()
    assert running["consumer"].stdout.readline() == "0 (8, 224, 224, 3)\n"
    killed = [running.pop(name) for name in victims]
    for process in killed:
        process.kill()
    for survivor in running.values():
        last_line = survivor.communicate(timeout=60)[1].splitlines()[-1]
        assert survivor.returncode == 1 and re.search(rf"PeerLostError.*\(pid {killed[0].pid}\) died", last_line)
    for process in killed:
        process.wait()
    programs["producer"] = producer.replace("0.05", "0")
    assert [len(finish(process).splitlines()) for process in start_both().values()] == [60, 0]
    assert not segments()


def runs_alone(programs):
    return len(programs) == 1 and "import ray" not in programs[0] and programs[0].count("\n") > 1


def run_until(path, last_line=None):
    """Runs a program, which is killed when it comes to that line."""

    def trace(frame, event, _):
        if frame.f_code.co_filename != str(path):
            return None
        if frame.f_lineno == last_line:
            die()
        return trace

    sys.settrace(trace)
    runpy.run_path(str(path), run_name="__main__")


def statement_lines(node):
    """Of the main program and its `main`, after the imports. Other functions may run in other processes."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Expr | ast.Assign | ast.Assert | ast.With | ast.For):
            yield child.lineno
        if getattr(child, "name", "main") == "main":
            yield from statement_lines(child)


@pytest.mark.parametrize("programs", [example for example in examples() if runs_alone(*example.values)])
def test_an_example_that_is_killed_at_any_statement_can_run_again(programs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (program,), killed = programs, 0
    if "torch" in program:
        pytest.importorskip("torch")
    (path := tmp_path / "example.py").write_text(program)
    for line in statement_lines(ast.parse(program)):
        status = Child(run_until, path, line).wait()
        killed += status == -signal.SIGKILL
        wait_until(lambda: not any(info.peers for info in shmstage.list_containers()))
        Child(run_until, path).result()
    assert killed > 1 and not segments()


def test_the_queues_example_reports_a_killed_worker(tmp_path):
    (program,) = [block for block in blocks_of(ROOT / "docs/containers.md") if "multiprocessing" in block]
    dying = program.replace("results.put(", "signal.raise_signal(signal.SIGKILL), (")
    (path := tmp_path / "example.py").write_text(f"import signal\n{dying}")
    run = start(sys.executable, path)
    assert re.search(r"PeerLostError.* died", run.communicate(timeout=110)[1]) and run.returncode == 1


def test_the_example_of_two_programs_learns():
    trainer, loader = (start(sys.executable, ROOT / "tools/examples/by_name.py", role) for role in ("train", "load"))
    assert (finish(loader), finish(trainer)) == ("", "learnt [2.0, -3.0, 0.5]\n")


def test_every_link_leads_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
