"""A hit cannot be told from Pillow's own decode."""

import io
import tarfile
import zipfile
import zlib
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile

from tests.cache.images import MODES, OPTIONS, assert_served_alike, files, given_as, observed, random_image
from tests.cache.photographs import encoded

SETTINGS = st.tuples(
    st.sampled_from(["path", "file", "buffer"]),
    st.sampled_from([None, None, ("L", (8, 8)), ("RGB", (100, 60))]),  # for draft
    st.booleans(),  # LOAD_TRUNCATED_IMAGES
    st.booleans(),  # whether it begins at the last frame
)


def reader(data, path):
    def read(setting):
        kind, draft, loads_truncated, begins_late = setting
        with (
            given_as(kind, data, path) as source,
            mock.patch.object(ImageFile, "LOAD_TRUNCATED_IMAGES", loads_truncated),
        ):
            image = Image.open(source)
            file, frames = image.fp, getattr(image, "n_frames", 1)
            if draft:
                image.draft(*draft)
            image.seek(frames - 1 if begins_late else 0)
            access = image.load()
            seen = [observed(image), type(access), access[0, 0], file.closed or file.tell(), image.fp is None]
            image.putpixel((1, 1), access[0, 0])
            seen.append(observed(image))
            for frame in range(frames):
                image.seek(frame)
                seen.append(observed(image))
            return seen

    return read


@settings(max_examples=250)
@given(files(), st.lists(SETTINGS, min_size=1, max_size=3))
def test_a_hit_is_what_pillow_gives(tmp_path, data, chosen):
    assert_served_alike(reader(data, tmp_path / "image"), chosen)


@pytest.mark.parametrize("format", OPTIONS)
def test_every_whole_file_is_served_however_it_is_given(tmp_path, format):
    for mode in MODES[format]:
        for options in OPTIONS[format]:
            random_image(mode, (200, 150), 0).save(file := io.BytesIO(), format, **options)
            kinds = ["file", "buffer"] + ["path"] * bool(options or format != "TIFF")  # or Pillow may map it
            chosen = [(kind, None, False, False) for kind in kinds]
            assert assert_served_alike(reader(file.getvalue(), tmp_path / "image"), chosen) == 2 * len(kinds) - 1


def test_a_text_after_a_pngs_pixels_is_found():
    chunk, data = b"tEXtafter\0pixels", encoded(0, "PNG")
    data = data[:-12] + (len(chunk) - 4).to_bytes(4, "big") + chunk + zlib.crc32(chunk).to_bytes(4, "big") + data[-12:]
    assert Image.open(io.BytesIO(data)).text == {"after": "pixels"}
    assert assert_served_alike(lambda _: Image.open(io.BytesIO(data)).text, [0]) == 1


def test_a_member_of_an_archive_is_served_but_no_file_of_the_programs_own_class(tmp_path):
    class Counted(io.BytesIO):
        reads = 0

        def read(self, *size):
            self.reads += 1
            return super().read(*size)

    (tmp_path / "a.jpg").write_bytes(encoded(0))
    with zipfile.ZipFile(tmp_path / "zip", "w") as zipped, tarfile.open(tmp_path / "tar", "w") as tarred:
        zipped.write(tmp_path / "a.jpg", "a"), tarred.add(tmp_path / "a.jpg", "a")
    with zipfile.ZipFile(tmp_path / "zip") as zipped, tarfile.open(tmp_path / "tar") as tarred:
        assert assert_served_alike(lambda open: observed(Image.open(open("a"))), [zipped.open, tarred.extractfile]) == 3
    assert assert_served_alike(lambda _: (observed(Image.open(file := Counted(encoded(0)))), file.reads), [0]) == 0
