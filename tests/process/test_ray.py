import importlib.util
import os
import sys

import pytest

from tests.helpers import ROOT, start, unshared

pytestmark = [pytest.mark.timeout(300), pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray")]


def assert_passes(nodes):
    out, err = start(sys.executable, ROOT / "tests/process/on_ray.py", nodes).communicate(timeout=290)
    assert out.endswith("all passed\n"), out + err


def test_one_node():
    assert_passes("one")


@pytest.mark.skipif(not os.environ.get("SHMSTAGE_TEST_TWO_NODES"), reason="slow; set SHMSTAGE_TEST_TWO_NODES=1")
def test_two_nodes_with_a_dev_shm_each():
    unshared("-mnpf")
    assert_passes("two")
