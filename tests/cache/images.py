"""Image files of every kind, and all that a caller can observe of an image."""

import contextlib
import io
import warnings

import numpy as np
from hypothesis import strategies as st
from PIL import Image

from shmstage import CachedDataset
from tests.loader.test_inherited import Calls

MODES = {
    "JPEG": ["L", "RGB", "CMYK"],
    "MPO": ["RGB"],
    "PNG": ["1", "L", "LA", "P", "RGB", "RGBA", "I;16"],
    "TIFF": ["1", "L", "P", "RGB", "RGBA", "CMYK", "I;16", "I;16B", "I", "F"],
    "WEBP": ["RGB", "RGBA"],
    "GIF": ["P"],
    "BMP": ["RGB"],
}
OPTIONS = {
    "JPEG": [{}, {"progressive": True}, {"quality": 100, "subsampling": 0}],
    "PNG": [{}, {"compress_level": 0}],
    "TIFF": [{}, {"compression": "tiff_lzw"}, {"compression": "packbits", "description": "a slide"}],
    "WEBP": [{"method": 0}, {"lossless": True, "method": 0}],
}
ORIENTATION = 274


def random_image(mode, size, seed):
    generator = np.random.default_rng(seed)
    image = Image.frombytes(mode, size, generator.bytes(len(Image.new(mode, size).tobytes())))
    if mode == "P":
        image.putpalette(generator.bytes(1024), "RGBA")
    return image


@st.composite
def files(draw, formats=tuple(MODES), harms=("cut", "damaged"), modes=None):
    """A file's bytes. It may be rotated, animated, cut short or damaged."""
    format, size = draw(st.sampled_from(formats)), draw(st.sampled_from([(64, 48), (33, 70), (200, 150), (5, 4)]))
    mode, options = (
        draw(st.sampled_from(modes or MODES[format])),
        dict(draw(st.sampled_from(OPTIONS.get(format, [{}])))),
    )
    if format not in ("GIF", "BMP") and (orientation := draw(st.sampled_from([None, 3, 6]))):
        (exif := Image.Exif())[ORIENTATION] = orientation
        options["exif"] = exif
    if format not in ("JPEG", "BMP") and mode in ("RGB", "RGBA") and draw(st.booleans()):
        options |= {"save_all": True, "append_images": [random_image(mode, size, 99)]}
    random_image(mode, size, draw(st.integers(0, 3))).save(file := io.BytesIO(), format, **options)
    data, fate = bytearray(file.getvalue()), draw(st.sampled_from(["whole"] * 4 + [*harms]))
    if fate == "damaged":
        data[len(data) // 2] ^= 0xFF
    return bytes(data[: len(data) * 2 // 3] if fate == "cut" else data)


def observed(image):
    """An image's state, including the padding of its pixels."""
    palette = image.palette and (image.palette.mode, image.getpalette(None))
    pixels = image.tobytes("raw", "RGBX") if image.mode == "RGB" else image.tobytes()
    state = type(image), image.mode, image.size, pixels, palette, repr(image.info), image.readonly, image.format
    return *state, repr(dict(image.getexif())), getattr(image, "tile", None), image.tell()


def outcome(function, *arguments):
    """What a call returns or raises, and its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", ResourceWarning)  # which come whenever a file is collected
        try:
            result = function(*arguments)
        except Exception as error:
            result = type(error), str(error).partition(" <")[0]  # without the address of a file object
    return result, [(each.category, str(each.message)) for each in caught]


@contextlib.contextmanager
def given_as(kind, data, path):
    path.write_bytes(data)
    with open(path, "rb") as file:
        yield {"path": path, "text": str(path), "file": file, "buffer": io.BytesIO(data)}[kind]


def assert_served_alike(read, settings):
    """Reads with each of these settings in turn, twice, through one cache and without it. It returns the hits."""
    cache = CachedDataset(Calls(lambda index: outcome(read, settings[index]), len(settings)), 0)
    for index in [*range(len(settings))] * 2:
        assert cache[index] == outcome(read, settings[index])
    return cache.stats().hits
