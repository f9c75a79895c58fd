"""Pool. Each test with `kind` runs on multiprocessing's too, so that it is known to describe that."""

import gc
import itertools
import multiprocessing
import multiprocessing.pool
import operator
import os
import pickle
import time

import pytest

import shmstage
from shmstage._pool import feeder, results
from tests.helpers import START_METHODS, Child, is_gone, run_script, wait_until
from tests.pool import tasks
from tests.pool.test_executor import gate  # noqa: F401


def raises(kind, function, *args, **kwargs):
    with pytest.raises(kind):
        function(*args, **kwargs)
    return True


@pytest.fixture(params=[shmstage.Pool, multiprocessing.pool.Pool], ids=["ours", "standard"])
def kind(request):
    return request.param


@pytest.mark.parametrize("method", START_METHODS)
def test_each_method_under_each_start_method(kind, method):
    with kind(2, tasks.remember, (1, 2), context=multiprocessing.get_context(method)) as pool:
        assert isinstance(pool, multiprocessing.pool.Pool) and len(pids := [each.pid for each in pool._pool]) == 2
        assert pool.apply(dict, [[("a", 1)]], {"b": 2}) == {"a": 1, "b": 2} and pool.apply(tasks.remembered) == [1, 2]
        assert pool.map(abs, range(-9, 0)) == list(pool.imap(abs, iter(range(-9, 0)), 2)) == list(range(9, 0, -1))
        assert pool.starmap(pow, zip(range(4), itertools.repeat(2))) == [0, 1, 4, 9] and pool.map(abs, []) == []
        assert sorted(pool.imap_unordered(abs, range(-3, 0))) == [1, 2, 3] and list(pool.imap(abs, [])) == []
        assert pool.map(abs, (n for n in [0, None][:1]), 5) == [0] and list(pool.imap(repr, [None, ()])) == [
            "None",
            "()",
        ]
        with pytest.raises(KeyError) as raised:
            pool.apply(tasks.fail, [KeyError()])
        assert "in fail" in str(raised.value.__cause__)
        with pytest.raises(multiprocessing.pool.MaybeEncodingError):
            pool.apply(tasks.unpicklable)
        with pytest.raises((pickle.PicklingError, AttributeError)):
            pool.map(lambda _: 1, [1])
        with pytest.raises(AssertionError, match="daemonic"):
            pool.apply(tasks.start_a_child)
    assert all(map(is_gone, pids))


def test_callbacks_come_before_a_result_is_ready_and_get_times_out(kind, gate):  # noqa: F811
    called = []
    with kind(1) as pool:
        slow = pool.map_async(tasks.wait_for, [gate] * 2, callback=called.append)
        with pytest.raises(multiprocessing.TimeoutError):
            slow.get(0.01)
        with pytest.raises(ValueError, match="not ready"):
            slow.successful()
        with pytest.raises(multiprocessing.TimeoutError):
            pool.imap(tasks.wait_for, [gate]).next(0.01)
        gate.touch(), slow.wait()
        (failed := pool.starmap_async(divmod, [(1, 1), (1, 0)], 1, called.append, called.append)).wait()
        assert slow.successful() and not failed.successful() and list(map(type, called)) == [list, ZeroDivisionError]


def test_imap_raises_a_tasks_or_its_iterables_error_in_turn_and_goes_on(kind):
    with kind(2) as pool:
        found = pool.imap(operator.neg, (1 // number if number < 1 else "a" * number for number in (-1, 1, -1, 0)))
        assert next(found) == 1 and raises(TypeError, next, found) and next(found) == 1
        assert raises(ZeroDivisionError, next, found) and list(found) == []
        assert raises(TypeError, next, pool.imap(abs, 3))


def test_close_and_join_finish_all_tasks_and_then_it_takes_no_more(kind):
    pool = kind(1, maxtasksperchild=1)
    assert raises(ValueError, pool.join) and raises(NotImplementedError, pickle.dumps, pool)
    pids, numbers = [pool.apply_async(os.getpid) for _ in range(3)], pool.imap(abs, range(3))
    pool.close(), pool.join()
    assert len({each.get(0) for each in pids}) == 3 and list(numbers) == [0, 1, 2]
    assert raises(ValueError, pool.map, abs, [1]) and raises(ValueError, pool.__enter__)


def test_wrong_arguments_raise_the_same_types(kind):
    assert raises(ValueError, kind, 0) and raises(TypeError, kind, 1, 3)
    assert raises(ValueError, kind, maxtasksperchild=0)
    with kind(1) as pool:
        assert raises(ValueError, pool.imap, abs, [1], 0)


def test_a_result_keeps_its_pool_alive_and_then_that_ends():
    with pytest.warns(ResourceWarning, match="unclosed") as caught:
        pid = shmstage.Pool(1).apply_async(os.getpid).get()
        wait_until(lambda: gc.collect() is None or caught.list)
    caught.clear()  # which has kept the pool
    wait_until(lambda: gc.collect() is None or is_gone(pid))


def test_a_dead_or_slow_worker_fails_only_its_task(tmp_path):
    with shmstage.Pool(2, max_attempts=2, task_timeout=0.5) as pool:
        assert pool.apply(tasks.die_once, [tmp_path / "died"]) == "again"
        found = pool.imap(tasks.die_if, [False, True, False])
        assert next(found) is None and raises(shmstage.PeerLostError, next, found) and list(found) == [None]
        assert raises(shmstage.DeadlineExceededError, pool.apply, time.sleep, [600])


def test_terminate_fails_what_is_unfinished_and_a_forked_child_is_refused(gate):  # noqa: F811
    with shmstage.Pool(1) as pool:
        called = []
        waiting = [
            pool.map_async(tasks.wait_for, [gate] * 3000, 1, None, called.append),
            pool.apply_async(time.sleep, [600]),
        ]
        assert raises(ValueError, Child(pool.apply, abs, [1]).result)
    assert all(raises(RuntimeError, each.get) for each in waiting) and not called


def test_imap_stays_only_so_far_ahead_of_its_reader():
    with shmstage.Pool(2) as pool:
        found = pool.imap(abs, numbers := itertools.count())
        assert next(found) == 0
        wait_until(lambda: found.on_reading and not pool._inner.pending)
        assert (ahead := next(numbers)) == len(found.ready) + 1
        assert len(list(itertools.islice(found, ahead + 3 * feeder.AHEAD_TASKS))) > results.UNREAD_RESULTS


def test_a_map_may_read_another_whose_reader_had_fallen_behind(kind):
    with kind(2) as pool:
        next(rows := pool.imap(abs, range(4000)))
        wait_until(lambda: len(rows.ready if kind is shmstage.Pool else rows._items) > results.UNREAD_RESULTS)
        assert list(pool.imap(abs, rows)) == list(range(1, 4000))


def test_a_tasks_forked_child_has_its_own_exit_code(kind):
    with kind(1) as pool:
        assert pool.apply(tasks.fork_and_exit, [3]) == 3


class NoDaemon(multiprocessing.get_context("fork").Process):
    daemon = property(lambda self: False, lambda self, value: None)


def test_a_context_may_make_workers_that_can_have_children(kind):
    context = type("Context", (multiprocessing.context.ForkContext,), {"Process": NoDaemon})()
    with kind(1, context=context) as pool:
        assert pool.apply(tasks.start_a_child) == 0


def test_neither_stop_iteration_nor_exit_passes_for_the_end_of_a_map():
    with shmstage.Pool(1) as pool:
        assert raises(StopIteration, pool.map, next, [iter([1]), iter([]), iter([2])], 3)
        assert raises(SystemExit, list, pool.imap(abs, map(tasks.fail, [SystemExit()])))


def test_the_time_limit_covers_the_pickling_of_a_result():
    with shmstage.Pool(1, task_timeout=0.1) as pool:
        assert raises(shmstage.DeadlineExceededError, pool.apply, tasks.SlowToPickle, [600])


def test_a_task_that_exits_fails_with_no_warning_from_its_worker():
    run_script("""
        with shmstage.Pool(1) as pool, pytest.raises(shmstage.PeerLostError, match="exited with code 2"):
            pool.apply(sys.exit, (2,))
    """)
