"""A hit cannot be told from a decode by OpenCV, soundfile or torchvision."""

import io
import pickle

import cv2
import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.io import decode_image, decode_jpeg

from shmstage import CachedDataset
from tests.cache.images import assert_served_alike, files, given_as, random_image
from tests.cache.photographs import encoded
from tests.loader.test_inherited import Calls

FLAGS = [None, cv2.IMREAD_UNCHANGED, cv2.IMREAD_GRAYSCALE, cv2.IMREAD_REDUCED_COLOR_2, cv2.IMREAD_COLOR_RGB]
FLAGS += [cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION, cv2.IMREAD_ANYDEPTH]


def seen_and_spoilt(array):
    if array is None:
        return None
    seen = type(array), array.dtype, array.shape, array.strides, array.flags.writeable, array.tobytes()
    array[...] = 0
    return seen


def with_opencv(data, path):
    def read(setting):
        kind, flags = setting
        with given_as(kind, data, path) as source:
            if kind == "buffer":
                return seen_and_spoilt(cv2.imdecode(np.frombuffer(data, np.uint8), flags or 1))
            return seen_and_spoilt(cv2.imread(source) if flags is None else cv2.imread(source, flags=flags))

    return read


@given(
    files(),
    st.lists(st.tuples(st.sampled_from(["path", "text", "buffer"]), st.sampled_from(FLAGS)), min_size=1, max_size=3),
)
def test_a_hit_is_what_opencv_gives(tmp_path, data, chosen):
    assert_served_alike(with_opencv(data, tmp_path / "image"), chosen)


def test_opencv_is_served_but_not_a_cut_file_nor_the_programs_own_imread(tmp_path, monkeypatch):
    chosen = [("text", None), ("buffer", None)]
    assert assert_served_alike(with_opencv(encoded(0), tmp_path / "a"), chosen) == 2
    assert assert_served_alike(with_opencv(encoded(0)[:-99], tmp_path / "a"), chosen) == 0
    assert assert_served_alike(cv2.imread, [str(tmp_path / "missing"), str(tmp_path), 3]) == 0
    monkeypatch.setattr(cv2, "imread", lambda path, imread=cv2.imread: imread(path)[::2])
    assert assert_served_alike(with_opencv(encoded(0), tmp_path / "a"), chosen[:1]) == 0


def test_a_decoder_that_a_dataset_has_stored_pickles_as_the_librarys():
    stored = CachedDataset(Calls(lambda _: (cv2.imread, soundfile.read), 1), 0)[0]
    assert pickle.loads(pickle.dumps(stored)) == (cv2.imread, soundfile.read) != stored


def with_torchvision(data, path):
    def read(setting):
        kind, mode, rotates = setting
        with given_as(kind, data, path) as source:
            source = torch.frombuffer(bytearray(data), dtype=torch.uint8) if kind == "buffer" else source
            image = decode_image(source, mode, rotates)
        storage = image.storage_offset(), image.untyped_storage().nbytes(), image.untyped_storage().resizable()
        return type(image), image.stride(), storage, seen_and_spoilt(image.numpy())

    return read


@given(
    files(("JPEG", "WEBP")) | files(("PNG", "GIF"), harms=()),  # torchvision itself crashes on some damaged PNGs
    st.lists(
        st.tuples(st.sampled_from(["path", "buffer"]), st.sampled_from(["UNCHANGED", "GRAY", "RGB"]), st.booleans()),
        min_size=1,
        max_size=3,
    ),
)
def test_a_hit_is_what_torchvision_gives(tmp_path, data, chosen):
    assert_served_alike(with_torchvision(data, tmp_path / "image"), chosen)


def test_torchvision_is_served():
    file = torch.frombuffer(bytearray(encoded(0)), dtype=torch.uint8)
    assert assert_served_alike(lambda decode: decode(file).tolist(), [decode_image, decode_jpeg]) == 2


@pytest.mark.parametrize(("mode", "hits"), [("RGB", 1), ("GRAY", 0), ("GRAY_ALPHA", 0)])
def test_a_webp_that_torchvision_warns_about_is_decoded_each_time(tmp_path, mode, hits):
    random_image("RGB", (64, 48), 0).save(file := io.BytesIO(), "WEBP")
    assert assert_served_alike(with_torchvision(file.getvalue(), tmp_path / "a"), [("path", mode, False)]) == hits


def with_soundfile(data, path):
    def read(setting):
        kind, options = setting
        with given_as(kind, data, path) as source:
            wave, rate = soundfile.read(source, **options)
            return seen_and_spoilt(wave), type(rate), rate, kind == "path" or source.closed or source.tell()

    return read


def recording(format, channels, frames):
    soundfile.write(
        file := io.BytesIO(), np.random.default_rng(0).normal(0, 0.1, (frames, channels)), 16_000, format=format
    )
    return file.getvalue()


READS = [
    {},
    {"dtype": "float32"},
    {"dtype": "int16", "always_2d": True},
    {"start": 9},
    {"frames": 3000},
    {"dtype": "u1"},
]


@given(
    st.builds(recording, st.sampled_from(["WAV", "FLAC", "OGG", "MP3"]), st.integers(1, 2), st.sampled_from([5000, 9])),
    st.sampled_from([None, None, -999]),
    st.lists(st.tuples(st.sampled_from(["path", "file", "buffer"]), st.sampled_from(READS)), min_size=1, max_size=3),
)
def test_a_hit_is_what_soundfile_gives(tmp_path, data, end, chosen):
    assert_served_alike(with_soundfile(data[:end], tmp_path / "sound"), chosen)


@pytest.mark.parametrize(("options", "hits"), [({}, 4), ({"start": 0}, 4), ({"start": 9}, 0)])
def test_soundfile_is_served_for_whole_recordings(tmp_path, options, hits):
    chosen = [(kind, options) for kind in ("path", "file", "buffer")]
    assert assert_served_alike(with_soundfile(recording("FLAC", 1, 5000), tmp_path / "sound"), chosen) == hits
