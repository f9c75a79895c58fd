"""Lightning in one process: resuming from a checkpoint after every step, and rebuilding a loader."""

import multiprocessing

import lightning
import pytest
import torch

import shmstage
from shmstage.torch import DataLoader
from tests.frameworks.training import Samples, Stream
from tests.frameworks.with_lightning import Module, SaveEveryStep, fit, new_trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
# Hundreds of workers would each import Lightning. This replaces the list in conftest.py.
multiprocessing.set_forkserver_preload(["lightning"])

LOADERS = {
    "shuffled": lambda: DataLoader(Samples(), 6, shuffle=True, num_workers=2),
    "no workers": lambda: DataLoader(Samples(), 6, shuffle=True),
    "persistent": lambda: DataLoader(Samples(), 6, shuffle=True, num_workers=1, persistent_workers=True),
    "generator": lambda: DataLoader(Samples(), 6, shuffle=True, generator=torch.Generator().manual_seed(3)),
    "seed": lambda: DataLoader(Samples(), 6, shuffle=True, num_workers=2, seed=4),
    "stream": lambda: DataLoader(Stream(), 6, num_workers=2),
    "stream with no workers": lambda: DataLoader(Stream(), 6),
}


@pytest.mark.parametrize("limit", [None, 3])
@pytest.mark.parametrize("kind", LOADERS)
def test_a_run_resumed_after_any_step_gives_the_rest_of_the_samples(kind, limit, tmp_path):
    options = {"max_epochs": 3, "limit_train_batches": limit}
    whole = fit(LOADERS[kind](), callbacks=[SaveEveryStep(tmp_path)], **options)
    steps_an_epoch = limit or 4
    assert len(whole["indices"]) == 3 * steps_an_epoch
    for step in range(1, 2 * steps_an_epoch + 1):
        rest = fit(LOADERS[kind](), checkpoint=tmp_path / f"{step}.ckpt", seed=step, **options)
        assert rest["indices"] == whole["indices"][step:], step
        if kind == "seed":
            assert rest["weights"] == whole["weights"], step


def test_from_an_epochs_end_a_run_resumes_as_with_torch_and_with_a_seed_exactly(tmp_path):
    """Lightning gives a loader no state from such a checkpoint."""
    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    whole = fit(LOADERS["seed"](), callbacks=[saver], max_epochs=3)
    resuming = {"checkpoint": tmp_path / "epoch=0.ckpt", "seed": 1, "max_epochs": 3}
    assert fit(LOADERS["seed"](), **resuming)["features"] == whole["features"][4:]
    torchs = torch.utils.data.DataLoader(Samples(), 6, shuffle=True, num_workers=2)
    assert fit(LOADERS["shuffled"](), **resuming)["features"] == fit(torchs, **resuming)["features"]


def test_the_batch_size_may_change_between_epochs(tmp_path):
    fit(LOADERS["shuffled"](), callbacks=[SaveEveryStep(tmp_path)], max_epochs=1)
    rest = fit(DataLoader(Samples(), 12, shuffle=True), checkpoint=tmp_path / "4.ckpt")
    assert [len(batch) for batch in rest["indices"]] == [12, 12]


class Subclass(DataLoader):
    def __init__(self, note, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.note = note


class Predictor(lightning.LightningModule):
    """For a prediction, Lightning always rebuilds the loader."""

    def __init__(self, make_loader):
        super().__init__()
        self.make_loader = make_loader

    def predict_dataloader(self):
        return self.make_loader()

    def predict_step(self, batch, _):
        return batch.tolist()


@pytest.mark.parametrize("in_a_hook", [False, True])
@pytest.mark.parametrize("build", [DataLoader, lambda rows, **options: Subclass("mine", dataset=rows, **options)])
def test_a_rebuilt_loader_keeps_its_options(build, in_a_hook):
    def make_loader():
        return build([[1], [2, 2], [3, 3, 3], [4]], batch_size=2, num_workers=1, seed=1, pad=True, padding_values=-1)

    batches = new_trainer().predict(Predictor(make_loader), None if in_a_hook else make_loader())
    assert batches == [[[1, -1], [2, 2]], [[3, 3, 3], [4, -1, -1]]]


class TwoLoaders(Module):
    def training_step(self, batch, _):
        return self.model(**batch["short"])["loss"]


def fit_cycling(checkpoint=None, **options):
    short = DataLoader(torch.utils.data.Subset(Samples(), range(8)), 4, shuffle=True, seed=2)
    module, loaders = TwoLoaders(), {"long": DataLoader(range(20), 4), "short": short}
    new_trainer(max_epochs=3, **options).fit(module, loaders, ckpt_path=checkpoint)
    return module.model.features


def test_a_cycled_loader_has_new_draws_in_each_pass_and_resumes_after_any_step(tmp_path):
    whole = fit_cycling(callbacks=[SaveEveryStep(tmp_path)])
    assert len({repr(sample) for batch in whole for sample in batch}) == 3 * 5 * 4
    for step in range(1, 11):
        assert fit_cycling(tmp_path / f"{step}.ckpt") == whole[step:], step


def test_torchs_loader_resumes_from_our_checkpoint_once_its_entry_is_deleted(tmp_path):
    """This is the step in docs/loader.md."""
    fit(LOADERS["no workers"](), callbacks=[SaveEveryStep(tmp_path)], max_epochs=1)
    checkpoint = torch.load(path := tmp_path / "2.ckpt", weights_only=False)
    del checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]
    torch.save(checkpoint, path)
    assert len(fit(torch.utils.data.DataLoader(Samples(), 6), checkpoint=path)["indices"]) == 6


def test_a_release_of_lightning_without_what_we_read_is_refused_by_name(monkeypatch):
    monkeypatch.delattr(lightning.pytorch.loops.fit_loop, "_FitLoop")
    with pytest.raises(RuntimeError) as raised:  # by Lightning's teardown, after any error in iter()
        fit(LOADERS["seed"]())
    ours = raised.value.__context__
    assert isinstance(ours, shmstage.InvalidArgumentError) and "Lightning has no loops.fit_loop._FitLoop" in str(ours)


def test_a_state_that_is_taken_after_fit_leaves_out_the_batch_that_was_read_ahead():
    loader, resumed = LOADERS["stream"](), LOADERS["stream"]()
    trained = fit(loader, max_steps=2)["indices"]
    resumed.load_state_dict(loader.state_dict())
    assert trained + [batch["index"].tolist() for batch in resumed] == fit(LOADERS["stream"](), max_epochs=1)["indices"]
