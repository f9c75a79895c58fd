"""The kernels give Pillow's bytes. tools/compare_kernels runs far more cases of the same kind."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from shmstage import _pixels
from shmstage._adapters import pixels, views, work
from shmstage._adapters.reading import Reading

pytestmark = pytest.mark.skipif(not _pixels.has_kernels(), reason="this processor has no AVX2")
FAST = Reading(fast_images=True)
SIDES = st.one_of(st.integers(1, 12), st.integers(1, 300))
SIZES = st.one_of(
    st.tuples(SIDES, SIDES), st.tuples(st.integers(1, 3), st.integers(1, 30_000)).flatmap(st.permutations)
)


def noise(mode, size, seed):
    """Every third has only black and white, which drives the filters past both ends."""
    array = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], len(mode)), np.uint8)
    return Image.frombytes(mode, tuple(size), (array if seed % 3 else array // 128 * 255).tobytes())


def is_as_in_pillow(image, function, *, flip=None, is_packed=False):
    """Calls a function on an image, in the given one of the layouts that a view can have."""
    source = pixels.read(image.im)
    source = pixels.Pixels.unpacked(source.packed()) if is_packed else source
    deferred = Image.new(image.mode, image.size)
    del deferred._im
    deferred._shmstage_view = views.Held(source)

    def call(image):
        return function(image if flip is None else image.transpose(flip))

    return pixels.are_equal(FAST.call(call, deferred).im, call(image).im)


LAYOUTS = st.fixed_dictionaries({"flip": st.sampled_from([None, 0, 1, 3]), "is_packed": st.booleans()})


@settings(max_examples=400)
@given(st.sampled_from(["RGB", "L"]), SIZES, SIZES, st.integers(1, 3), st.integers(0, 99), LAYOUTS, st.integers(0, 9))
def test_resize(mode, size, new_size, filter, seed, layout, kept_axis):
    new_size = [size[axis] if axis == kept_axis else side for axis, side in enumerate(new_size)]
    if max(size[0], new_size[0]) * max(size[1], new_size[1]) > 1 << 23:
        new_size = new_size[::-1] if min(new_size) <= 3 else [2, 2]
    work.take()
    assert is_as_in_pillow(noise(mode, size, seed), lambda image: image.resize(new_size, filter), **layout)
    assert "Image.resize" in work.take().calls or list(size) == new_size


@pytest.mark.parametrize(("size", "new_size"), [((4000, 3000), (341, 256)), ((60, 40), (3000, 2500))])
def test_resize_of_a_large_image(size, new_size):
    assert is_as_in_pillow(noise("RGB", size, 1), lambda image: image.resize(new_size))


NUMBERS = st.one_of(st.floats(-2, 2), st.integers(-40, 40), st.sampled_from([0.5, 1e30, 1e-300]))


@settings(max_examples=200)
@given(
    st.tuples(SIDES, SIDES),
    st.tuples(*[NUMBERS] * 6),
    st.integers(2, 3),
    st.sampled_from([None, (1, 2, 3), "red"]),
    st.integers(0, 99),
    LAYOUTS,
)
def test_affine_transform(size, matrix, filter, colour, seed, layout):
    def transform(image):
        result = image.transform((40, 30), Image.Transform.AFFINE, matrix, filter, fillcolor=colour)
        return result if colour else result.convert("RGBA")  # or Pillow leaves the padding as it finds it

    work.take()
    assert is_as_in_pillow(noise("RGB", size, seed), transform, **layout) and "Image.transform" in work.take().calls


def test_arrays_that_do_not_fit_are_refused():
    image, floats = np.zeros((4, 4, 4), np.uint8), np.zeros(768, np.float32)
    for call in (
        lambda: _pixels.copy(image, image[:3], 0),
        lambda: _pixels.copy(image[:, :2].copy(), image[:, ::2], 0),
        lambda: _pixels.copy(image[:0], image[:0], 0),
        lambda: _pixels.resize(image, image[..., :1].copy(), 2, False),
        lambda: _pixels.resize(image, image[:3], 4, False),
        lambda: _pixels.transform(image, image[:, ::-1], (1,) * 6, 2, False),
        lambda: _pixels.look_up(floats, image, floats, True),
        lambda: _pixels.to_planes(floats, floats[:3]),
    ):
        with pytest.raises(ValueError):
            call()
