"""The joblib backend. Each test with `backend` runs on loky too, so that it is known to describe that."""

import tempfile
import time

import joblib
import numpy as np
import pytest
from joblib import Parallel, delayed

import shmstage
from tests.helpers import run_script
from tests.pool import tasks

shmstage.joblib.register()


@pytest.fixture(autouse=True)
def _end_workers():
    yield
    if shmstage.joblib._reused:
        shmstage.joblib._reused.pool.close(), shmstage.joblib._reused.pool.join()
    joblib.externals.loky.backend.resource_tracker._resource_tracker._stop()


PROGRAM = """
import joblib
from joblib import Parallel, delayed
class Point:
    def __init__(self, x): self.x = x
class Refused(Exception): pass
def refuse(): raise Refused
offset = 5
shmstage.joblib.register()
with joblib.parallel_config(backend=sys.argv[1], n_jobs=2, inner_max_num_threads=3):
    points = Parallel(return_as="generator")(delayed(lambda x: Point(x + offset))(x) for x in range(3))
    assert [point.x for point in points if type(point) is Point] == [5, 6, 7]
    pids = {pid for _ in range(5) for pid in Parallel()(delayed(os.getpid)() for _ in range(4))}
    assert len(pids) <= 2 and os.getpid() not in pids
    assert Parallel()([delayed(os.getenv)("OPENBLAS_NUM_THREADS")]) == ["3"]
    assert Parallel()(delayed(lambda n: Parallel(2)(map(delayed(abs), range(n))))(n) for n in (1, 2)) == [[0], [0, 1]]
    try:
        Parallel()([delayed(time.sleep)(600), delayed(refuse)()])
    except Refused:
        print(Parallel()([delayed(abs)(-1)]))
"""


@pytest.mark.parametrize("backend", ["shmstage", "loky"])
def test_lambdas_classes_reuse_threads_nesting_and_errors_in_a_program_with_no_main_guard(backend):
    assert run_script(PROGRAM, backend) == "[1]\n"


def spoil(array):
    total = array.sum()
    array[:] = 0
    return total


ARRAYS = """
import joblib, tempfile
shmstage.joblib.register()
def run(task, arguments, **options):
    return joblib.Parallel(2, backend=sys.argv[1], **options)(map(joblib.delayed(task), arguments))
def fill(rows):
    rows[:] = len(rows)
    return hasattr(rows, "flush") and rows.flush()
large = np.ones((600, 600))
is_writable, arrays = lambda array: array.flags.writeable, [large, large.T, large[:, ::2], large[:9]]
assert run(is_writable, arrays, batch_size=4) == [False, False, False, True]
assert all(run(is_writable, arrays, max_nbytes=None) + run(is_writable, arrays, mmap_mode="c"))
with tempfile.NamedTemporaryFile() as file:
    out = np.memmap(file.name, "i4", "w+", 8, (6, 2))
    run(fill, [out[:1], np.asarray(out[1:3]), out[3:, 1]])
    assert out.tolist() == [[1, 1], [2, 2], [2, 2], [0, 3], [0, 3], [0, 3]]
    assert run(is_writable, [np.memmap(file.name, mode="r")]) == [False]
"""


@pytest.mark.parametrize("backend", ["shmstage", "loky"])
def test_a_large_array_is_read_only_and_writes_to_a_memmap_reach_its_file(backend):
    run_script(ARRAYS, backend)


def test_any_view_of_a_memmap_arrives_with_its_values(tmp_path):
    whole = np.memmap(tmp_path / "file", "i2", "w+", shape=(3, 4))
    whole[:] = np.arange(12).reshape(3, 4)
    (changed := np.memmap(tmp_path / "file", "i2", "c"))[0] = 99
    views = [whole.T, whole[::-1, ::-2], whole[1:].view("u1"), whole[:0], changed]
    assert Parallel(2, backend="shmstage")(map(delayed(np.ndarray.tolist), views)) == [view.tolist() for view in views]


def test_a_writable_memmap_whose_file_has_no_name_is_refused():
    with tempfile.TemporaryFile() as file, pytest.raises(ValueError, match="no name"):
        Parallel(2, backend="shmstage")([delayed(spoil)(np.memmap(file, mode="w+", shape=9))])


def test_a_large_array_is_sent_once_unless_it_changes_and_no_write_reaches_another_batch():
    def calls():
        for number in range(12):
            array[:] = 1 + number // 6
            yield delayed(spoil)(array)

    array = np.ones(1 << 18)
    totals = Parallel(2, backend="shmstage", batch_size=1, pre_dispatch=1, mmap_mode="c")(calls())
    shared = shmstage.joblib._reused.pool.shared.arrays
    assert set(totals) == {1 << 18, 1 << 19} and shared.stats().total_in == 2 and not shared.size()


def test_no_task_gets_an_array_as_it_was_before_the_task_was_made():
    def calls():
        for number in range(40):
            array[:] = number
            yield delayed(np.max)(array)

    array, run = np.zeros(1 << 18), Parallel(2, backend="shmstage", batch_size=2)
    for _ in range(2):
        assert all(number <= seen < number + 8 for number, seen in enumerate(run(calls())))


def test_it_takes_max_attempts_and_task_timeout(tmp_path):
    with joblib.parallel_config("shmstage", n_jobs=2, max_attempts=2, task_timeout=5):
        assert Parallel()([delayed(tasks.die_once)(tmp_path / "died")]) == ["again"]
    with joblib.parallel_config("shmstage", n_jobs=2, task_timeout=0.1), pytest.raises(shmstage.DeadlineExceededError):
        Parallel()([delayed(time.sleep)(600)])


def test_calls_under_one_config_keep_their_own_pools_and_errors(tmp_path):
    with joblib.parallel_config("shmstage"):
        calls = (delayed(tasks.wait_for)(tmp_path / "gate", number) for number in range(9))
        slow = Parallel(2, return_as="generator", pre_dispatch=2, batch_size=1)(calls)
        first = shmstage.joblib._reused.pool
        with pytest.raises(KeyError):
            Parallel(3)([delayed(tasks.fail)(KeyError())])
        assert not first.is_closing
        (tmp_path / "gate").touch()
        assert list(slow) == list(range(9))
    first.join()
