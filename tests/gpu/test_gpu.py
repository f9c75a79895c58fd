"""Loaders and containers beside a real GPU."""

import collections
import itertools
import multiprocessing
import os

import numpy as np
import pytest

import shmstage
from tests.helpers import START_METHODS, Child, die, run_script

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DataLoader, TorchsLoader = shmstage.torch.DataLoader, torch.utils.data.DataLoader
Pair = collections.namedtuple("Pair", "left right")


@pytest.fixture(autouse=True)
def _gpu_in_use():
    """As in training, where the model is on the GPU before the first batch."""
    torch.ones(1, device="cuda")


class Mixed:
    def __len__(self):
        return 14

    def __getitem__(self, index):
        image = torch.arange(3 * 64 * 48.0).view(64, 48, 3).permute(2, 0, 1) + index
        pair = Pair(np.full(5, index, "u1"), torch.tensor(index, dtype=torch.bfloat16))
        return {"image": image, "label": index, "name": str(index), "pair": pair, "empty": torch.zeros(0)}


class Filled:
    """Each sample is a megabyte of its index. The worker that first finds `marker` dies."""

    def __init__(self, marker=None):
        self.marker = marker

    def __len__(self):
        return 96

    def __getitem__(self, index):
        if index == 40 and self.marker and self.marker.exists():
            self.marker.unlink()
            die()
        return torch.full((1 << 18,), index, dtype=torch.int32)


class Noise:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.rand(3, device="cuda")


def described(value):
    if isinstance(value, torch.Tensor):
        return value.is_pinned(), value.device, value.dtype, value.shape, value.stride(), value.tolist()
    if isinstance(value, dict):
        return {key: described(part) for key, part in value.items()}
    return (type(value), [described(part) for part in value]) if isinstance(value, list | tuple) else value


@pytest.mark.parametrize("batch_size", [4, None])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2, "persistent_workers": True},
        *({"num_workers": 2, "multiprocessing_context": method} for method in START_METHODS),
    ],
    ids=str,
)
def test_pinned_batches_are_torchs(options, batch_size):
    expected = described(list(TorchsLoader(Mixed(), batch_size, pin_memory=True)))
    assert expected[1][0]["image"][0]
    loader = DataLoader(Mixed(), batch_size, pin_memory=True, **options)
    assert [described(list(loader)) for _ in range(2)] == [expected] * 2


def test_batches_that_threads_load_are_pinned():
    expected = described(list(TorchsLoader(Mixed(), 4, pin_memory=True)))
    assert described(list(DataLoader(Mixed(), 4, pin_memory=True, num_threads=3))) == expected


def test_torchs_own_loader_pins_once_enabled(enabled):
    epoch = iter(TorchsLoader(Filled(), 8, num_workers=2, pin_memory=True))
    assert type(epoch).__module__.startswith("shmstage") and [batch.is_pinned() for batch in epoch] == [True] * 12


def copied_late(loader):
    """The least and greatest item of each sample, read by a GPU that is far behind the loop."""
    found = []
    for batch in loader:
        torch.cuda._sleep(20_000_000)  # cycles
        found.append(torch.stack(batch.to("cuda", non_blocking=True).aminmax(dim=1), dim=1))
    return torch.cat(found).tolist()


@pytest.mark.parametrize("pin_memory", [True, False])
def test_a_batch_may_be_dropped_while_its_copy_waits(pin_memory):
    loader = DataLoader(Filled(), 2, num_workers=2, pin_memory=pin_memory, memory_limit=5 << 20)
    assert copied_late(loader) == [[index, index] for index in range(96)]


@pytest.mark.filterwarnings("ignore:.*replaced")
def test_a_worker_is_replaced_while_batches_are_pinned(tmp_path):
    (marker := tmp_path / "once").touch()
    loader = DataLoader(Filled(marker), 4, num_workers=2, pin_memory=True)
    assert copied_late(loader) == [[index, index] for index in range(96)] and loader.stats().restarts == 1


def test_pinned_batches_outlive_their_loader_and_later_forks():
    kept = list(itertools.islice(DataLoader(Filled(), 4, num_workers=2, pin_memory=True), 3))
    assert len(list(DataLoader(Filled(), 4, num_workers=2, pin_memory=True))) == 24
    assert torch.cat(kept).cuda().amax(dim=1).tolist() == list(range(12))


def test_a_program_may_end_in_the_middle_of_an_epoch():
    assert (
        run_script("""
        import torch
        loader = shmstage.torch.DataLoader(torch.zeros(999, 1 << 16), 8, num_workers=2, pin_memory=True)
        epoch = iter(loader)
        print(next(epoch).is_pinned())
    """)
        == "True\n"
    )


def test_samples_that_are_made_on_the_gpu_arrive_there_as_from_torch():
    def epoch(kind):
        torch.manual_seed(3)
        return described(list(kind(Noise(), 2, num_workers=2, multiprocessing_context="spawn")))

    assert epoch(DataLoader) == epoch(TorchsLoader)


def test_a_seed_gives_the_same_draws_on_the_gpu_with_and_without_workers():
    before = torch.cuda.get_rng_state()
    alone = torch.cat(list(DataLoader(Noise(), 2, seed=1))).tolist()
    assert torch.equal(torch.cuda.get_rng_state(), before) and len({*map(tuple, alone)}) == 8
    loader = DataLoader(Noise(), 2, seed=1, num_workers=2, multiprocessing_context="spawn")
    assert torch.cat(list(loader)).tolist() == alone


def test_a_seed_covers_a_gpu_that_starts_inside_the_first_load():
    code = """
        import torch
        torch.manual_seed(7)
        if sys.argv[1] == "before":
            torch.cuda.init()
        loader = shmstage.torch.DataLoader(range(3), seed=1, collate_fn=lambda _: torch.rand(1, device="cuda").item())
        print(list(loader), torch.rand(1, device="cuda").item())
    """
    assert run_script(code, "inside") == run_script(code, "before")


def test_threads_load_on_the_callers_stream_and_with_its_casts():
    class Settings(Noise):
        def __getitem__(self, index):
            matrix = torch.ones(2, 2, device="cuda")
            return torch.cuda.current_stream().cuda_stream, (matrix @ matrix).dtype

    with torch.cuda.stream(stream := torch.cuda.Stream()), torch.autocast("cuda", torch.bfloat16):
        batches = list(DataLoader(Settings(), 4, num_threads=2, collate_fn=set))
    assert batches == [{(stream.cuda_stream, torch.bfloat16)}] * 2


def describe_next(queue):
    return described(queue.get(timeout=60))


def test_tensors_on_the_gpu_arrive_on_it_in_another_process():
    whole = torch.arange(1 << 20, device="cuda").view(1024, 1024)
    sent = {
        "slice": whole[5, :9],
        "turned": whole[:2, :3].clone().T,
        "state": dict(torch.nn.Linear(2, 2).cuda().state_dict()),
    }
    queue = shmstage.Queue(memory_limit=1 << 16)  # which a slice's whole storage would not fit
    queue.put(sent)
    assert Child(describe_next, queue, method="spawn").result() == described(sent)


def test_a_container_of_arrays_takes_a_pinned_tensor_and_refuses_one_on_the_gpu():
    area = shmstage.StagingArea("float32")
    area.put(torch.arange(3.0).pin_memory())
    with pytest.raises(shmstage.InvalidArgumentError, match=r"(?s)cuda.*cpu\(\)"):
        area.put(torch.arange(3.0).cuda())
    assert area.get().tolist() == [0, 1, 2] and area.size() == 0


@pytest.mark.filterwarnings("ignore:.*replaced")
def test_a_pool_computes_on_the_gpu_also_after_a_death():

    with shmstage.ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(os._exit, 1).exception(60)
        squares = pool.submit(torch.square, torch.arange(4, device="cuda")).result(60)
    assert squares.is_cuda and squares.tolist() == [0, 1, 4, 9]
