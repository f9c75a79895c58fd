import collections
import os
import pathlib
import pickle
import subprocess
import sys

import cloudpickle
import numpy as np
import pytest

import shmstage
from shmstage import InvalidArgumentError, memoize
from shmstage._containers.digest import Digester
from tests.helpers import START_METHODS, Child, assert_same, finish, start

Point = collections.namedtuple("Point", "x")


def fresh(*_, **__):
    return os.urandom(8)


def test_arguments_count_by_type_and_value():
    values = [1, 1.0, True, 1j, "1", b"1", None, 0.0, -0.0, 1 << 99_999, np.int64(1), np.float32(1), pathlib.Path("1")]
    values += [[1], (1,), Point(1), {1: 1}, [[1], 2], [[1, 2]], ["a", "b"], ["ab"], "\udc80", "a\0", {"a": 1, "b": 2}]
    values += [{"b": 2, "a": 1}, np.ones(2), np.ones(2, "f4"), np.ones((2, 1)), np.eye(2)[::-1], np.eye(2)]
    values += [np.arange(5000), np.where(np.arange(5000) == 2500, 0, np.arange(5000))]
    function = memoize(0)(fresh)
    first = [function(value) for value in values] + [function(), function(a=1), function(b=1)]
    assert (
        len(set(first)) == len(first) and [function(pickle.loads(pickle.dumps(each))) for each in values] == first[:-3]
    )


def test_tensors_count_so_too():
    torch = pytest.importorskip("torch")
    values = [torch.ones(2), torch.ones(2).bfloat16(), torch.ones(()), torch.eye(2).flip(0).T, torch.eye(2), np.eye(2)]
    function = memoize(0)(fresh)
    assert len(set(first := list(map(function, values)))) == 6 and function(torch.ones(4)[::2]) == first[0]


def test_any_other_argument_is_refused_by_its_name():
    class Reader:
        @memoize(0)
        def read(self, path):
            return path

    function, cycle = memoize(0)(lambda path, options=object: 1), []
    cycle.append(cycle)
    for value in ({"a": [len]}, np.array([None]), {1}, cycle, np.ma.array([1])):
        with pytest.raises(TypeError, match="the argument 'options'"):
            function("a", value)
    with pytest.raises(TypeError, match="the argument 'self'"):
        Reader().read("a")
    assert function("a") == function(path="a") == 1 and function.stats().hits == 1


@pytest.mark.parametrize("kind", [str, pathlib.Path, os.fsencode, lambda path: {"image": [path]}])
def test_a_file_that_an_argument_names_counts_by_its_size_and_times(tmp_path, kind):
    path = tmp_path / "label"
    function = memoize(0)(lambda _: path.read_text())
    for text in "12345":
        path.write_text(text)
        assert function(kind(path)) == function(kind(path)) == text
    assert function.stats().hits == 5


def test_each_call_gets_its_own_copy_and_an_exception_is_not_kept():
    results = [ZeroDivisionError(), {"array": np.zeros(3)}, lambda: 1]

    @memoize(0)
    def function(_):
        if isinstance(result := results.pop(0), Exception):
            raise result
        return result

    with pytest.raises(ZeroDivisionError):
        function(0)
    for _ in range(3):
        assert_same(found := function(0), {"array": np.zeros(3)})
        found["array"] += 1
    with pytest.raises(InvalidArgumentError, match=r"the result of .*function cannot be pickled"):
        function(1)


@pytest.mark.parametrize("where", ["private", "name", "path"])
def test_two_functions_never_share_results(where, tmp_path):
    options = {"private": {}, "name": {"shared_name": "a"}, "path": {"path": tmp_path, "disk_limit": 0}}[where]

    def times(factor):
        return memoize(0, **options)(lambda number: number * factor)

    functions = [times(2), times(3), *(memoize(0, **options)(each) for each in (lambda n: n + 5, lambda n: n - 5))]
    assert [function(1) for function in functions * 2] == [2, 3, 6, -4] * 2


def test_workers_that_each_define_a_function_do_not_share_it():
    def worker(shard):
        os.environ["SHARD"] = shard
        found.put((function := memoize(0)(lambda: os.environ["SHARD"]))())
        return go_on.get() and function()

    found, go_on = shmstage.Queue(), shmstage.Queue()
    for shard in "ab":
        Child(worker, shard)
        assert found.get() == shard
    go_on.put(1), go_on.put(1)


def test_clear_forgets_only_that_functions_files(tmp_path):
    first, second = (memoize(1, path=tmp_path, disk_limit=0, version=version)(fresh) for version in "12")
    before = first(), second()
    first.clear()
    assert first() != before[0] and second() == before[1]


def test_it_pickles_by_value_where_it_has_no_name():
    function = memoize(0)(lambda: os.urandom(8))
    assert Child(lambda pickled: pickle.loads(pickled)(), cloudpickle.dumps(function)).result() == function()


def test_bad_options_are_named(tmp_path):
    tmp_path.chmod(0o777)
    for call, text in [
        (lambda: memoize(fresh), "a size, as in"),
        (lambda: memoize("much"), "memory_limit"),
        (lambda: memoize(0)(3), "a function"),
        (lambda: memoize(0, path=tmp_path)(fresh), "open to all users"),
        (lambda: list(map(memoize(8)(fresh), range(40))), "no sample fits"),
    ]:
        with pytest.raises(InvalidArgumentError, match=text):
            call()


PROGRAM = """
import sys, shmstage

SCALE = {scale}

class Limits:
    ceiling = property(lambda self: {ceiling})

def scaled(number):
    return min(number * SCALE, LIMITS.ceiling)

LIMITS = Limits()

@shmstage.memoize("1MB", **{options})
def load(number):
    return scaled(number) + {offset}

def times(factor):
    return shmstage.memoize("1MB")(lambda number: number * factor)

twice, thrice = times(2), times(3)

class Numbers:
    def __init__(self): self.load = load
    def __len__(self): return 8
    def __getitem__(self, index): return self.load(index) + thrice(index) - twice(index) - index

if __name__ == "__main__":
    for method in sys.argv[1:]:
        total = sum(shmstage.Loader(Numbers(), None, num_workers=2, multiprocessing_context=method))
        print(total, load.stats().misses, twice.stats().misses)
"""


def program(folder, *methods, **values):
    text = PROGRAM.format(**{"scale": 1, "ceiling": 99, "offset": 0, "options": {}} | values)
    (folder / "train.py").write_text(text)
    return finish(start(sys.executable, "train.py", *methods, cwd=folder)).splitlines()


def test_one_cache_serves_the_defining_process_and_its_workers_under_every_start_method(tmp_path):
    assert program(tmp_path, *reversed(START_METHODS)) == ["28 8 8"] * 3


def test_with_a_path_the_code_and_the_globals_count(tmp_path):
    options = {"path": "cache", "disk_limit": 0}
    changes = [{}, {"scale": 2}, {"ceiling": 1}, {"offset": 1}]
    found = [program(tmp_path, "fork", options=options, **change)[0] for change in changes]
    assert found == ["28 8 8", "56 8 8", "7 8 8", "36 8 8"] and program(tmp_path, "spawn", options=options) == [
        "28 0 8"
    ]


SOURCES = {
    "a base's method": "S = %d\nclass A:\n def get(self): return S\n"
    "class B(A):\n def get(self): return super().get()\nf = lambda: B().get()",
    "a keyword's default": "def helper(*, scale=%d): return scale\nf = lambda: helper()",
    "a cached helper": "import functools\n@functools.cache\ndef helper(): return %d\nf = lambda: helper()",
    "a module in a package": "open('pkg/config.py', 'w').write('S = %d')\nimport pkg.config\nf = lambda: pkg.config.S",
    "a late import": "open('late.py', 'w').write('S = %d')\ndef f():\n from late import S\n return S",
    "a default file": "open('data', 'w').write('%d')\nf = lambda path='data': open(path).read()",
}


@pytest.mark.parametrize("where", SOURCES)
def test_with_a_path_an_edit_counts_wherever_the_function_reads_it(tmp_path, where):
    (tmp_path / "pkg").mkdir()
    for value in (1, 22):
        code = f"import shmstage\n{SOURCES[where] % value}\nprint(shmstage.memoize(0, path='c', disk_limit=0)(f)())"
        assert finish(start(sys.executable, "-B", "-c", code, cwd=tmp_path)) == f"{value}\n"


class Scaler:
    def __init__(self, factor):
        self.load = memoize(0)(lambda number: number * self.factor)
        self.factor = factor


def scaled_by(factor):
    return Scaler(factor).load(1)


def test_a_spawned_childs_closure_over_another_object_is_another_function():
    scaler = Scaler(2)
    assert scaler.load(1) == 2 and Child(scaled_by, 3, method="spawn").result() == 3


def test_a_digest_tells_values_apart_and_is_the_same_in_every_process():
    many = [(f"{index}.jpg", index) for index in range(1000)]
    values = [1, 1.0, True, "1", b"1", [1], (1,), {1}, {1: 1}, np.ones(2), np.ones(2, "f4"), np.ones((2, 1)), many]
    values += [[*many[:700], ("x", 1), *many[701:]], lambda: 1, lambda: 2, range(3), range(4), Point(1), Point(2)]
    assert len({Digester()(value) for value in values}) == len(values)
    code = "from shmstage._containers.digest import *; print(Digester()([set('abcdef'), lambda x: x in {'a', 'b'}]))"
    seeds = [os.environ | {"PYTHONHASHSEED": seed} for seed in "12"]
    assert len({subprocess.check_output([sys.executable, "-c", code], env=env) for env in seeds}) == 1
