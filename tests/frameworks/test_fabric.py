"""Lightning Fabric in one process, which tells the sampler its own count of passes."""

import lightning
import pytest
import torch

from shmstage.torch import DataLoader
from tests.frameworks.test_lightning import LOADERS
from tests.frameworks.training import Samples, seed_everything

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def set_up(loader):
    return lightning.Fabric(accelerator="cpu", devices=1).setup_dataloaders(loader)


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_epochs_equal_those_of_torchs_loader(workers):
    def epochs(kind):
        seed_everything(0)
        wrapped = set_up(kind(Samples(), 6, shuffle=True, **workers))
        return [batch["features"].tolist() for _ in range(3) for batch in wrapped]

    assert epochs(DataLoader) == epochs(torch.utils.data.DataLoader)


def distributed():
    return DataLoader(Samples(), 3, sampler=torch.utils.data.DistributedSampler(Samples(), 2, 1))


@pytest.mark.parametrize("make", [LOADERS["seed"], LOADERS["generator"], distributed])
def test_a_run_resumed_after_any_step_or_epoch_goes_on_with_the_epochs_that_follow(make):
    wrapped, whole, saved = set_up(loader := make()), [], []
    for epoch in range(3):
        for batch in wrapped:
            whole.append(batch["index"].tolist())
            saved.append((epoch, len(whole), loader.state_dict()))
        saved.append((epoch + 1, len(whole), loader.state_dict()))
    for epoch, step, state in saved:
        wrapped = set_up(loader := make())
        loader.load_state_dict(state)
        assert [batch["index"].tolist() for _ in range(epoch, 3) for batch in wrapped] == whole[step:], (epoch, step)
