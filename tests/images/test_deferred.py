"""A deferred image behaves as an ordinary one, and outside a read Pillow is as it was."""

import copy
import io
import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFile, ImageFilter, ImageOps

import shmstage
from shmstage import CachedDataset, DataLossError, Loader, _pixels
from shmstage._adapters import pillow_images, pixels, views
from shmstage._adapters.reading import Reading
from tests.cache.images import files, given_as, observed, outcome, random_image
from tests.cache.photographs import encoded
from tests.helpers import run_script
from tests.loader.test_inherited import Calls

needs_kernels = pytest.mark.skipif(not _pixels.has_kernels(), reason="this processor has no AVX2")


def write_through_access(image):
    access = image.load()
    result = image.copy()
    access[0, 0] = access[image.width - 1, 0]
    return result


def small(image, a, b):
    return max(image.width * a // 9, 1), max(image.height * b // 9, 1)


STEPS = {
    "convert": lambda image, a, b: image.convert(image.mode),
    "convert to another": lambda image, a, b: image.convert(["RGB", "L", "RGBA", "HSV"][a % 4]),
    "copy": lambda image, a, b: [Image.Image.copy, copy.copy, copy.deepcopy][a % 3](image),
    "pickle": lambda image, a, b: pickle.loads(pickle.dumps(image)),
    "crop": lambda image, a, b: image.crop((a % 3, b % 3, *small(image, a, b))),
    "crop past the edge": lambda image, a, b: image.crop((a - 4.5, -b, image.width, image.height + 0.6)),
    "transpose": lambda image, a, b: image.transpose(a % 8),
    "resize": lambda image, a, b: image.resize(small(image, a, b), (a + b) % 7),
    "resize as before": lambda image, a, b: image.resize((20, 16), 2),
    "resize a box": lambda image, a, b: image.resize(np.array([a, 7]), box=(0, 0, *small(image, a, b))),
    "resize with a gap": lambda image, a, b: image.resize((9, 7), reducing_gap=a / 3),
    "thumbnail": lambda image, a, b: image.thumbnail(small(image, a, b)),
    "rotate": lambda image, a, b: image.rotate(10 * a, 2 + b % 2, fillcolor=0),
    "orient": lambda image, a, b: ImageOps.exif_transpose(image),
    "blur": lambda image, a, b: image.filter(ImageFilter.BLUR),
    "array": lambda image, a, b: Image.fromarray(np.asarray(image)),
    "paste": lambda image, a, b: image.paste(image.crop((0, 0, 3, 3)), (a, b)),
    "draw": lambda image, a, b: ImageDraw.Draw(image).line((0, 0, a, b), 1),
    "put alpha": lambda image, a, b: image.putalpha(a),
    "access": lambda image, a, b: write_through_access(image),
    "note": lambda image, a, b: image.info.update(note=a),
    "close": lambda image, a, b: image.close(),
}
CHAINS = st.lists(
    st.tuples(
        st.sampled_from(["convert", "crop", "transpose", "resize as before"]) | st.sampled_from(list(STEPS)),
        st.sampled_from([-1, -1, 0, -2]),  # which of the images so far it is called on
        st.integers(0, 10),
        st.integers(0, 10),
    ),
    min_size=1,
    max_size=6,
)


def without_padding(image):
    """Some of Pillow's own steps leave the padding as they find it in memory."""
    return *(seen := observed(image))[:3], image.tobytes(), *seen[4:]


def run_chain(data, path, chain):
    with given_as("file", data, path) as file:
        images, notes = [Image.open(file)], []
        for name, which, a, b in chain:
            result, warned = outcome(STEPS[name], images[max(which, -len(images))], a, b)
            (images if isinstance(result, Image.Image) else notes).append(result)
            notes.append(warned)
        notes.append(outcome(lambda: images[0].tile and images[0].load() and None))
    return images, notes


@settings(max_examples=300)
@given(files(("JPEG", "PNG"), modes=("RGB", "L")) | files(), st.lists(CHAINS, min_size=1, max_size=2), st.booleans())
def test_any_chain_of_calls_gives_what_pillow_does(tmp_path, data, chains, verify):
    def seen(reading, chain):
        result, _ = outcome(reading.call, run_chain, data, tmp_path / "image", chain)
        images, notes = result if isinstance(result[0], list) else ([], result)
        return [outcome(without_padding, image) for image in images], notes  # after the read

    store = CachedDataset([], 0)._store
    for chain in chains * 2:
        expected = seen(Reading(), chain)
        assert seen(Reading(None, True, verify), chain) == expected
        assert seen(Reading(store, True, verify), chain) == expected


def test_a_crop_and_a_flip_of_a_decoded_file_are_deferred_and_have_pillows_padding():
    def steps():
        return Image.open(io.BytesIO(encoded(0))).convert("RGB").crop((1, 2, 60, 61)).transpose(0)

    image = Reading(fast_images=True).call(steps)
    assert type(image) is Image.Image and "_im" not in vars(image)
    assert image == steps() and pixels.are_equal(image.im, steps().im)


def test_a_small_crop_does_not_keep_a_large_image_alive():
    random_image("RGB", (1000, 1000), 0).save(file := io.BytesIO(), "JPEG")
    tracemalloc.start()
    try:
        crops = Reading(fast_images=True).call(lambda: [Image.open(file).crop((0, 0, 9, 9)) for _ in range(3)])
        assert len(crops) == 3 and tracemalloc.get_traced_memory()[0] < 2_000_000
    finally:
        tracemalloc.stop()


def epoch(dataset, **options):
    loader = Loader(dataset, None, **options)
    return [np.asarray(sample).tobytes() for sample in loader], loader.stats()


def resized(index, size=(20, 16)):
    return np.array(Image.open(io.BytesIO(encoded(index))).convert("RGB").resize(size))


def test_a_resize_is_kept_in_place_of_the_decode_until_something_else_is_wanted():
    sizes = [(20, 16)]
    cache = CachedDataset(dataset := Calls(lambda index: resized(index, sizes[0]), 4), 0)
    for size, hits, kept in (
        ((20, 16), 0, 20 * 16),
        ((20, 16), 4, 20 * 16),
        ((9, 9), 0, 64 * 64),
        ((7, 7), 4, 64 * 64),
    ):
        sizes[0] = size
        found, stats = epoch(cache)
        assert found == epoch(dataset, fast_images=False)[0] and (stats.cache_hits, stats.cache_misses) == (
            hits,
            4 - hits,
        )
        assert 0 < stats.cache_bytes - 4 * 3 * kept < 400


def test_a_reader_without_the_image_path_passes_over_a_kept_resize():
    expected, _ = epoch(cache := CachedDataset(Calls(resized, 2), 0))
    assert [epoch(cache, fast_images=False)[0] for _ in range(2)] == [expected] * 2 and cache.stats().hits == 2


@needs_kernels
@pytest.mark.parametrize("workers", [0, 1])
def test_stats_say_what_was_replaced_and_what_costs_most(workers):
    stats = epoch(Calls(resized, 4), num_workers=workers)[1]
    assert stats.replaced["Image.resize"] == 4 and "Image.resize (4)" in str(stats) and "decoding (" in str(stats)
    assert not epoch(Calls(resized, 4), num_workers=workers, fast_images=False)[1].replaced


def test_a_bad_file_raises_inside_the_datasets_try():
    def load(_):
        image = Image.open(io.BytesIO(encoded(0)[:-999]))
        try:
            return image.convert("RGB")
        except OSError as error:
            return str(error)

    assert list(Loader(Calls(load, 1), None)) == [load(0)]


def test_a_large_crop_still_warns(monkeypatch):
    image = random_image("RGB", (200, 200), 0)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 30_000)
    with pytest.warns(Image.DecompressionBombWarning):
        Reading(fast_images=True).call(lambda: image.crop((0, 0, 199, 199)))


def test_the_programs_own_load_and_resize_and_subclass_are_not_skipped(monkeypatch):
    class Negative(Image.Image):
        def _new(self, core):
            return ImageOps.invert(super()._new(core))

    def negative(_):
        (image := random_image("RGB", (9, 9), 0)).__class__ = Negative
        return np.array(image.resize((5, 5)))

    def load(image, load=ImageFile.ImageFile.load):
        if image.tile and load(image):
            image.im = image.im.transpose(0)
        return load(image)

    found, stats = epoch(Calls(negative, 1))
    assert found == [negative(0).tobytes()] and "Negative, which is a subclass" in str(stats)
    monkeypatch.setattr(ImageFile.ImageFile, "load", load)
    monkeypatch.setattr(Image.Image, "resize", lambda image, size, resize=Image.Image.resize: resize(image, size, 0))
    cache = CachedDataset(Calls(resized, 1), 0)
    assert epoch(cache)[0] == epoch(cache)[0] == [resized(0).tobytes()]


def test_an_unknown_release_gets_pillows_own_code(monkeypatch):
    monkeypatch.setattr(pillow_images, "KNOWN_RELEASES", ())
    found, stats = epoch(Calls(resized, 1))
    assert found == [resized(0).tobytes()] and not stats.replaced and "is not a tested release" in str(stats)


@pytest.fixture
def wrong_kernel(monkeypatch):
    views.has_kernels()
    monkeypatch.setattr(_pixels, "resize", lambda target, *_: target.fill(7))
    yield
    views._why_no_kernels.cache_clear()


@needs_kernels
def test_so_does_a_kernel_that_fails_its_comparison_at_the_start(wrong_kernel):
    views._why_no_kernels.cache_clear()
    found, stats = epoch(Calls(resized, 1))
    assert found == [resized(0).tobytes()] and "Image.resize" not in stats.replaced and "ours differ" in str(stats)


@needs_kernels
@pytest.mark.parametrize("workers", [0, 1])
def test_verify_raises_at_a_difference_though_the_dataset_catches_it(wrong_kernel, monkeypatch, workers, forking):
    monkeypatch.setattr(shmstage._cache.run, "options", shmstage._cache.run.RunOptions(verify=True))
    with pytest.raises(DataLossError, match=r"Image.resize\(\(20, 16\)"):
        list(Loader(Calls(lambda index: outcome(resized, index) and 0, 2), 2, num_workers=workers, max_errors=9))


@pytest.mark.parametrize("fast_images", [False, True])
def test_verify_finds_a_wrong_entry(fast_images, monkeypatch):
    store, packed = CachedDataset([], 0)._store, pixels.Pixels.packed

    def read(verify):
        return Reading(store, fast_images, verify).call(lambda: Image.open(io.BytesIO(encoded(0))).copy().tobytes())

    with monkeypatch.context() as patch:
        patch.setattr(pixels.Pixels, "packed", lambda self: [packed(self)[0] * 0, packed(self)[1]])
        read(False)
    with pytest.raises(DataLossError, match=r"Image\.load"):
        read(True)


def test_outside_a_read_pillow_is_as_it_was_and_nothing_imports_it():
    code = """
        assert list(shmstage.Loader(range(2), None)) == [0, 1]
        assert not {"PIL", "cv2", "torch", "torchvision"} & sys.modules.keys()
        from PIL import Image, ImageFile
        from tests.images.test_deferred import Calls, resized
        for_deferred_images = dict.fromkeys(["_im", "im", "close"])  # which outlive a read
        def methods(): return [vars(kind).copy() | for_deferred_images for kind in (Image.Image, ImageFile.ImageFile)]
        before = methods()
        for _ in shmstage.Loader(Calls(resized, 2), None):
            assert methods() == before
    """
    run_script(code)


@pytest.mark.parametrize("shrink", [lambda image: image.thumbnail((9, 9)), lambda image: image.close()])
def test_an_image_that_gets_another_core_lets_go_of_its_pixels(shrink):
    random_image("RGB", (1000, 1000), 0).save(file := io.BytesIO(), "JPEG")

    def steps():
        shrink(image := Image.open(io.BytesIO(file.getvalue())).convert("RGB"))
        return image

    tracemalloc.start()
    try:
        images = Reading(fast_images=True).call(lambda: [steps() for _ in range(3)])
        assert len(images) == 3 and tracemalloc.get_traced_memory()[0] < 2_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("size", [np.array((224, 224), np.uint16), np.array((224, 224), np.uint8), (True, True)])
def test_a_size_may_be_of_any_type_of_integer(size):
    def steps():
        return random_image("RGB", (100, 400), 0).resize(size, 2).tobytes()

    assert outcome(Reading(fast_images=True).call, steps) == outcome(steps)


def test_a_damaged_file_that_is_decoded_after_a_kept_resize_has_pillows_pixels():
    """What libjpeg makes of damage depends on where Pillow's reads of 64 KiB end."""
    random_image("RGB", (400, 300), 0).save(file := io.BytesIO(), "JPEG", quality=95)
    reading = Reading(CachedDataset([], 0)._store, True)
    for start in range(65079, 65500, 40):
        (data := bytearray(file.getvalue()))[start : start + 16] = b"\xff\xff\x00\x01" * 4

        def steps(size, data=bytes(data)):
            return Image.open(io.BytesIO(data)).resize(size).tobytes()

        for size in ((32, 32), (200, 200), (32, 32)):
            assert reading.call(steps, size) == steps(size)
