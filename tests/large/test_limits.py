"""The stated limits that take gigabytes to reach."""

import numpy as np
import psutil
import pytest

import shmstage
from tests.helpers import Child, no_sanitizer, run_script


@no_sanitizer
@pytest.mark.skipif(psutil.virtual_memory().available < 8 << 30, reason="needs 8 GiB of free memory")
def test_1024_processes_wait_at_once():
    run_script("""
        requests, answers = shmstage.StagingArea("int64"), shmstage.StagingArea("int64")
        for _ in range(1024):
            if not os.fork():
                answers.put(requests.get(timeout=100))
                os._exit(0)
        while sum(len(peer.waits) for peer in requests.stats().peers) < 1024:
            time.sleep(0.1)
        for number in range(1024):
            requests.put(number)
        assert sorted(answers.get() for _ in range(1024)) == list(range(1024))
        assert not any(os.wait()[1] for _ in range(1024))
    """)


@pytest.mark.skipif(psutil.virtual_memory().available < 12 << 30, reason="needs 12 GiB of free memory")
def test_an_element_may_be_above_4_gib():
    area, rows = shmstage.StagingArea("int32"), 4097
    area.put(np.broadcast_to(np.arange(rows, dtype=np.int32)[:, None], (rows, 1 << 18)))
    assert area.stats().nbytes > 2**32
    assert Child(lambda: area.get()[:, -1].tolist()).result() == list(range(rows))
