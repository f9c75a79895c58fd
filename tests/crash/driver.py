"""Runs under the build with crash points: fail at step N, for every N, and then look at what is left."""

import contextlib
import ctypes
import dataclasses
import itertools
import multiprocessing
import os
import random
import signal
import traceback
import warnings

import numpy as np
import pytest

import shmstage
from shmstage import _core
from shmstage._containers.shared_list import ListStore
from tests.conformance import samples
from tests.crash.faults import faults
from tests.crash.scenarios import LARGE, MAP, SCENARIOS
from tests.helpers import Child, Uniform, assert_sound, die, element, number_of, segments, snapshot

EVERY_KIND = bool(os.environ.get("SHMSTAGE_TEST_EVERY_KIND"))
JOURNAL_ENTRIES = 255
MEMORY_LIMIT = 6 * LARGE + 100_000
NOT_IN_THE_SURVIVOR = ["sweep", "give_pages_back", "return_the_leases_of_the_dead", "take_a_side_over_from_the_dead"]
FILLS_THE_LIMIT = element(7, MEMORY_LIMIT - 1000)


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
    assert (seen.leased, seen.discards) == (0, 0), seen
    assert seen.tickets == seen.of_kind(_core.TICKET_LOST, _core.TICKET_LAST_CONSUMER) and len(seen.peers) == 1, seen
    if not seen.closed:
        u.insert(FILLS_THE_LIMIT, timeout=0)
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


def is_due(kind, turn, scenario):
    """The kinds that are rings run the same C, so unless all are asked for, they take turns at the scenarios."""
    rings = [each for each in scenario.kinds if each not in MAP]
    return kind in scenario.kinds and (EVERY_KIND or kind in MAP or kind == rings[turn % len(rings)])


def operations(kind):
    due = [name for turn, (name, scenario) in enumerate(SCENARIOS.items()) if is_due(kind, turn, scenario)]
    return sum(every_step(kind, name) for name in due)


def rollback(kind):
    """The victim dies with its journal at its longest. Whoever repairs that dies at each of its own steps."""
    points = 0
    for turn, name in enumerate(["put", "get", "clear", "get_a_view_and_drop_it"]):
        if not is_due(kind, turn, scenario := SCENARIOS[name]):
            continue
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
        shmstage.gc()
        if segments():
            assert len(shmstage.list_containers()) == len(segments()) == 1
            assert what_is_left(Uniform(kind, shared_name="victim"), None) == []
        shmstage.StagingArea("float32", shared_name="victim", if_exists="error").unlink()
        if not killed:
            return step - 1


def unlinking(kind):
    for step in itertools.count(1):
        u = Uniform(kind, shared_name="victim")
        u.put(0)
        killed = is_killed_at(step, u.container.unlink)
        assert u.container._core.unlinked
        shmstage.StagingArea("float32", shared_name="victim", if_exists="error").unlink()
        if not killed:
            return step - 1


def datasets():
    """Whoever is killed while it fills a cache or builds a list, the next process finds all of it whole."""
    samples, points = [element(0), element(1, LARGE)], 0

    def opened():
        return shmstage.CachedDataset(samples, 0, shared_name="cache", freeze=True)

    for read in (lambda: list(opened()), lambda: list(shmstage.SharedList(samples, shared_name="list"))):
        for step in itertools.count(1, 2):  # the engine's steps are those of any put, so every other one will do
            kept = opened(), ListStore("list", "")
            killed = is_killed_at(step, read)
            assert list(map(number_of, read())) == [0, 1] and kept[1].size() + kept[0].stats().samples in (1, 2)
            assert_sound(kept[0]._store.memory), assert_sound(kept[1])
            shmstage.reset("")
            if not killed:
                break
            points += 1
    return points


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
        if kind not in scenario.kinds or name in NOT_IN_THE_SURVIVOR:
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


def journal_headroom():
    """The longest transactions complete a key of the most components, at the front of full nodes, in a broken heap."""
    faults.longest_transaction = ctypes.pointer(longest := ctypes.c_uint64())
    chance, count = random.Random(0), _core.COMPONENT_LIMIT
    area = shmstage.MapStagingArea(["uint8"] * count, ordered=True)
    empty, keys = np.zeros(0, np.uint8), range(0, -2000, -1)

    def put_one(key, index):
        area.put(key, [np.zeros(chance.choice([1, 1, 1, 1, 1, 20_000, 140_000]), np.uint8)], [index])

    for key in keys:
        put_one(key, 0)
    for key in keys[:29]:
        area.put(key, [empty] * (count - 2), range(2, count))
        put_one(key, 1)
    area.clear()
    for _ in range(4):
        for key in keys[:150]:
            area.put(key, [empty] * (count - 1), range(1, count))
        for key in chance.sample(keys[:150], 150):
            put_one(key, 0)
        for key in sorted(keys[:150]):
            area.get(key, [0]), area.get(key, range(1, count))
    assert_sound(area)
    return JOURNAL_ENTRIES - longest.value


def clear_behind_a_stopped_sweeper():
    """The sweeper has freed the victim's slot, but not yet said that there is anything to clean up."""

    def sweep_and_stop(u, go):
        go.get()
        faults.signal, faults.crash_in = signal.SIGSTOP, 1
        u.container.producing().__enter__()

    scenario = SCENARIOS["clear"]
    for points, step in enumerate(itertools.count(5, 5)):
        (u, _), go = staged("StagingArea", scenario), multiprocessing.SimpleQueue()
        sweeper = Child(sweep_and_stop, u, go)
        killed = is_killed_at(step, u.container.clear)
        go.put(None)
        os.waitid(os.P_PID, sweeper.pid, os.WSTOPPED | os.WNOWAIT)
        contents = []
        with contextlib.suppress(TimeoutError):
            while True:
                contents.append(u.get(timeout=0))
        sweeper.kill()
        u.container.unlink()
        assert contents in scenario.outcomes, (step, contents)
        if not killed:
            return points


def stopped_on_the_fast_path():
    """At how many steps it held a side. Others time out and name it, size() answers, and it can still finish."""

    def stop_at(u, step):
        faults.signal, faults.crash_in = signal.SIGSTOP, step
        u.put(1), u.take()
        faults.crash_in = 0

    held = 0
    for step in itertools.count(1):
        u, _ = staged("StagingArea", SCENARIOS["put_on_the_fast_path"])
        child = Child(stop_at, u, step)
        was_stopped = os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT).si_code == os.CLD_STOPPED
        try:
            u.container.peek(0, timeout=0)
        except shmstage.DeadlineExceededError as error:
            assert f"process {child.pid} holds" in str(error)
            assert_sound(u.container)
            held += 1
        assert u.container.size() in (1, 2)
        os.kill(child.pid, signal.SIGCONT)
        child.result()
        assert what_is_left(u, None) == [1]
        if not was_stopped:
            return held


def every_journal():
    """A peer's journal goes by its slot, so each victim first takes another number of slots."""
    put = SCENARIOS["put"]
    last_step = next(step for step in itertools.count(1) if crash("Queue", put, step)[1] != put.outcomes[0]) - 1
    for slots in range(1, samples.JOURNALS + 1):

        def attach(u, slots=slots):
            handles = [shmstage.attach("victim") for _ in range(slots)]
            u.container = handles[-1]
            u.container.stats()
            return handles

        for step in range(last_step - 6, last_step + 1, 3):
            assert crash("Queue", dataclasses.replace(put, prepare=attach), step)[1] in put.outcomes
    return slots


def _run_is_killed_at(step, job):
    """As `is_killed_at`, and then removes whatever is abandoned."""
    killed = is_killed_at(step, job)
    shmstage.gc()
    return killed


def end_of_a_run(kind, temporary):
    """A producer and then a reader are killed at each step of a run's end. What the reader has not acknowledged stays
    for the next one, unless the container is temporary and the reader has acknowledged something."""

    def opened(**options):
        return Uniform(kind, shared_name="victim", producers=1, temporary=temporary, **options)

    def produce():
        u = opened()
        with u.container, u.container.producing():
            u.put(0), u.put(1, LARGE)

    def read():
        with (u := opened()).container:
            for lease in u.container.leases():
                lease.ack()

    def rest():
        """What a later reader gets, after which nothing may be left."""
        if not segments():
            return None
        with (u := opened(if_exists="attach")).container, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of a stream that has ended before its reader came
            assert_sound(u.container)
            u.container.close()
            contents = list(u)
        assert not segments()
        return contents

    points = 0
    for job, before in ((produce, lambda: None), (read, produce)):
        outcomes = []
        for step in itertools.count(1):
            before()
            killed = _run_is_killed_at(step, job)
            outcomes.append(rest())
            if not killed:
                break
        points += step
        seen = [outcome for outcome, _ in itertools.groupby(outcomes)]
        assert seen == _ENDS[job.__name__, temporary], (job.__name__, seen)
    return points


# In the order of the steps. None is no container.
_ENDS = {
    ("produce", None): [None, [], [0], [0, 1]],
    ("produce", True): [None, [0, 1]],
    ("read", None): [[0, 1], [1], [], None],
    ("read", True): [[0, 1], None],
}


def taking_over_a_broken_run():
    """Whoever is killed as it replaces a lost producer, a run with default options does not go on unasked."""

    def break_off():
        with (u := Uniform("StagingArea", shared_name="victim")).container.producing():
            u.put(0), die()

    def take_over():
        with Uniform("StagingArea", shared_name="victim", if_exists="attach").container.producing():
            os._exit(0)

    for step in itertools.count(1):
        Child(break_off).wait()
        killed = _run_is_killed_at(step, take_over)
        u = Uniform("StagingArea", shared_name="victim")
        with pytest.raises(shmstage.AlreadyExistsError), u.container.producing():
            pass
        assert what_is_left(u, None) == [0]
        if not killed:
            return step - 1
