"""The table gives what torchvision's steps do, and is left out wherever the program has added to them."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data
from torchvision import datasets, transforms
from torchvision.transforms import v2

import shmstage
from shmstage._adapters import rows, torchvision_steps, work
from shmstage._adapters.reading import Reading
from shmstage.torch import DataLoader
from tests.cache.images import outcome, random_image
from tests.frameworks.test_torchvision import NORMAL, described, folder  # noqa: F401
from tests.helpers import ROOT, shmstage_command

FAST, IMAGE = Reading(fast_images=True), random_image("RGB", (7, 5), 0)
CHANNELS = st.lists(st.floats(-2, 2), min_size=1, max_size=3)
SETTINGS = st.builds(lambda kind, values: kind(values), st.sampled_from([tuple, np.array, torch.tensor]), CHANNELS)
DTYPES = st.sampled_from([torch.float32] * 4 + [torch.float16, torch.uint8, torch.float64])
LATER = st.one_of(
    st.builds(v2.ToDtype, DTYPES, st.booleans()),
    st.builds(transforms.ConvertImageDtype, DTYPES),
    st.builds(v2.ConvertImageDtype, DTYPES),
    st.builds(transforms.Normalize, SETTINGS, SETTINGS, st.booleans()),
    st.builds(v2.Normalize, CHANNELS, CHANNELS, st.booleans()),
    st.just(v2.ToPureTensor()),
)


def seen(compose, image):
    tensor = compose(image)
    return described(tensor.as_subclass(torch.Tensor).detach()), type(tensor), tensor.requires_grad


@settings(max_examples=300)
@given(
    st.sampled_from([transforms.Compose, v2.Compose]),
    st.sampled_from([transforms.ToTensor(), transforms.PILToTensor(), v2.PILToTensor(), v2.ToImage()]),
    st.lists(LATER, max_size=3),
    st.sampled_from(["RGB", "RGB", "L", "RGBA", "P"]),
    st.tuples(st.integers(1, 40), st.integers(1, 40)),
    st.booleans(),
)
def test_any_run_of_steps_gives_what_torchvision_does(kind, first, later, mode, size, is_flipped):
    compose = kind([transforms.RandomHorizontalFlip(float(is_flipped)), first, *later])
    image = random_image(mode, size, 0)
    assert outcome(FAST.call, seen, compose, image) == outcome(seen, compose, image)


def left_alone(compose):
    """Checks the result, and returns why the table was not used."""
    work.take()
    assert FAST.call(seen, compose, IMAGE) == seen(compose, IMAGE)
    done = work.take()
    assert bool(done.left_alone) != any(" to " in call for call in done.calls)
    return " ".join(done.left_alone)


@pytest.mark.parametrize("module", [transforms, v2])
def test_a_changed_setting_is_noticed(module):
    normalize = module.Normalize([0.5, 0.5, 0.5], [1, 1, 1])
    compose = module.Compose([module.PILToTensor(), module.ConvertImageDtype(torch.float), normalize])
    for normalize.mean[1] in (0.5, 0.25):
        assert not left_alone(compose)
    compose.transforms.pop()
    assert not left_alone(compose)


class Mirrored(transforms.Normalize):
    def forward(self, tensor):
        return super().forward(tensor).flip(2)


def test_a_subclass_a_hook_a_patch_and_an_unknown_release_get_torchvisions_own_code(monkeypatch):
    def compose(last=None):
        return transforms.Compose(
            [transforms.PILToTensor(), last or v2.ToDtype(torch.float), transforms.Normalize(0, 2)]
        )

    assert "Mirrored, which is a subclass" in left_alone(transforms.Compose([transforms.ToTensor(), Mirrored(0, 1)]))
    (hooked := v2.ToDtype(torch.float)).register_forward_hook(lambda step, given, result: result.flip(2))
    (own := v2.ToDtype(torch.float)).forward = lambda tensor: tensor.flip(2).float()
    assert "has a hook" in left_alone(compose(hooked)) and "has a hook" in left_alone(compose(own))
    with torch.nn.modules.module.register_module_forward_hook(lambda step, given, result: result.flip(2) + 1):
        assert "has a hook" in left_alone(compose())
    by_pixel = transforms.Normalize(torch.rand(3, 5, 7), 1)
    assert "unusual setting" in left_alone(transforms.Compose([transforms.ToTensor(), by_pixel]))
    assert not left_alone(compose())
    with monkeypatch.context() as patch:
        patch.setattr(transforms.functional, "normalize", lambda tensor, *_: tensor - tensor.mean())
        assert "patched" in left_alone(compose())
    with monkeypatch.context() as patch:
        patch.setattr(transforms._functional_tensor, "normalize", lambda tensor, **_: tensor - tensor.mean())
        assert "patched" in left_alone(compose())
    with monkeypatch.context() as patch:  # which nothing watches, and which a grey ramp cannot show
        patch.setattr(torch.Tensor, "contiguous", lambda tensor, same=torch.Tensor.contiguous: same(tensor).flip(0))
        assert "patched" in left_alone(transforms.Compose([transforms.ToTensor(), transforms.Normalize(0, 77)]))
    assert not left_alone(compose())
    monkeypatch.setattr(torchvision_steps, "KNOWN_RELEASES", ())
    assert "not a tested release" in left_alone(compose())


class Doubled(datasets.ImageFolder):
    def __getitem__(self, index):
        return 2 * super().__getitem__(index)[0], 0


class Preset:
    def __init__(self, steps):
        self.steps = steps

    def __call__(self, image):
        return self.steps(image)


class DoublingPreset(Preset):
    def __call__(self, image):
        return self.steps(image) * 2


def mixing(root, steps):
    """Its labels read another sample, which must be a tensor."""
    dataset, depth = datasets.ImageFolder(root, steps), []

    def label(_):
        depth.append(1)
        total = float(data.Subset(dataset, [0])[0][0].sum()) if len(depth) == 1 else 0
        return depth.pop() * total

    dataset.target_transform = label
    return dataset


@pytest.mark.parametrize("module", [transforms, v2])
@pytest.mark.parametrize(
    ("make", "options", "is_written_straight"),
    [
        (datasets.ImageFolder, {}, True),
        (lambda *both: data.Subset(datasets.ImageFolder(*both), range(8)), {}, True),
        (mixing, {}, True),
        (lambda root, steps: datasets.ImageFolder(root, Preset(steps)), {}, True),
        (lambda root, steps: datasets.ImageFolder(root, DoublingPreset(steps)), {}, False),
        (lambda root, steps: datasets.ImageFolder(root, Preset(lambda image: -steps(image))), {}, False),
        (Doubled, {}, False),
        (datasets.ImageFolder, {"collate_fn": list}, False),
        (datasets.ImageFolder, {"batch_size": None}, False),
        (datasets.ImageFolder, {"num_workers": 0}, False),
    ],
)
def test_only_what_nothing_else_sees_is_written_straight_into_the_batch(
    folder,  # noqa: F811
    module,
    make,
    options,
    is_written_straight,
    monkeypatch,
    forking,
):
    def epoch(kind):
        steps = [module.RandomResizedCrop(24), module.RandomHorizontalFlip(), module.PILToTensor()]
        dataset = make(
            folder, module.Compose([*steps, module.ConvertImageDtype(torch.float), module.Normalize(**NORMAL)])
        )
        torch.manual_seed(0)
        return described(list(kind(dataset, **{"batch_size": 4, "num_workers": 1} | options)))

    written, write = shmstage.Queue(), rows.Row.write
    monkeypatch.setattr(rows.Row, "write", lambda *both: written.put(1) or write(*both))
    assert epoch(DataLoader) == epoch(data.DataLoader) and bool(written.size()) == is_written_straight


def test_images_of_different_sizes_in_a_batch_fail_as_ever(folder):  # noqa: F811
    with pytest.raises(RuntimeError, match="equal size"):
        list(DataLoader(datasets.ImageFolder(folder, transforms.Compose([transforms.ToTensor()])), 4, num_workers=1))


def test_the_report_and_the_switches_of_run(folder):  # noqa: F811
    script, results = (ROOT / "tools/examples/unchanged_script.py", folder, "--epochs=2"), []
    for options in (["--verify", "--cache=9MB"], ["--no-fast-images"]):
        out, report = shmstage_command("run", "--report", *options, *script).communicate(timeout=100)
        results.append(([line.split()[3] for line in out.splitlines()], report))
    (losses, report), (expected, plain) = results
    assert losses == expected and len(losses) == 2 and "Replaced" not in plain
    assert "ToTensor (18)" in report and "Costliest: " in report and "of memory, and needs" in report
