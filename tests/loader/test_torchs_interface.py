"""What programs do to a DataLoader besides iterating it, and what they put into batches."""

import copy
import functools
import pickle
import sys
import threading
import traceback
import types
import warnings
from multiprocessing import active_children

import numpy as np
import pytest

import shmstage
from tests.helpers import assert_same, is_gone, run_script, small_shm, wait_until
from tests.loader.datasets import Counting, Cursed, Pids

torch = pytest.importorskip("torch")
data = torch.utils.data
DataLoader = shmstage.torch.DataLoader
BOTH = (DataLoader, data.DataLoader)
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def outcome(action):
    """A result and the number of warnings, or the built-in class of an error."""
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        try:
            return repr(action()), bool(seen)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # torch's iterator takes 5 s to end in a collection
            return [kind for kind in (ValueError, TypeError, AssertionError, RuntimeError) if isinstance(error, kind)]


def test_it_is_torchs_kind_of_loader_with_torchs_attributes():
    ours, theirs = (kind(range(4), 2, True) for kind in BOTH)
    assert isinstance(ours, data.DataLoader) and DataLoader[int]
    public = {name: type(value) for name, value in vars(theirs).items() if not name.startswith("_")}
    assert {name: type(value) for name, value in vars(ours).items() if not name.startswith("_")} == public


class Unsharded(data.IterableDataset):
    def __len__(self):
        return 5

    def __iter__(self):
        return iter(range(5))


def assigned(kind, **attributes):
    loader = kind(range(4), 2)
    for name, value in attributes.items():
        setattr(loader, name, value)
    return list(loader)


def repeating(kind):
    """As timm's and Ultralytics' loaders keep their workers."""
    loader = kind(range(4), 2, num_workers=1)
    object.__setattr__(loader, "batch_sampler", list(loader.batch_sampler) * 2)
    batches = list(iterator := loader._get_iterator())
    iterator._shutdown_workers()
    return batches


def second_iterator(kind):
    loader = kind(range(4), num_workers=1, persistent_workers=True)
    first = iter(loader)
    return next(first), next(iter(loader)), list(first)


ACTIONS = {
    **{name: functools.partial(assigned, **{name: [0]}) for name in ("sampler", "batch_sampler", "dataset")},
    "batch_size": functools.partial(assigned, batch_size=4),
    "collate_fn": functools.partial(assigned, collate_fn=sum),
    "num_workers": functools.partial(assigned, num_workers=1, prefetch_factor=2, multiprocessing_context="fork"),
    "truthy": lambda kind: list(kind(range(4), 2, "", num_workers=1, persistent_workers=2, in_order="yes")),
    "drop_last=None": lambda kind: len(kind(range(4), None, drop_last=None)),
    "context": lambda kind: kind(range(4), num_workers=1, multiprocessing_context=3),
    "text for a number": lambda kind: kind(range(4), num_workers="2"),
    "no prefetch": lambda kind: list(kind(range(4), num_workers=1, prefetch_factor=0)),
    "empty shuffle": lambda kind: kind([], shuffle=True),
    "shuffled stream": lambda kind: kind(Unsharded(), shuffle=True),
    "crowd": lambda kind: len(kind(range(4), num_workers=500)),
    "repeated stream": lambda kind: (len(loader := kind(Unsharded(), num_workers=2)), list(loader)),
    "repeating": repeating,
    "second iterator": second_iterator,
    "length of an iterator": lambda kind: len(iter(kind(range(5), 2))),
    "sparse": lambda kind: list(kind([torch.eye(2).to_sparse()], num_workers=1)),
    "objects": lambda kind: list(kind([object()])),
    "long doubles": lambda kind: list(kind([np.zeros(2, np.longdouble)], num_workers=1)),
    "mixed dtypes": lambda kind: [
        list(kind([torch.ones(1), torch.ones(1).double()], 2, num_workers=n)) for n in (0, 1)
    ],
}


@pytest.mark.filterwarnings("ignore:(?s).*_MultiProcessingDataLoaderIter.__del__")  # after torch's own assertion
@pytest.mark.parametrize("name", ACTIONS)
def test_it_answers_as_torchs_does(name):
    ours, theirs = (outcome(functools.partial(ACTIONS[name], kind)) for kind in BOTH)
    assert set(ours) >= set(theirs) if isinstance(theirs, list) else ours == theirs


def test_it_still_takes_what_torch_would_not():
    assert len(DataLoader(range(5), np.int64(2), drop_last=1)) == 2
    assert [batch.tolist() for batch in DataLoader(Counting(4), 2, num_workers=2)] == [[0, 2], [1, 3]]
    assert len(list(DataLoader(range(4), 2, True, generator=np.random.default_rng(0)))) == 2
    with pytest.warns(UserWarning, match="timeout has no effect"):
        assert len(list(DataLoader(range(4), timeout=5))) == 4


def test_options_outlast_another_collate_fn():
    loader = DataLoader(range(8), 8, True, seed=1)
    (expected,) = copy.deepcopy(loader)
    loader.collate_fn = list
    assert list(loader) == [expected.tolist()]
    with pytest.warns(UserWarning, match="pad and return_shapes"):
        DataLoader([[1]], pad=True).collate_fn = list


def test_a_loader_with_workers_can_be_pickled():
    loader = DataLoader(range(8), 2, True, num_workers=1, persistent_workers=True, seed=1)
    list(loader)
    assert_same(list(pickle.loads(pickle.dumps(loader))), list(loader))


def test_dropping_the_iterator_as_lightning_does_ends_persistent_workers():
    loader = DataLoader(Pids(), num_workers=1, persistent_workers=True)
    pid = next(iter(loader)).item()
    loader._iterator = None
    assert is_gone(pid) and next(iter(loader)).item() != pid


class Meta(dict):
    pass


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [Meta, float, torch.Tensor, np.ndarray, tuple])
def test_types_that_the_program_has_registered_are_collated_its_way(kind, workers, monkeypatch):
    monkeypatch.setitem(data._utils.collate.default_collate_fn_map, kind, lambda batch, collate_fn_map: "mine")
    samples = [[Meta(a=1), 0.5, torch.ones(2), np.ones(2), (1, 2)]] * 2
    assert_same(*(list(loader(samples, 2, num_workers=workers)) for loader in BOTH))


class Checked(dict):
    """Like TensorDict, it takes nothing but tensors."""

    def __setitem__(self, key, value):
        super().__setitem__(key, value + 0)


@pytest.mark.parametrize("options", [{}, {"pad": True}])
def test_a_container_with_code_of_its_own_is_given_real_tensors(options):
    (batch,) = DataLoader([Checked(a=torch.ones(3))] * 2, 2, num_workers=1, **options)
    assert type(batch) is Checked and batch["a"].shape == (2, 3)


LAYOUTS = {
    "channels_last": lambda batch: batch.contiguous(memory_format=torch.channels_last),
    "one channel": lambda batch: batch[:, :1].clone().permute(0, 2, 3, 1).clone().permute(0, 3, 1, 2),
    "transposed": lambda batch: batch.bfloat16().transpose(0, 2),
    "with gradients": lambda batch: batch.transpose(1, 3).requires_grad_(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_batch_keeps_its_strides(layout, forking):
    def collate(samples):
        return LAYOUTS[layout](torch.stack(samples))

    samples = list(torch.rand(2, 3, 40, 50))
    (ours,), (theirs,) = (kind(samples, 2, num_workers=1, collate_fn=collate) for kind in BOTH)
    assert torch.equal(ours, theirs)
    assert (ours.stride(), ours.requires_grad, ours.is_leaf) == (theirs.stride(), theirs.requires_grad, True)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("batch_size", [2, None])
def test_empty_tensors_have_torchs_strides(batch_size, workers):
    samples = [[zeros(shape) for zeros in (np.zeros, torch.zeros) for shape in (0, (0, 4), (2, 0, 3))]] * 2
    ours, theirs = (next(iter(kind(samples, batch_size, num_workers=workers))) for kind in BOTH)
    assert [(each.shape, each.stride()) for each in ours] == [(each.shape, each.stride()) for each in theirs]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_rows_with_channels_last_stack_to_torchs_strides(convert, workers):
    samples = [convert(row.transpose(2, 0, 1)) for row in np.random.rand(2, 4, 5, 3)]
    (ours,), (theirs,) = (kind(samples, 2, num_workers=workers) for kind in BOTH)
    assert torch.equal(ours, theirs) and ours.stride() == theirs.stride()


def test_slices_and_fortran_arrays_keep_the_order_of_their_axes(forking):
    cropped = torch.rand(2, 3, 8, 9).contiguous(memory_format=torch.channels_last)[:, :, 1:, ::2]
    fortran = np.asfortranarray(np.random.rand(3, 4))
    ((tensor, array),) = DataLoader([0], num_workers=1, collate_fn=lambda _: (cropped, fortran))
    assert torch.equal(tensor, cropped) and tensor.is_contiguous(memory_format=torch.channels_last)
    assert (array == fortran).all() and array.flags.f_contiguous


class Image(torch.Tensor):
    pass


def with_attribute(row):
    row.source = "camera"
    return row


@pytest.mark.parametrize("dress", [lambda row: row.as_subclass(Image), with_attribute, torch.nn.Parameter])
def test_a_view_carries_only_its_own_bytes(dress, forking):
    row, queue = dress(torch.rand(500, 1000)[7]), shmstage.Queue()
    queue.put(row)
    assert queue.stats().nbytes < 5000
    for found in (queue.get(), *DataLoader([row], None, num_workers=1)):
        assert (type(found), vars(found), found.untyped_storage().nbytes()) == (type(row), vars(row), 4000)
        assert torch.equal(found, row)


def test_a_spawned_workers_tensors_need_no_room_in_dev_shm():
    code = """
        import torch
        samples = torch.utils.data.TensorDataset(torch.arange(25_000_000).int().view(100, -1)[10:], torch.arange(90))
        loader = shmstage.torch.DataLoader(samples, 30, num_workers=1, multiprocessing_context="forkserver")
        assert [(rows[1, 0].item(), labels[1].item()) for rows, labels in loader][2] == (71 * 250_000, 61)
    """
    run_script(code, prefix=small_shm())


def test_spawned_workers_see_changes_to_shared_tensors_and_others_are_warned_of():
    dataset = data.TensorDataset(torch.zeros(1).share_memory_(), torch.zeros(1))
    loader = DataLoader(dataset, num_workers=1, multiprocessing_context="spawn", persistent_workers=True)
    list(loader), dataset.tensors[0].add_(1)
    assert outcome(lambda: list(loader)) == ("[[tensor([1.]), tensor([0.])]]", False)
    dataset.tensors[1].add_(1)
    with pytest.warns(RuntimeWarning, match="share_memory_"):
        list(loader)


def test_the_profiler_sees_the_loader():
    with torch.profiler.profile() as profile:
        list(DataLoader(range(2)))
    assert any(event.name.startswith("enumerate(DataLoader)") for event in profile.events())


pinned_by = {}


class Pinnable:
    """torch pins a batch of a custom type by this method."""

    def __init__(self, samples):
        self.index, self.payload = samples[0][0], np.zeros(1000, "u1")

    def pin_memory(self):
        if self.index == 23:
            raise MemoryError("no page-locked memory is left")
        pinned_by[self.index] = threading.current_thread()
        return self.index


@pytest.fixture
def pinning(monkeypatch):
    """Makes loaders that pin, as if there were an accelerator."""
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    pinned_by.clear()
    return functools.partial(DataLoader, collate_fn=Pinnable, pin_memory=True)


@pytest.mark.parametrize("in_order", [True, False])
def test_a_thread_pins_ahead_of_the_consumer_and_ends_with_the_epoch(pinning, in_order):
    epoch = iter(pinning(Cursed("raise"), sampler=range(8), num_workers=2, in_order=in_order))
    wait_until(lambda: len(pinned_by) == 4)
    assert (list if in_order else sorted)(epoch) == list(range(8))
    (thread,) = set(pinned_by.values())
    assert thread is not threading.current_thread() and not thread.is_alive()


@pytest.mark.parametrize("workers", [0, 2])
def test_errors_of_loading_and_of_pinning_arrive_in_their_turn(pinning, workers):
    epoch = iter(pinning(Cursed("raise"), sampler=[9, 1, 23, 2], num_workers=workers))
    for error, following in ((KeyError, 1), (MemoryError, 2)):
        with pytest.raises(error):
            next(epoch)
        assert next(epoch) == following


@pytest.mark.filterwarnings("ignore:.*replaced")
def test_pinning_goes_with_breaks_deaths_and_states(pinning, tmp_path):
    loader = pinning(Cursed("kill", tmp_path), sampler=range(20), num_workers=2, persistent_workers=True)
    assert next(iter(loader)) == 0
    wait_until(lambda: len(pinned_by) == 5)
    assert loader.state_dict()["delivered"] == 1
    (tmp_path / "once").touch()
    assert list(loader) == list(range(20)) and loader.stats().restarts == 1


def test_pinned_batches_keep_to_the_memory_limit(pinning):
    epoch = iter(
        pinning(Cursed("raise"), sampler=[0, 1, 2, 3] * 5, num_workers=1, prefetch_factor=20, memory_limit=3000)
    )
    pool = epoch._inner.pool
    wait_until(lambda: len(pinned_by) == 3 and pool._results.size() == 2)
    assert len(pool._receiver._pinned) == 3 and len(list(epoch)) == 20


def test_an_exit_in_the_pinning_thread_reaches_the_loop(pinning, monkeypatch):
    monkeypatch.setattr(Pinnable, "pin_memory", lambda batch: sys.exit("cannot pin"))
    with pytest.raises(RuntimeError, match="cannot pin"):
        list(pinning(Cursed("raise"), num_workers=1))


def test_an_iterator_that_is_dropped_waits_for_the_batch_that_is_being_pinned(pinning, monkeypatch):
    """An interpreter that ended before would abort."""

    def pin(batch):
        pinned_by[batch.index] = threading.current_thread()
        wait_until(lambda: receiver._stopping)
        threading.Event().wait(1.5)

    monkeypatch.setattr(Pinnable, "pin_memory", pin)
    receiver = types.SimpleNamespace(_stopping=False)
    epoch = iter(pinning(Cursed("raise"), num_workers=1))
    receiver = epoch._inner.pool._receiver
    wait_until(lambda: pinned_by)
    del epoch
    assert not pinned_by[0].is_alive()


def test_the_accelerator_is_started_only_after_the_forks(pinning, monkeypatch):
    workers = []
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: workers.append(active_children()))
    assert len(list(pinning(Cursed("raise"), sampler=range(4), num_workers=2))) == 4
    assert [len(children) for children in workers] == [2]


def test_a_seed_covers_the_generator_of_a_gpu_that_is_in_use(monkeypatch):
    generator = torch.Generator()
    for name, value in {
        "is_initialized": lambda: True,
        "current_device": int,
        "default_generators": [generator],
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)

    def run(seed):
        before = generator.manual_seed(seed).get_state()
        drawn = list(DataLoader(range(4), seed=0, collate_fn=lambda _: torch.rand(1, generator=generator).item()))
        assert torch.equal(generator.get_state(), before)
        return drawn

    assert run(1) == run(2) and len(set(run(1))) == 4


def test_a_seed_covers_a_gpu_that_starts_inside_a_load_and_leaves_it_the_programs_seed(monkeypatch):
    """torch's own code starts CUDA here, over a stand-in for the driver."""
    cuda, generator = torch.cuda, torch.Generator()
    for name, value in {"_cuda_init": int, "_cuda_getDeviceCount": int, "_cuda_getDevice": int}.items():
        monkeypatch.setattr(torch._C, name, value, raising=False)
    for name, value in {"_cudart": True, "default_generators": [generator]}.items():
        monkeypatch.setattr(cuda, name, value)

    def draw(*_):
        cuda.init()
        return torch.rand(1, generator=generator).item()

    def run(is_started):
        fresh = {"_initialized": False, "_queued_calls": [], "_lazy_seed_tracker": type(cuda._lazy_seed_tracker)()}
        for name, value in fresh.items():
            monkeypatch.setattr(cuda, name, value)
        cuda.manual_seed(7)
        if is_started:
            cuda.init()
        return list(DataLoader(range(3), seed=0, collate_fn=draw)), draw()

    assert run(False) == run(True)


def test_spawned_workers_load_whatever_the_default_device_is():
    loader = DataLoader(data.TensorDataset(torch.arange(4)), 2, num_workers=1, multiprocessing_context="spawn", seed=0)
    with torch.device("meta"):
        assert [batch.tolist() for (batch,) in loader] == [[0, 1], [2, 3]]


@pytest.mark.parametrize(("before", "after"), [(2, 0), (1, 2), (2, 1), (0, 2)])
def test_the_number_of_workers_may_be_assigned_between_epochs(before, after):
    loader = DataLoader(Counting(8), 2, num_workers=before)
    list(loader)
    loader.num_workers = after
    assert sorted(torch.cat(list(loader)).tolist()) == list(range(8))


def test_a_copy_of_a_loader_does_not_move_the_original():
    loader, reference = (DataLoader(range(20), 4, True, seed=1) for _ in range(2))
    epochs = [iter(loader), iter(reference)]
    assert_same(*map(next, epochs))
    list(copy.copy(loader))
    assert loader.state_dict() == reference.state_dict()
    assert_same(list(loader), list(reference))


def test_exiting_in_an_epoch_of_persistent_workers_is_silent():
    code = """
        from shmstage.torch import DataLoader
        class Numbers:
            def __len__(self): return 100
            def __getitem__(self, index): return index
        loader = DataLoader(Numbers(), num_workers=1, persistent_workers=True, multiprocessing_context="fork")
        next(iter(loader))
    """
    assert run_script(code) == ""
