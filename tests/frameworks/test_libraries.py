"""The datasets and loaders of other libraries."""

import itertools

import accelerate
import datasets
import numpy as np
import pytest
import torch
import webdataset
from tensordict import TensorDict
from torchdata.stateful_dataloader import StatefulDataLoader

from shmstage.torch import DataLoader
from tests.helpers import run_script
from tests.loader.datasets import Noisy, Stateful, plain


@pytest.fixture
def shards(tmp_path):
    for shard in range(4):
        with webdataset.TarWriter(str(tmp_path / f"{shard}.tar")) as writer:
            for number in range(4 * shard, 4 * shard + 4):
                writer.write({"__key__": str(number), "cls": number})
    return f"{tmp_path}/{{0..3}}.tar"


def rows():
    return datasets.Dataset.from_dict({"cls": range(16)}).to_iterable_dataset(4)


def numbers(batches):
    return [batch["cls"].tolist() for batch in batches]


@pytest.mark.parametrize("workers", [0, 2])
def test_streams_come_as_from_torch(workers, shards):
    for stream in (webdataset.WebDataset(shards, shardshuffle=False).decode(), rows().shuffle(seed=1, buffer_size=4)):
        expected = numbers(torch.utils.data.DataLoader(stream, 2, num_workers=workers))
        assert len(expected) == 8 and numbers(DataLoader(stream, 2, num_workers=workers)) == expected


def test_without_torch_streams_give_each_sample_once(shards):
    code = """
        class NoTorch:
            def find_spec(name, *_):
                if name == "torch":
                    raise ModuleNotFoundError(name)

        sys.meta_path.insert(0, NoTorch)
        os.environ["USE_TORCH"] = "0"
        import datasets, webdataset
        rows = datasets.Dataset.from_dict({"cls": range(16)}).to_iterable_dataset(4)
        for stream in (webdataset.WebDataset(sys.argv[1], shardshuffle=False).decode(), rows):
            batches = shmstage.Loader(stream, 2, num_workers=2)
            assert sorted(number for batch in batches for number in batch["cls"].tolist()) == list(range(16))
    """
    run_script(code, shards)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("taken", [1, 3, 8])
def test_a_hugging_face_stream_resumes_and_then_has_whole_epochs(taken, workers):
    loader, resumed = (DataLoader(rows(), 2, num_workers=workers) for _ in range(2))
    whole = numbers(loader)
    numbers(itertools.islice(epoch := iter(loader), taken))
    resumed.load_state_dict(loader.state_dict())
    assert numbers(resumed) == numbers(epoch) == whole[taken:]
    assert numbers(resumed) == whole


def test_set_epoch_reshuffles_a_hugging_face_stream_in_persistent_workers():
    loader = DataLoader(rows().shuffle(seed=1, buffer_size=4), 2, num_workers=2, persistent_workers=True)
    first, second, again = (loader.set_epoch(epoch) or numbers(loader) for epoch in (0, 1, 0))
    assert first == again != second


class StatefulStream(Stateful, torch.utils.data.IterableDataset):
    pass


@pytest.mark.parametrize("taken", [1, 4])
def test_a_dataset_with_a_state_resumes_as_in_torchdata(taken):
    def rest(loader_class):
        loader, resumed = (loader_class(StatefulStream(), 2, num_workers=2) for _ in range(2))
        list(itertools.islice(loader, taken))
        resumed.load_state_dict(loader.state_dict())
        return [batch[0].tolist() for batch in resumed]

    assert rest(DataLoader) == rest(StatefulDataLoader) != []


def test_enable_leaves_torchdatas_loader_alone_with_a_warning(enabled):
    loader, resumed = (StatefulDataLoader(range(6), 2, num_workers=1) for _ in range(2))
    with pytest.warns(UserWarning, match="StatefulDataLoader has an iterator of its own"):
        next(epoch := iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert plain(resumed) == plain(epoch) == [[2, 3], [4, 5]]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("collate_fn", [None, torch.stack])
def test_tensordicts_are_collated_as_by_torch(collate_fn, workers):
    samples = [TensorDict({"a": torch.rand(3), "inner": {"b": torch.tensor(number)}}, []) for number in range(4)]
    options = {"batch_size": 2, "collate_fn": collate_fn, "num_workers": workers}
    for ours, torchs in zip(
        DataLoader(samples, **options), torch.utils.data.DataLoader(samples, **options), strict=True
    ):
        assert (type(ours), ours.batch_size) == (type(torchs), torchs.batch_size) and (ours == torchs).all()


def test_under_enable_skipping_batches_keeps_the_order_and_the_draws(enabled):
    def seeded():
        return DataLoader(Noisy(), 4, shuffle=True, num_workers=2, seed=1)

    assert plain(accelerate.skip_first_batches(seeded(), 2)) == plain(seeded())[2:]


def test_otherwise_skipping_batches_keeps_the_order_and_the_padding():
    def padded():
        return DataLoader([[7] * length for length in range(1, 9)], 2, shuffle=True, seed=1, pad=True)

    with pytest.warns(UserWarning, match="torch's iterator is driving"):
        assert plain(accelerate.skip_first_batches(padded(), 2)) == plain(padded())[2:]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("epoch", [0, 3])
def test_a_shuffled_hugging_face_stream_resumes_exactly_after_any_batch(epoch, workers):
    def make():
        return DataLoader(rows().shuffle(seed=0, buffer_size=5).map(dict), 2, num_workers=workers)

    loader, whole, states = make(), [], []
    loader.set_epoch(epoch)
    for batch in loader:
        whole += numbers([batch])
        states.append(loader.state_dict())
    for taken, state in enumerate(states, 1):
        (resumed := make()).load_state_dict(state)
        assert numbers(resumed) == whole[taken:], taken


def test_workers_of_another_kind_are_left_to_torch():
    """loky's pickle lambdas, and MONAI's are threads."""
    code = """
        import warnings, torch
        from joblib.externals.loky.backend.context import get_context
        warnings.simplefilter("ignore")
        from monai.data import ThreadDataLoader

        options = {"num_workers": 1, "multiprocessing_context": get_context("loky"), "collate_fn": lambda rows: rows}
        with pytest.warns(UserWarning, match="torch's iterator loads it"):
            print(list(shmstage.torch.DataLoader(range(4), 2, **options)))
        shmstage.torch.enable()
        threaded = ThreadDataLoader(list(torch.arange(4)), batch_size=2, num_workers=2, use_thread_workers=True)
        print([batch.tolist() for batch in threaded])
    """
    assert run_script(code) == "[[0, 1], [2, 3]]\n" * 2


class Transformed:
    def __init__(self, transform, call):
        self.transform, self.call = transform, call

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.call(self.transform, np.full((1, 8, 8), 0.5, np.float32))


@pytest.mark.filterwarnings("ignore")
def test_the_seed_reaches_transforms_that_have_generators_of_their_own(monkeypatch, forking):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    import albumentations
    from monai import transforms

    for make, call in (
        (lambda: transforms.Compose([transforms.RandGaussianNoise(1)]), lambda compose, image: compose(image).numpy()),
        (
            lambda: albumentations.Compose([albumentations.GaussNoise(p=1)]),
            lambda chain, x: chain(image=x[0])["image"],
        ),
    ):
        epochs = [plain(DataLoader(Transformed(make(), call), seed=1, num_workers=count)) for count in (0, 1, 2)]
        assert epochs[0] == epochs[1] == epochs[2] and len(set(map(repr, epochs[0]))) == 4
