"""Running out of room, and the stated limits."""

import os
import resource

import numpy as np
import psutil
import pytest

import shmstage
from tests.helpers import Child, Uniform, no_sanitizer, number_of, run_script, small_shm, snapshot, wait_until

MEGABYTE = 1 << 20


@pytest.mark.parametrize("size", [1000, 5 * MEGABYTE])
def test_a_full_dev_shm_is_an_error_that_loses_nothing(size):
    code = """
        size = int(sys.argv[1])
        area, count = shmstage.StagingArea("uint8", shared_name="filling"), 0
        with pytest.raises(shmstage.ResourceExhaustedError, match=r"needs .* more, but /dev/shm has .* free.*shm-size"):
            while True:
                area.put(np.full(size, count % 251, np.uint8))
                count += 1
        assert count * size > 50e6 and area.size() == count
        assert all((area.get() == number % 251).all() for number in range(count))
        area.put(np.zeros(40 << 20, np.uint8))
    """
    run_script(code, size, prefix=small_shm())


def test_dev_shm_filled_from_outside_is_an_error_until_there_is_room():
    code = """
        area = shmstage.StagingArea("uint8", shared_name="squeezed")
        area.put(np.ones(10, np.uint8))
        with pytest.raises(OSError), open("/dev/shm/filler", "wb", 0) as filler:
            while True:
                filler.write(bytes(4096))
        for attempt in (lambda: area.put(np.ones(1 << 20, np.uint8)), lambda: area.reserve((60_000,)),
                        lambda: shmstage.StagingArea(shared_name="another")):
            with pytest.raises(shmstage.ResourceExhaustedError, match="/dev/shm has .* free"):
                attempt()
        assert shmstage.attach("squeezed").get().sum() == 10
        private = shmstage.StagingArea()
        private.put(np.ones(100 << 20, np.uint8))
        os.unlink("/dev/shm/filler")
        area.put(np.ones(1 << 20, np.uint8))
    """
    run_script(code, prefix=small_shm())


def test_a_reader_that_keeps_everything_gets_copies_once_memory_is_short():
    code = """
        area, kept = shmstage.StagingArea("uint8", shared_name="hoarded"), []
        for number in range(100):
            area.put(np.full(2 << 20, number, np.uint8))
            kept.append(area.get())
        assert [array[-1] for array in kept] == list(range(100))
    """
    run_script(code, prefix=small_shm())


def test_kept_arrays_block_no_producer_and_share_a_descriptor_and_a_few_mappings(kind):
    u, me = Uniform(kind, 1, memory_limit=30_000), psutil.Process()
    before = me.num_fds(), sum("shmstage-" in mapping.path for mapping in me.memory_maps(grouped=False))
    kept = [u.put(number, 20_000, timeout=0) or u.take() for number in range(3000)]
    assert me.num_fds() <= before[0] + 1
    assert sum("shmstage-" in mapping.path for mapping in me.memory_maps(grouped=False)) <= before[1] + 4
    assert list(map(number_of, kept)) == list(range(3000))


def test_sixteen_fast_producers_stay_within_the_bound():
    area = shmstage.StagingArea("uint8", memory_limit=64 * MEGABYTE, producers=16)
    assert area.stats().committed_bytes < 256_000

    def produce(seed):
        with area.producing():
            for size in 1000 * 8000 ** np.random.default_rng(seed).random(60):
                area.put(np.zeros(int(size), np.uint8))

    children = [Child(produce, seed) for seed in range(16)]
    wait_until(lambda: area.stats().producer_blocked_seconds)
    seen = [area.stats() for _ in area]
    assert [child.result() for child in children] == [None] * 16 and len(seen) == 960
    assert max(info.nbytes for info in seen) <= 64 * MEGABYTE
    assert max(info.committed_bytes for info in seen) <= 1.5 * (64 + 16) * MEGABYTE + 4e6


def test_exactly_the_limit_fits_after_mixed_traffic_and_one_byte_more_never_does():
    area = shmstage.StagingArea("uint8", memory_limit=MEGABYTE)
    for sizes in np.random.default_rng(0).integers(0, MEGABYTE // 8, (300, 8)):
        for size in sizes:
            area.put(np.zeros(size, np.uint8))
        area.clear()
    with pytest.raises(shmstage.ResourceExhaustedError, match=f"{MEGABYTE + 1} bytes.*{MEGABYTE} bytes"):
        area.put(np.zeros(MEGABYTE + 1, np.uint8))
    area.put(np.zeros(MEGABYTE, np.uint8), timeout=0)


def test_idle_pages_go_back():
    area = shmstage.StagingArea("uint8")
    area.put(np.zeros(50 * MEGABYTE, np.uint8))
    area.clear()
    assert area.stats().committed_bytes > 50 * MEGABYTE
    wait_until(lambda: area.stats().committed_bytes < 2 * MEGABYTE)


def test_a_low_descriptor_limit_is_an_error_with_a_remedy():
    run_script("""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        handles = [shmstage.StagingArea("int64", shared_name="few")]
        handles[0].put(5)
        with pytest.raises(shmstage.ResourceExhaustedError, match="ulimit -n"):
            while True:
                handles.append(shmstage.attach("few"))
        del handles[1:]
        assert shmstage.attach("few").get() == 5
    """)


@no_sanitizer
def test_a_low_address_space_limit_works_until_it_is_reached():
    shmstage.StagingArea(shared_name="vast").detach()
    run_script("""
        import psutil, resource
        limit = psutil.Process().memory_info().vms + (128 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        area = shmstage.StagingArea(shared_name="narrow")
        with pytest.raises(shmstage.ResourceExhaustedError, match="ulimit -v"):
            while True:
                area.put(np.ones(1 << 20, np.uint8))
        assert area.size() > 16 and area.get().all()
        with pytest.raises(shmstage.ResourceExhaustedError, match="ulimit -v"):
            shmstage.attach("vast")
    """)


@pytest.mark.skipif(resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 4096, reason="needs `ulimit -Hn 4096`")
def test_the_limit_on_handles_is_reached_and_then_refused():
    run_script("""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
        handles = [shmstage.StagingArea(shared_name="crowded") for _ in range(2048)]
        with pytest.raises(shmstage.ResourceExhaustedError, match="the limit is 2048"):
            shmstage.attach("crowded")
        handles.pop()
        shmstage.attach("crowded")
    """)


def test_an_element_larger_than_any_memory_is_refused_at_once():
    area = shmstage.StagingArea("uint8", shared_name="modest")
    with pytest.raises(shmstage.ResourceExhaustedError):
        area.put(np.broadcast_to(np.uint8(0), 1 << 50))
    assert os.fstat(area._core.fd).st_size < MEGABYTE


def test_the_blocks_of_small_elements_do_not_stay_in_use():
    area = shmstage.StagingArea("uint8")
    for _ in range(4000):
        area.put(np.zeros(4000, np.uint8))
    area.clear()
    assert snapshot(area).used_bytes < 2 * MEGABYTE
