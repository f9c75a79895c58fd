"""The same arguments give the same batches as torch's DataLoader."""

import collections
import contextlib
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shmstage
from tests.helpers import ROOT, assert_same, finish, run_script, small_shm, start_script

torch = pytest.importorskip("torch")
data = torch.utils.data
Pair = collections.namedtuple("Pair", "left right")
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

# A recipe makes sample i.
shapes = st.lists(st.integers(0, 3), max_size=3).map(tuple)
scalars = [int, float, bool, str, np.float32, np.uint8, lambda i: bytes([i])]
with contextlib.suppress(TypeError):  # an older torch cannot collate NumPy's own bools
    data.default_collate([np.True_])
    scalars.append(np.bool_)
leaves = st.one_of(
    st.sampled_from(scalars),
    st.builds(lambda s, d: lambda i: np.full(s, i, d), shapes, st.sampled_from(["f2", "f8", "i4", "u1", "?", "c8"])),
    st.builds(
        lambda s, d: lambda i: torch.full(s, i).to(d),
        shapes,
        st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool]),
    ),
    st.just(lambda i: (np.arange(6000, dtype="f4") + i).reshape(60, 100).T),
)


def nested(inner):
    parts = st.lists(inner, min_size=1, max_size=3)
    wrappers = [tuple, list, lambda v: dict(zip("abc", v, strict=False)), lambda v: Pair(v[0], v[-1])]
    wrappers.append(lambda v: collections.OrderedDict(enumerate(v)))
    return st.builds(lambda rs, wrap: lambda i: wrap([r(i) for r in rs]), parts, st.sampled_from(wrappers))


recipes = st.recursive(leaves, nested, max_leaves=6)


def epochs(kind, dataset, options, seed):
    """Two epochs. A function in `options["sampling"]` makes what cannot be shared between loaders."""
    torch.manual_seed(seed)
    fresh = options.get("sampling", lambda dataset: {})(dataset)
    loader = kind(dataset, **{k: v for k, v in options.items() if k != "sampling"}, **fresh)
    return [len(loader) if hasattr(dataset, "__len__") else None, list(loader), list(loader)]


def assert_like_torch(dataset, seed=0, **options):
    assert_same(
        epochs(shmstage.torch.DataLoader, dataset, options, seed), epochs(data.DataLoader, dataset, options, seed)
    )


@settings(max_examples=120)
@given(recipes, st.sampled_from([None, 1, 3]), st.sampled_from([0, 0, 1]))
def test_nested_samples_collate_alike(recipe, batch_size, workers):
    assert_like_torch([recipe(i) for i in range(4)], batch_size=batch_size, num_workers=workers)


def as_arrays(batch):
    if isinstance(batch, torch.Tensor):
        return batch.numpy()
    if isinstance(batch, dict):
        return type(batch)((key, as_arrays(value)) for key, value in batch.items())
    if isinstance(batch, Pair):
        return Pair(*map(as_arrays, batch))
    return type(batch)(map(as_arrays, batch)) if isinstance(batch, list | tuple) else batch


@given(recipes.filter(lambda recipe: "bfloat16" not in repr(recipe(0))))
def test_the_numpy_loader_gives_the_same_as_arrays(recipe):
    samples = [recipe(i) for i in range(4)]
    assert_same(list(shmstage.Loader(samples, 3)), as_arrays(list(data.DataLoader(samples, 3))))


def keep_and_stack(samples):
    return {"all": samples, "stacked": data.default_collate(samples)}


samplings = [
    lambda d: {"batch_size": 3},
    lambda d: {"batch_size": 4, "shuffle": True, "drop_last": True},
    lambda d: {"batch_size": 2, "shuffle": True, "generator": torch.Generator().manual_seed(5)},
    lambda d: {"batch_size": 2, "sampler": data.WeightedRandomSampler([1.0] * len(d), 7)},
    lambda d: {"batch_size": None, "sampler": [0, 0, len(d) - 1]},
    lambda d: {"batch_sampler": data.BatchSampler(data.RandomSampler(d), 3, False)},
    lambda d: {"batch_size": 3, "collate_fn": keep_and_stack},
]
workers = st.one_of(
    st.just({}),
    st.fixed_dictionaries(
        {"num_workers": st.integers(1, 3), "prefetch_factor": st.integers(1, 3), "persistent_workers": st.booleans()}
    ),
)


@settings(max_examples=50)
@given(st.integers(1, 11), st.sampled_from(samplings), workers, st.integers(0, 9))
def test_arguments_act_alike(length, sampling, options, seed):
    assert_like_torch(data.TensorDataset(torch.arange(length)), seed, sampling=sampling, **options)


class Uneven(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        return iter([(info.id, n, info.seed) for n in range(2 + 3 * info.id)] if info else range(7))


@settings(max_examples=25)
@given(st.sampled_from([None, 1, 3]), st.booleans(), workers)
def test_iterable_datasets_interleave_alike(batch_size, drop_last, options):
    assert_like_torch(Uneven(), batch_size=batch_size, drop_last=drop_last and bool(batch_size), **options)


class Bulk(data.Dataset):
    mark = None

    def __len__(self):
        return 5

    def __getitems__(self, indices):
        return [(index, len(indices), self.mark, torch.rand(1)) for index in indices]


def set_mark(number):
    data.get_worker_info().dataset.mark = number + 10


def test_getitems_and_worker_init_fn_act_alike():
    assert_like_torch(Bulk(), batch_size=2, num_workers=1, worker_init_fn=set_mark)


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True, "sampler": [0]},
        {"batch_sampler": [[0]], "batch_size": 2},
        {"batch_size": None, "drop_last": True},
        {"batch_size": 0},
        {"num_workers": -1},
        {"prefetch_factor": 2},
        {"persistent_workers": True},
        {"timeout": -1},
    ],
)
def test_what_torch_refuses_is_refused(options):
    for kind in (data.DataLoader, shmstage.torch.DataLoader):
        with pytest.raises(ValueError):
            kind([0], **options)


def test_unequal_samples_raise_the_same_type():
    for kind in (data.DataLoader, shmstage.torch.DataLoader):
        with pytest.raises(RuntimeError, match=r"\[1\] at entry 0|\(1,\)"):
            list(kind([torch.zeros(1), torch.zeros(2)], 2, num_workers=1))


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine without an accelerator")
def test_pin_memory_without_an_accelerator_warns():
    with pytest.warns(UserWarning, match="no accelerator"):
        assert [batch.item() for batch in shmstage.torch.DataLoader([4], pin_memory=True)] == [4]


@pytest.mark.usefixtures("forking")
def test_large_batches_need_no_room_in_dev_shm():
    code = """
        import torch
        samples = [torch.ones(3, 224, 224)] * 256
        for collate_fn in (None, lambda batch: torch.utils.data.default_collate(batch)):
            batches = list(shmstage.torch.DataLoader(samples, 64, num_workers=2, collate_fn=collate_fn))
            assert len(batches) == 4 and all(batch.all() for batch in batches)
    """
    run_script(code, prefix=small_shm())


def test_two_ranks_under_torchrun():
    code = """
        from tools.bench.cluster import leave_the_network
        leave_the_network()
        os.execv(sys.executable, [sys.executable, "-m", "torch.distributed.run", *sys.argv[1:]])
    """
    options = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    quiet = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"}
    ranks = start_script(code, *options, ROOT / "tests/loader/ranks.py", env=os.environ | quiet)
    assert finish(ranks, patience=110).count("agreed") == 2
