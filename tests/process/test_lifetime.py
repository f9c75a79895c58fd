import functools
import multiprocessing
import os
import signal
import sys
import threading
import time

import psutil
import pytest

import shmstage
from shmstage._broker import abandoned, creation
from shmstage._broker.callbacks import Callbacks
from shmstage._containers.internals import Internals
from tests.helpers import (
    START_METHODS,
    Child,
    Uniform,
    die,
    finish,
    is_gone,
    run_script,
    segments,
    small_shm,
    start,
    wait_until,
)


def test_a_visitor_that_exits_takes_nothing_with_it():
    run_script("shmstage.StagingArea('int64', shared_name='kept').put(1)")
    run_script("visitor = shmstage.attach('kept')")
    assert run_script("print(shmstage.attach('kept').get())") == "1\n"


def test_a_producer_may_be_gone_before_its_consumer_starts(kind):
    def produce():
        u = Uniform(kind, shared_name="early")
        for number in range(50):
            u.put(number, 1000 * number)
        u.container.close()

    Child(produce).result()
    assert list(Uniform(kind, shared_name="early")) == list(range(50))


def test_racing_creators_all_get_the_same_container():
    start_line = multiprocessing.Barrier(6)

    def create(number):
        won = 0
        for name in map(str, range(30)):
            start_line.wait()
            try:
                shmstage.StagingArea("int64", shared_name=name, if_exists="error" if number % 2 else "attach")
                won += number % 2
            except shmstage.AlreadyExistsError:
                pass
            shmstage.attach(name).put(number)
        return won

    assert sum(child.result() for child in [Child(create, number) for number in range(6)]) <= 30
    assert [info.size for info in shmstage.list_containers()] == [6] * 30


def test_racing_users_of_a_temporary_container_never_get_a_removed_one():
    def use():
        for _ in range(200):
            with shmstage.StagingArea("int64", shared_name="passing", temporary=True) as area:
                area.put(1)
                shmstage.attach("passing").get(timeout=10)

    assert [child.result() for child in [Child(use) for _ in range(4)]] == [None] * 4
    shmstage.gc()
    assert not segments()


def before_it_is_named(action):
    """Makes this process's next creation do something once its scratch file is formatted."""
    give_name = creation.give_name

    def once(*arguments):
        creation.give_name = give_name
        action()
        return give_name(*arguments)

    creation.give_name = once


def test_a_stopped_creators_scratch_file_is_left_alone_and_a_killed_ones_is_removed():
    def create():
        before_it_is_named(lambda: os.kill(os.getpid(), signal.SIGSTOP))
        shmstage.StagingArea(shared_name="half")

    creator = Child(create)
    wait_until(lambda: psutil.Process(creator.pid).status() == psutil.STATUS_STOPPED)
    with pytest.raises(shmstage.NotFoundError):
        shmstage.attach("half")
    assert (shmstage.gc(), shmstage.list_containers(), len(segments())) == (0, [], 1)
    creator.kill()
    assert (shmstage.gc(), segments()) == (0, [])


def test_a_creator_whose_scratch_file_is_removed_makes_another():
    def create():
        before_it_is_named(lambda: os.unlink(os.path.join(os.environ["SHMSTAGE_DIR"], *segments())))
        shmstage.StagingArea("int64", shared_name="again", if_exists="error").put(1)

    Child(create).result()
    assert (shmstage.attach("again").get(), len(segments())) == (1, 1)


def test_in_dev_shm_posix_ipc_creates_opens_and_unlinks():
    code = """
        import posix_ipc, resource
        calls = []

        def record(name):
            real = getattr(posix_ipc, name)
            setattr(posix_ipc, name, lambda *args: calls.append((name, *args[1:2])) or real(*args))

        record("SharedMemory"), record("unlink_shared_memory")
        area = shmstage.StagingArea("int64", shared_name="a", mode=0o640)
        assert calls == [("SharedMemory", posix_ipc.O_CREX), ("unlink_shared_memory",)]
        (name,) = os.listdir("/dev/shm")
        assert os.stat(f"/dev/shm/{name}").st_mode & 0o777 == 0o640
        shmstage.attach("a").put(1)
        assert area.get() == 1 and set(calls[2:]) == {("SharedMemory",)}
        area.unlink()
        assert calls[-1] == ("unlink_shared_memory",) and not os.listdir("/dev/shm")

        from shmstage._broker import shm
        with pytest.raises(FileNotFoundError):
            shm.open_existing(f"/dev/shm/{name}")
        with pytest.raises(OSError, match="Too many open files"):
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
            shm.create(f"/dev/shm/{name}")
    """
    run_script(code, prefix=small_shm())


def test_killed_jobs_are_reclaimed_and_a_live_one_is_untouched():
    def job(number):
        os.setpgid(0, 0)
        area = shmstage.StagingArea("int64", shared_name=f"job {number}", temporary=True)
        if grandchild := os.fork():
            area.put(number), grandchildren.put(grandchild)
            os.killpg(0, signal.SIGKILL)
        signal.pause()

    live = shmstage.StagingArea("int64", shared_name="live", temporary=True)
    live.put(1)
    shmstage.StagingArea("int64", shared_name="persistent").put(2)
    grandchildren = shmstage.Queue()
    for number in range(50):
        assert Child(job, number).wait() == -signal.SIGKILL
        wait_until(functools.partial(is_gone, grandchildren.get(timeout=0)))
        assert len(segments()) == 3
    assert shmstage.gc() == 1
    assert [info.shared_name for info in shmstage.list_containers()] == ["live", "persistent"]
    assert (live.get(), shmstage.attach("persistent").get()) == (1, 2)


EXITING = """
import multiprocessing, sys, threading, numpy as np, shmstage

kept = []

def child(area):
    kept.extend([area.get(copy=False), shmstage.StagingArea(shared_name="own", temporary=True)])

if __name__ == "__main__":
    area = shmstage.StagingArea(shared_name="shared", temporary=True)
    area.put(np.zeros(100_000)), area.put(np.zeros(100_000))
    process = multiprocessing.get_context(sys.argv[1]).Process(target=child, args=(area,))
    process.start(), process.join()
    kept.append(area.get(copy=False))
    threading.Thread(target=area.get, daemon=True).start()
    while not area.stats().consumer_blocked_seconds:
        pass
    sys.exit(process.exitcode)
"""


@pytest.mark.parametrize("method", START_METHODS)
def test_exiting_with_handles_arrays_and_waits_is_silent_and_leaves_nothing(method, tmp_path):
    (tmp_path / "exiting.py").write_text(EXITING)
    finish(start(sys.executable, tmp_path / "exiting.py", method))
    assert not segments()


def test_importing_loads_no_optional_package():
    assert run_script("print({'torch', 'ray', 'click', 'rich', 'asyncio'} & set(sys.modules))") == "set()\n"


@pytest.mark.parametrize("extra", ["torch", "ray"])
def test_a_missing_extra_says_how_to_install_it(extra):
    run_script(rf"""
        sys.modules["{extra}"] = None
        with pytest.raises(ModuleNotFoundError, match=r"pip install '\.\[{extra}\]'"):
            shmstage.{extra}
    """)


def test_another_platform_gets_a_clear_message():
    process = start(sys.executable, "-c", "import sys; sys.platform = 'darwin'; import shmstage")
    assert "Linux" in process.communicate(timeout=60)[1].splitlines()[-1]


def test_a_temporary_name_lasts_as_long_as_its_creators_threads():
    def create():
        area = shmstage.StagingArea("int64", shared_name="served", temporary=True)
        threading.Thread(target=lambda: (time.sleep(0.2), area.get())).start()

    creator = Child(create)
    wait_until(lambda: [info for info in shmstage.list_containers() if info.consumer_blocked_seconds])
    with shmstage.attach("served") as area:
        area.put(1)
    creator.result()
    assert not segments()


def test_a_collection_may_detach_a_handle_in_the_middle_of_stats():
    run_script("""
        import contextlib, gc

        def detach_at_the_chosen_collection(phase, info):
            global collections_to_go
            collections_to_go -= phase == "start"
            if collections_to_go == 0:
                area.detach()

        kept = []
        gc.freeze()
        gc.set_threshold(1)
        for chosen in range(1, 40):
            area = shmstage.StagingArea("int64")
            kept.append([[] for _ in range(200)])  # so that each new list is allocated, and may start a collection
            collections_to_go = chosen
            gc.callbacks.append(detach_at_the_chosen_collection)
            with contextlib.suppress(shmstage.CancelledError):
                area.stats()
            gc.callbacks.clear()
    """)


def test_a_python_without_memfd_create_has_private_containers_workers_and_devices():
    run_script("""
        vars(os).pop("memfd_create", None)  # as in conda-forge's build
        assert [batch.item() for batch in shmstage.Loader(range(2), num_workers=1)] == [0, 1]
        with shmstage.DeviceEmulator() as emulator:
            assert len(emulator.stats()) == 1
    """)


def test_a_child_that_is_forked_during_an_attach_does_not_hide_its_parents_death():
    def attach_and_die():
        def fork_meanwhile(callbacks):
            if not os.fork():
                go.get()
                os._exit(0)
            return schema_for_core(callbacks)

        schema_for_core, Callbacks.schema_for_core = Callbacks.schema_for_core, fork_meanwhile
        with shmstage.attach("orphaned").producing():
            die()

    area, go = shmstage.StagingArea(shared_name="orphaned"), shmstage.Queue()
    Child(attach_and_die)
    try:
        with pytest.raises(shmstage.PeerLostError):
            area.get(timeout=20)
    finally:
        go.put(None)


def test_a_child_that_is_forked_during_a_turn_does_not_keep_it():
    def die_in_turn():
        with area.turn(None):
            if not os.fork():
                go.get()
                os._exit(0)
            die()

    area, go = Internals(shmstage.StagingArea()), shmstage.Queue()
    child = Child(die_in_turn)
    wait_until(lambda: is_gone(child.pid))
    with area.turn(20) as is_ours:
        go.put(None)
        assert is_ours


def test_creating_looks_at_few_of_many_containers_and_comes_round_to_an_abandoned_one(monkeypatch):
    for number in range(100):
        shmstage.StagingArea(shared_name=str(number)).detach()
    Child(lambda: die(shmstage.StagingArea(shared_name="abandoned", temporary=True))).wait()
    looks, remove = [], abandoned.remove_if_abandoned
    monkeypatch.setattr(abandoned, "remove_if_abandoned", lambda address: looks.append(address) or remove(address))
    for _ in range(30):
        shmstage.attach("0")
    assert len(looks) < 30 * 10 and len(segments()) == 100


@pytest.mark.parametrize(("code", "lost"), [(0, 0), (None, 0), (1, 1), ("why", 1)])
def test_a_producer_that_exits_with_success_has_finished(code, lost):
    area = shmstage.StagingArea(producers=1)
    with pytest.raises(SystemExit), area.producing():
        sys.exit(code)
    assert (area.stats().producers_lost, area.is_closed()) == (lost, not lost)


def test_a_thread_may_detach_at_any_line_of_the_exit_hook():
    code = """
        import itertools, sys
        from shmstage._broker import handle
        def trace(frame, event, _):
            if next(lines) == fatal:
                area.detach()
            return trace
        for fatal in range(200):
            lines, area = itertools.count(), shmstage.StagingArea(shared_name="brief", temporary=True)
            hook = handle._AtExit([area._handle])
            sys.settrace(trace)
            hook.release()
            sys.settrace(None)
    """
    run_script(code)
    assert not segments()
