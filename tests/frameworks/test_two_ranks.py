"""Real programs on two ranks, each run with torch's loader, by our import, and unchanged under `shmstage run`."""

import functools
import json
import os
import sys
import tempfile
from pathlib import Path

import pytest

from tests.frameworks.training import LENGTH
from tests.helpers import start_script

pytestmark = pytest.mark.timeout(600)

ON_LOOPBACK_ONLY = """
    from tools.bench.cluster import leave_the_network
    leave_the_network()
    os.execv(sys.executable, sys.argv[1:])
"""
HERE = Path(__file__).parent
ACCELERATE_LAUNCH = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2", "--main_process_port=0"]
COMMANDS = {"lightning": [HERE / "with_lightning.py"], "accelerate": [*ACCELERATE_LAUNCH, HERE / "with_accelerate.py"]}

LIGHTNING = ["shuffled", "accumulating", "stream", "uninterrupted"]
ACCELERATE = ["shuffled", "uneven", "split", "stream", "skipping", "Trainer", "Trainer resumed", "Trainer on a stream"]
ACCELERATE += ["Trainer's own loader", "Trainer's own loader resumed"]


@functools.cache
def run(program, way):
    """Each rank's results. One launch serves many tests, because importing a framework takes seconds."""
    launcher = ["-m", "shmstage", "run"] if way == "run" else []
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "MASTER_ADDR": "127.0.0.1"}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *launcher, *COMMANDS[program], way, folder]
        process = start_script(ON_LOOPBACK_ONLY, *command, env=environment, cwd=folder)
        out, err = process.communicate(timeout=280)
        assert process.returncode == 0, out + err
        return [json.loads(Path(folder, f"rank{rank}.json").read_text()) for rank in range(2)]


def ranks(program, way, scenario):
    return [results[scenario] for results in run(program, way)]


def assert_as_with_torch(program, way, scenario, *, by_our_workers):
    for ours, torchs in zip(ranks(program, way, scenario), ranks(program, "torch", scenario), strict=True):
        assert torchs["indices"] and torchs["ours"] == [False]
        assert ours == torchs | {"ours": [by_our_workers]}


def assert_each_sample_once_an_epoch(results, steps=6):
    first, second = (result["indices"] for result in results)
    assert len(first) == len(second) == 2 * steps
    for epoch in (slice(steps), slice(steps, None)):
        assert sorted(index for batch in first[epoch] + second[epoch] for index in batch) == list(range(LENGTH))
    assert first[:steps] != first[steps:]


@pytest.mark.parametrize("way", ["import", "run"])
@pytest.mark.parametrize("scenario", LIGHTNING)
def test_lightning_trains_on_the_same_samples_to_the_same_weights_through_our_workers(scenario, way):
    assert_as_with_torch("lightning", way, scenario, by_our_workers=True)


@pytest.mark.parametrize("scenario", ["resumed", "resumed at the last batch"])
def test_under_run_lightning_resumes_as_it_does_with_torch(scenario):
    assert_as_with_torch("lightning", "run", scenario, by_our_workers=True)


@pytest.mark.parametrize(("scenario", "step"), [("resumed", 8), ("resumed at the last batch", 6)])
def test_by_the_import_lightning_resumes_with_the_rest_of_the_samples(scenario, step):
    for results in run("lightning", "import"):
        assert results[scenario]["indices"] == results["uninterrupted"]["indices"][step:]


def test_with_a_seed_lightning_resumes_to_the_same_weights():
    for results in run("lightning", "import"):
        whole, rest = results["seed"], results["seed resumed"]
        assert (rest["features"], rest["weights"]) == (whole["features"][8:], whole["weights"])


@pytest.mark.parametrize("scenario", ["shuffled", "shard", "seed"])
def test_under_lightning_each_sample_comes_once(scenario):
    assert_each_sample_once_an_epoch(ranks("lightning", "import", scenario))


@pytest.mark.parametrize("way", ["import", "run"])
@pytest.mark.parametrize("scenario", ACCELERATE)
def test_accelerate_and_the_trainer_train_on_the_same_samples_to_the_same_weights(scenario, way):
    assert_as_with_torch("accelerate", way, scenario, by_our_workers=way == "run")


@pytest.mark.parametrize("scenario", ["shard", "shard enabled"])
def test_under_accelerate_a_loader_that_shards_itself_raises_with_the_remedy(scenario):
    for result in ranks("accelerate", "import", scenario):
        assert "Accelerate" in result["error"] and "shard=" in result["error"]


def test_under_accelerate_a_seed_keeps_its_order_and_needs_enable_for_our_workers():
    rebuilt, enabled = ranks("accelerate", "import", "seed"), ranks("accelerate", "import", "seed enabled")
    assert_each_sample_once_an_epoch(enabled)
    for without, under in zip(rebuilt, enabled, strict=True):
        assert without["indices"] == under["indices"] and (without["ours"], under["ours"]) == ([False], [True])
        warned = [sum("torch's iterator is driving" in text for text in one["warnings"]) for one in (without, under)]
        assert warned == [1, 0]


@pytest.mark.parametrize(
    ("program", "scenario"),
    [
        ("lightning", "lengths"),
        ("lightning", "lengths in torch's loader"),
        ("accelerate", "lengths"),
        ("accelerate", "lengths enabled"),
    ],
)
def test_with_length_batches_each_sample_comes_once_an_epoch(program, scenario):
    assert_each_sample_once_an_epoch(ranks(program, "import", scenario), steps=3)


@pytest.mark.parametrize(
    ("program", "scenario", "remedy"),
    [
        ("lightning", "lengths with Lightning's sampler", "use_distributed_sampler=False"),
        ("lightning", "lengths without shard", "shard=True"),
        ("accelerate", "lengths with shard", "Leave out shard="),
        ("accelerate", "lengths dispatched", "dispatch_batches=False"),
    ],
)
def test_length_batches_that_would_not_come_once_raise_with_the_remedy(program, scenario, remedy):
    assert all(remedy in result["error"] for result in ranks(program, "import", scenario))
