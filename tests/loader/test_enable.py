"""enable(), disable() and `shmstage run`, and loaders that are rebuilt as frameworks rebuild them."""

import itertools
import os
import signal
import subprocess
import sys
import warnings

import pytest

import shmstage
from shmstage._cache import run
from tests.helpers import ROOT, finish, shmstage_command, small_shm, start
from tests.loader.datasets import Counting, Cursed, Noisy, plain

torch = pytest.importorskip("torch")
data = torch.utils.data


def loaded_by_us(samples):
    return shmstage.get_worker_info() is not None


def test_enable_reaches_subclasses_and_existing_loaders_and_disable_undoes_it():
    class Theirs(data.DataLoader):
        def __iter__(self):
            yield from super().__iter__()

    options = {"num_workers": 1, "collate_fn": loaded_by_us, "persistent_workers": True}
    loaders, before = [kind(range(1), **options) for kind in (data.DataLoader, Theirs)], dict(vars(data.DataLoader))
    seen = [[list(loader) for loader in loaders]]
    shmstage.torch.enable(), shmstage.torch.enable()
    try:
        assert vars(data.DataLoader).keys() == before.keys() and not hasattr(loaders[0], "state_dict")
        seen.append([list(loader) for loader in loaders])
    finally:
        shmstage.torch.disable(), shmstage.torch.disable()
    seen.append([list(loader) for loader in loaders])
    assert seen == [[[False]] * 2, [[True]] * 2, [[False]] * 2] and dict(vars(data.DataLoader)) == before


def test_a_subclass_with_its_own_iterator_is_left_alone_with_one_warning(enabled):
    class Own(data.DataLoader):
        def _get_iterator(self):
            return iter(["own"])

    with pytest.warns(UserWarning, match="Own has an iterator of its own") as seen:
        assert [list(Own(range(4))) for _ in range(2)] == [["own"]] * 2
    assert len(seen) == 1


def rebuilt(loader):
    """As Accelerate does it."""
    kept = {name: getattr(loader, name) for name in ("dataset", "num_workers", "collate_fn", "multiprocessing_context")}
    if isinstance(loader.dataset, data.IterableDataset):
        return data.DataLoader(**kept, batch_size=loader.batch_size)
    return data.DataLoader(**kept, batch_sampler=loader.batch_sampler)


@pytest.mark.parametrize("sampling", [{"shuffle": True}, {"sampler": data.RandomSampler(range(24))}, {"shard": (1, 2)}])
def test_under_enable_a_rebuilt_loader_has_the_same_order_and_draws(sampling, enabled):
    loader, reference = (shmstage.torch.DataLoader(Noisy(), 4, num_workers=2, seed=1, **sampling) for _ in range(2))
    assert [plain(rebuilt(loader)) for _ in range(2)] == [plain(reference) for _ in range(2)]


def test_under_enable_a_rebuilt_loader_keeps_its_limits(enabled):
    with pytest.raises(shmstage.ResourceExhaustedError, match="memory_limit"):
        list(rebuilt(shmstage.torch.DataLoader(Noisy(), num_workers=1, memory_limit=10)))
    with pytest.raises(shmstage.PeerLostError, match="max_restarts=0"):
        list(rebuilt(shmstage.torch.DataLoader(Cursed("kill"), num_workers=1, max_restarts=0)))


class Ragged(Counting, data.IterableDataset):
    def __iter__(self):
        return ([7] * (number + 1) for number in super().__iter__())


RAGGED = [[7] * length for length in range(1, 9)]


@pytest.mark.parametrize(
    "options",
    [
        {"dataset": RAGGED, "shuffle": True},
        {"dataset": RAGGED, "sampler": data.RandomSampler(RAGGED), "num_workers": 2},
        {"dataset": Ragged(8), "num_workers": 1},
        {"dataset": RAGGED, "num_workers": 1, "multiprocessing_context": "spawn", "epochs": 1},
    ],
)
def test_otherwise_order_and_padding_survive_with_one_warning(options):
    options = {"batch_size": 2, "seed": 1, "pad": True, "padding_values": -1, **options}
    epochs = range(options.pop("epochs", 2))
    theirs = rebuilt(shmstage.torch.DataLoader(**options))
    reference = shmstage.torch.DataLoader(**options | {"multiprocessing_context": None})
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        assert [plain(theirs) for _ in epochs] == [plain(reference) for _ in epochs]
    assert sum("torch's iterator is driving" in str(warning.message) for warning in seen) == 1


def test_a_loader_of_another_dataset_that_borrows_the_collate_fn_takes_only_its_padding():
    training = shmstage.torch.DataLoader(RAGGED, 2, seed=1, pad=True, max_restarts=0)
    validation = shmstage.torch.DataLoader(RAGGED[:2], 2, collate_fn=training.collate_fn)
    assert plain(validation) == [[[7, 0], [7, 7]]] and validation.max_restarts == 3


@pytest.mark.parametrize("how", [["show.py"], ["-m", "show"], ["python", "show.py"]])
def test_run_is_python_with_its_arguments_path_and_exit_code(how, tmp_path):
    code = "import sys; print(__name__, sys.argv, sys.path, {'torch', 'numpy'} & set(sys.modules)); sys.exit(7)"
    (tmp_path / "show.py").write_text(code)
    arguments = ["--help", "-m", "--", "a b"]
    ours = shmstage_command("run", *how, *arguments, cwd=tmp_path)
    theirs = start(sys.executable, *[word for word in how if word != "python"], *arguments, cwd=tmp_path)
    assert ours.communicate(timeout=60) == theirs.communicate(timeout=60) and ours.returncode == 7


def test_run_passes_on_a_signal_and_reports_a_missing_script():
    killed = shmstage_command("run", "-c", "import os; os.kill(os.getpid(), 15)")
    missing = shmstage_command("run", "missing.py")
    assert "missing.py" in missing.communicate(timeout=60)[1]
    assert (killed.wait(60), missing.returncode) == (-signal.SIGTERM, 2)


def test_run_keeps_a_sitecustomize_and_leaves_other_environments_alone(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('mine')")
    (tmp_path / "torch.py").write_text("print('their torch')")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "other"], check=True)
    inner = "import sys, torch; print('shmstage' in sys.modules)"
    outer = f"import subprocess; subprocess.run([{str(tmp_path / 'other/bin/python')!r}, '-c', {inner!r}])"
    environment = os.environ | {"PYTHONPATH": f"{ROOT}:{tmp_path}", "PYTHONUNBUFFERED": "1"}
    lines = finish(shmstage_command("run", "-c", outer, env=environment)).splitlines()
    assert lines == ["mine", "mine", "mine", "their torch", "False"]  # the command, its program, and that one's child


UNCHANGED_PROGRAM = """
import os, pathlib, signal, subprocess, sys, torch

class Images:
    def __len__(self):
        return 256

    def __getitem__(self, index):
        if index == 100 and not (mark := pathlib.Path("died")).exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.full((3, 224, 224), float(index))

def collate(samples):
    return torch.utils.data.default_collate(samples)

if __name__ == "__main__" and sys.argv[1:]:
    batches = list(torch.utils.data.DataLoader(Images(), 64, num_workers=2, collate_fn=collate))
    print(torch.cat(batches)[:, 0, 0, 0].tolist() == list(range(256)))
elif __name__ == "__main__":
    sys.exit(subprocess.call([sys.executable, __file__, "as a rank"]))
"""


def test_under_run_a_descendant_outlives_a_killed_worker_with_a_small_dev_shm(tmp_path):
    (tmp_path / "train.py").write_text(UNCHANGED_PROGRAM)
    out, err = start(*small_shm(), sys.executable, "-m", "shmstage", "run", "train.py", cwd=tmp_path).communicate(
        timeout=60
    )
    assert out == "True\n" and "has been replaced" in err


@pytest.mark.parametrize("module", ["shmstage.torch", "shmstage._torch.rebuilding"])
def test_under_run_our_own_import_may_be_what_imports_torch(module):
    code = f"import {module}, torch; print(type(iter(torch.utils.data.DataLoader([1]))).__module__)"
    assert finish(shmstage_command("run", "-c", code)).startswith("shmstage")


def test_run_takes_a_commands_path_and_gives_it_the_signals_of_a_shell(tmp_path):
    (script := tmp_path / "train.sh").write_text("#!/bin/sh\nwhile :; do echo line; done | head -1\n")
    script.chmod(0o700)
    runs = shmstage_command("run", script), shmstage_command("run", sys.executable, "-c", "print('line')")
    assert list(map(finish, runs)) == ["line\n"] * 2


def test_the_report_counts_the_epochs_of_an_endless_sampler(monkeypatch, enabled):
    from shmstage._torch import report

    class Endless(torch.utils.data.DataLoader):
        def __len__(self):
            return 2

    monkeypatch.setattr(run, "options", run.RunOptions(report=True))
    monkeypatch.setattr(report, "_pid", os.getpid())  # so that nothing is printed at exit
    list(itertools.islice(loader := Endless(range(2), batch_sampler=itertools.repeat([0])), 6))
    assert "Epochs: 3." in report._entry_of(loader).lines()[0]
