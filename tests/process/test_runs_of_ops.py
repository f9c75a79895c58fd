"""The lifetime of the containers that ops create."""

import multiprocessing
import sys

import pytest

import shmstage
from shmstage import ops
from tests.helpers import die, run_script, segments, start_script

OPS = {
    "area": ("ops.stage([n], **where)", "ops.unstage(['int64'], **where)[0]"),
    "map": (
        "ops.map_stage(n, None, [n], ['int64'], **where)",
        "ops.map_unstage_no_key(None, ['int64'], **where)[1][0]",
    ),
    "queue": ("ops.fifo_queue(['int64'], **where).enqueue([n])", "ops.fifo_queue(['int64'], **where).dequeue()[0]"),
}


def program(kind, body, **where):
    head = f"from shmstage import ops\nwhere = {where | {'shared_name': 'run'}}\n"
    return head + f"def put(n): {OPS[kind][0]}\ndef get(): return {OPS[kind][1]}\n{body}"


@pytest.mark.parametrize("kind", OPS)
def test_it_stays_while_it_has_elements_and_then_goes(kind):
    run_script(program(kind, "put(1)"))
    assert run_script(program(kind, "put(2); print(get(), get())")) == "1 2\n" and not segments()
    assert run_script(program(kind, "put(1); get()", temporary=False)) == "" and segments()


@pytest.mark.parametrize(
    ("kind", "ending"), [("area", "os.kill(os.getpid(), 9)"), ("map", "1 / 0"), ("queue", "1 / 0")]
)
def test_after_a_run_that_broke_off_inserts_raise_until_it_is_drained(kind, ending):
    start_script(program(kind, f"put(1); {ending}", temporary=False)).communicate()
    refused = "try: put(2)\nexcept shmstage.AlreadyExistsError as error: assert 'shmstage rm' in str(error)\n"
    assert run_script(program(kind, refused + "print(get()); put(3)")) == "1\n"
    assert run_script(program(kind, "put(4); print(get(), get())")) == "3 4\n"


def stage_and(end, *arguments):
    ops.stage([1], shared_name="run")
    end(*arguments)


@pytest.mark.parametrize(
    ("method", "ending", "is_well"),
    [
        *((method, (abs, 0), True) for method in ("fork", "spawn")),
        *((method, (int, "x"), False) for method in ("fork", "spawn")),
        ("fork", (sys.exit, 0), True),
        ("fork", (sys.exit, 3), False),
        ("fork", (die,), False),
    ],
)
def test_a_child_that_returns_has_ended_well(method, ending, is_well):
    (child := multiprocessing.get_context(method).Process(target=stage_and, args=ending)).start()
    child.join()
    if is_well:
        ops.stage([2], shared_name="run")
    else:
        with pytest.raises(shmstage.AlreadyExistsError):
            ops.stage([2], shared_name="run")
    assert ops.stage_size(["int64"], shared_name="run") == 1 + is_well


@pytest.mark.parametrize("before", ["put(0); get()", "put(0)"])
def test_an_op_in_an_exit_handler_loses_nothing_and_ends_well(before):
    run_script(program("area", f"import atexit; atexit.register(put, 1); {before}"))
    assert ops.stage_size(["int64"], shared_name="run") == 1 + ("get" not in before)
    ops.stage([2], shared_name="run")


def test_the_idle_workers_that_a_pool_ends_have_ended_well(forking):
    with shmstage.Pool(1) as pool:
        pool.apply(stage_and, (abs, 0))
    ops.stage([2], shared_name="run")
    assert ops.stage_size(["int64"], shared_name="run") == 2


def test_a_queue_that_is_detached_has_ended_well_and_hides_no_other():
    body = "first, second = (ops.fifo_queue(['int64'], **where) for _ in range(2)); first.enqueue([1]); "
    run_script(program("queue", body + "first.detach(); os._exit(0)"))
    start_script(program("queue", body + "second.enqueue([2]); first.detach(); os._exit(0)")).communicate()
    with pytest.raises(shmstage.AlreadyExistsError):
        (queue := ops.fifo_queue(["int64"], shared_name="run")).enqueue([3])
    assert queue.size() == 3
