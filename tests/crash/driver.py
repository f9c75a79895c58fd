"""Runs under the build with crash points: fail at step N, for every N, and then look at what is left."""

import contextlib
import ctypes
import itertools
import os
import signal
import traceback

import shmstage
from shmstage import _core
from tests.crash.scenarios import LARGE, SCENARIOS
from tests.helpers import Uniform, assert_sound, segments, snapshot

MEMORY_LIMIT = 6 * LARGE + 100_000


class Faults(ctypes.Structure):
    _fields_ = (
        ("crash_in", ctypes.c_long),
        ("fail_in", ctypes.c_long),
        ("signal", ctypes.c_int),
        ("no_rollback", ctypes.c_int),
    )


faults = Faults.in_dll(ctypes.CDLL(_core.__file__), "faults")
faults.signal = signal.SIGKILL


def is_killed_at(step, operation, prepare=lambda: None):
    """False if the operation has fewer steps."""
    if not (pid := os.fork()):
        try:
            _held = prepare()
            faults.crash_in = step
            operation()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code in (0, -signal.SIGKILL), code
    return bool(code)


def opened(kind, scenario):
    return Uniform(kind, scenario.capacity, shared_name="victim", memory_limit=MEMORY_LIMIT)


def staged(kind, scenario):
    u = opened(kind, scenario)
    for number in range(scenario.filled):
        u.put(number, scenario.size)
    return u, scenario.setup(u)


def what_is_left(u, finish):
    """The contents, having checked that the container is sound and that the dead hold nothing."""
    container = u.container
    assert_sound(container)
    if finish:
        finish()
    size = container.size()
    contents = u.drain()
    container.clear()
    seen = snapshot(container)
    assert (len(contents), seen.size, seen.incomplete, seen.nbytes, seen.views) == (size, 0, 0, 0, 0), seen
    assert seen.tickets == seen.of_kind(_core.TICKET_LOST) and len(seen.peers) == 1, seen
    if not seen.closed:
        u.put(7, MEMORY_LIMIT - 1000, timeout=0)
        u.take()
    assert_sound(container)
    container.unlink()
    return contents


def crash(kind, scenario, step, repairer_step=None):
    """Whether the last victim was killed, and the contents."""
    u, finish = staged(kind, scenario)
    if scenario.alone:
        u.container.detach()

    def prepare():
        if scenario.alone:
            u.container = shmstage.attach("victim")
        return scenario.prepare(u)

    killed = is_killed_at(step, lambda: scenario.operation(u), prepare)
    if repairer_step:
        killed = is_killed_at(repairer_step, lambda: shmstage.attach("victim").stats())
    return killed, what_is_left(opened(kind, scenario) if scenario.alone else u, finish)


def every_step(kind, name):
    scenario = SCENARIOS[name]
    for step in itertools.count(1):
        killed, contents = crash(kind, scenario, step)
        assert contents in (scenario.outcomes if killed else scenario.outcomes[-1:]), (name, step, contents)
        if not killed:
            assert step > 1, f"{name} has no crash point"
            return step - 1


def operations(kind):
    return sum(every_step(kind, name) for name, scenario in SCENARIOS.items() if kind in scenario.kinds)


def rollback(kind):
    """The victim dies with its journal at its longest. Whoever repairs that dies at each of its own steps."""
    points = 0
    for name in ("put", "get", "clear"):
        scenario = SCENARIOS[name]
        before, after = scenario.outcomes
        turning = next(step for step in itertools.count(1) if crash(kind, scenario, step)[1] == after)
        for step, outcome in ((turning - 1, before), (turning + 3, after)):
            for repairer_step in itertools.count(1):
                killed, contents = crash(kind, scenario, step, repairer_step)
                assert contents == outcome, (name, step, repairer_step, contents)
                if not killed:
                    break
                points += 1
    return points


def creation(kind):
    for step in itertools.count(1):
        killed = is_killed_at(step, lambda: Uniform(kind, shared_name="victim"))
        if segments():
            assert what_is_left(Uniform(kind, shared_name="victim"), None) == []
        shmstage.StagingArea("float32", shared_name="victim", if_exists="error").unlink()
        if not killed:
            return step - 1


def unlinking(kind):
    for step in itertools.count(1):
        u = Uniform(kind, shared_name="victim")
        u.put(0)
        killed = is_killed_at(step, u.container.unlink)
        assert u.container._segment.unlinked
        shmstage.StagingArea("float32", shared_name="victim", if_exists="error").unlink()
        if not killed:
            return step - 1


def damaging_points(kind, journal):
    """Of a put's first points. Damage may crash the survivor too."""
    faults.no_rollback, damaged = not journal, 0
    for step in range(1, 40):
        if not (pid := os.fork()):
            with contextlib.suppress(Exception):
                os._exit(crash(kind, SCENARIOS["put"], step)[1] not in SCENARIOS["put"].outcomes)
            os._exit(1)
        damaged += bool(os.waitpid(pid, 0)[1])
        shmstage.reset("")
    return damaged


def refused(step, operation):
    """Runs it with page allocation failing from this step on. Returns (whether that came, whether it raised)."""
    faults.fail_in = step + 1
    try:
        operation()
        return faults.fail_in <= 1, False
    except shmstage.ResourceExhaustedError:
        return True, True
    finally:
        faults.fail_in = 0


def allocations(kind):
    points = 0
    for name, scenario in SCENARIOS.items():
        if kind not in scenario.kinds or name in ("sweep", "give_pages_back"):
            continue
        for step in itertools.count():
            u, finish = staged(kind, scenario)
            held = scenario.prepare(u)
            reached, raised = refused(step, lambda: scenario.operation(u))  # noqa: B023
            del held
            contents = what_is_left(u, finish)
            assert contents in (scenario.outcomes[:-1] or scenario.outcomes if raised else scenario.outcomes[-1:]), name
            points += raised
            if not reached:
                break
    for step in itertools.count():
        if not refused(step, lambda: Uniform(kind, shared_name="victim").container.unlink())[1]:
            return points + step
        assert not segments()
