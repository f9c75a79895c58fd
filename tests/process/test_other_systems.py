"""Other users, limits, C libraries and Pythons: each works, or is refused with its true cause."""

import os
import re
import resource
import shutil
import struct
import sys
import sysconfig

import pytest

import shmstage
from tests.helpers import START_METHODS, finish, no_sanitizer, path_of, run_script, small_shm, start

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to change its user")
SLABS_OFFSET, SEMAPHORE_OFFSET = 592, 160


@as_root
def test_a_forked_child_uses_what_was_made_before_a_setuid_or_is_told_why_not():
    run_script("""
        private, named = shmstage.Queue(), shmstage.Queue(shared_name="roots")
        os.setgid(65534), os.setuid(65534)
        if not os.fork():
            try:
                named.put(1)
            except shmstage.InvalidArgumentError as error:
                private.put(str(error))
            os._exit(0)
        assert "is closed to user 65534" in private.get(timeout=30)
    """)


@pytest.mark.parametrize("method", START_METHODS)
def test_a_process_that_others_may_not_look_into_has_workers(method):
    """As after a setuid. Root could look all the same, so it gives up that power for itself and its children."""
    code = """
        import ctypes
        assert ctypes.CDLL(None).prctl(4, 0) == 0  # PR_SET_DUMPABLE
        loader = shmstage.Loader(range(4), 2, num_workers=2, multiprocessing_context=sys.argv[1])
        assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]
    """
    run_script(code, method, prefix=["setpriv", "--bounding-set=-sys_ptrace"] * (os.geteuid() == 0))


def test_a_limit_on_file_size_is_named():
    run_script("""
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (10 << 20,) * 2)
        for name in ("", "limited"):
            area = shmstage.StagingArea(shared_name=name)
            with pytest.raises(shmstage.ResourceExhaustedError, match="no file above 10.5 MB. Raise `ulimit -f`"):
                area.put(np.ones(20 << 20, np.uint8))
            area.put(np.ones(1 << 20, np.uint8))
    """)


@no_sanitizer
@pytest.mark.skipif(resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 4096, reason="needs `ulimit -Hn 4096`")
def test_a_vast_dev_shm_does_not_limit_a_process_to_a_few_hundred_handles():
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
        handles = [shmstage.StagingArea("int64", shared_name="one") for _ in range(600)]
        handles += [shmstage.StagingArea("int64", shared_name=str(number)) for number in range(1000)]
        handles[0].put(1), handles[0].detach(), handles[-1].put(2)
        assert (handles[599].get(), handles[-1].get()) == (1, 2)
    """
    run_script(code, prefix=small_shm(128 << 10))


def test_a_segment_with_another_c_librarys_semaphores_is_refused_and_left_whole():
    """glibc marks a shared semaphore with 128 in its third int, and musl with 0."""

    def swap_library():
        with path_of(area).open("r+b") as file:
            (slab,) = struct.unpack("Q", os.pread(file.fileno(), 8, SLABS_OFFSET))
            mark = slab + 64 + SEMAPHORE_OFFSET + 8
            os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, mark)[0] ^ 128]), mark)

    area = shmstage.StagingArea("int64", shared_name="alpine")
    area.put(1)
    swap_library()
    with pytest.raises(shmstage.DataLossError, match="all its processes on glibc, or all on musl"):
        shmstage.attach("alpine")
    assert shmstage.list_containers()[0].size == 1
    swap_library()
    assert shmstage.attach("alpine").get() == 1


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs a free-threaded Python")
def test_a_python_that_may_not_turn_its_gil_on_is_refused():
    assert "shmstage needs the GIL" in start(sys.executable, "-X", "gil=0", "-c", "import shmstage").communicate()[1]


@pytest.mark.skipif(not shutil.which("runsc"), reason="needs gVisor's runsc")
@no_sanitizer
def test_under_gvisor_the_demo_the_loader_and_private_arrays_work_or_its_age_is_named():
    code = """
        import subprocess
        try:
            loader = shmstage.Loader(np.arange(400_000).reshape(4, -1), 2, num_workers=2)
            assert [batch[0, 0] for batch in loader] == [0, 200_000]
        except shmstage.InvalidArgumentError as error:
            assert "old releases of gVisor" in str(error) and sys.argv[1] < "2024"
        else:
            subprocess.run([sys.executable, "-m", "shmstage", "demo"], check=True)
            tests = ["tests/conformance/test_own_arrays.py", "tests/unit/test_reserve.py"]
            unmeasured = "not (one_copy or copies_no_page or no_mapping or locking or torch)"  # for its /proc
            subprocess.run([sys.executable, "-m", "pytest", "-q", "-k", unmeasured, *tests], check=True)
    """
    version = re.search(r"\d{8}", finish(start("runsc", "--version")))[0]
    run_script(code, version, prefix=["runsc", "--network=none", "--rootless", "do", "env", "-u", "SHMSTAGE_DIR"])
