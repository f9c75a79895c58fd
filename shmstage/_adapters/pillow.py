"""Pillow's JPEG, PNG, TIFF and WebP decoders from the cache.

Pillow's own `load` always runs, so it reads the file, finds trailing tags, closes and warns as ever. Only the decoders
that it asks for are replaced: on a miss by ones that record, and on a hit by ones that take as many bytes and then
give the kept pixels.
"""

from __future__ import annotations

import contextvars
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from shmstage._adapters import files, pixels, work
from shmstage._adapters import hooks as all_hooks
from shmstage._adapters.hooks import Hook
from shmstage._adapters.pixels import Pixels
from shmstage._adapters.reading import FEWEST_PIXELS, Store, current, digest_of, key_of_file, served
from shmstage._containers.internals import Arrays

KNOWN_MAJOR_RELEASES = (11, 12, 13)
_CLASSES = ("JpegImageFile", "MpoImageFile", "PngImageFile", "TiffImageFile")
_CODECS = {"jpeg", "zip", "raw", "libtiff"}
_loading: contextvars.ContextVar[Decoders | None] = contextvars.ContextVar("loading", default=None)


def _is_known_release() -> bool:
    return pixels.release()[0] in KNOWN_MAJOR_RELEASES


@functools.cache
def _build() -> bytes:
    core = sys.modules["PIL.Image"].core
    libraries = ("jpeglib_version", "libjpeg_turbo_version", "HAVE_MOZJPEG", "zlib_version", "libtiff_version")
    return digest_of(sys.modules["PIL"].__version__.encode(), [getattr(core, name, None) for name in libraries])


class Decoders:
    """The decoders of one call of `load`, one for each tile."""

    def __init__(self, image: Any) -> None:
        self.image, self._arguments = image, {id(tile[3]) for tile in image.tile}

    def is_for_a_tile(self, args: tuple[Any, ...]) -> bool:
        """Whether these arguments of `_getdecoder` are the image's, and not those of other code that `load` calls."""
        return len(args) == 4 and (id(args[2]) in self._arguments or args[1] == "libtiff" == self.image.tile[0][0])

    def next(self, make_real: Callable[[], Any]) -> Any:
        return make_real()

    def run(self, load: Callable[[Any], Any]) -> Any:
        token = _loading.set(self)
        try:
            with all_hooks.IMAGES:
                return load(self.image)
        finally:
            _loading.reset(token)
            self.image = None  # which may come to hold this object


class Recording(Decoders):
    """Pillow's decoders, with a record of what they do.

    Attributes:
        record: For each, how many bytes it was given and its last status.
        core: The image that they have written to, before `load` turns it by a TIFF's orientation.
    """

    def __init__(self, image: Any, data: bytes) -> None:
        super().__init__(image)
        self.record: list[tuple[int, int]] = []
        self.core: Any = None
        self._data, self._made, self._tiles, self._is_unchanged = data, 0, len(image.tile), False

    def next(self, make_real: Callable[[], Any]) -> Any:
        self._made += 1
        return _RecordedDecoder(self, make_real())

    def note_end(self, given: int, status: int) -> None:
        self.record.append((given, status))
        if len(self.record) == self._tiles:  # the file is still open
            self._is_unchanged = files.contents(self.image.fp) == self._data

    def is_to_be_kept(self) -> bool:
        """Whether each decoder came to its end with no error, and read the bytes that the key was made of."""
        return self._is_unchanged and self._made == len(self.record) and all(status >= 0 for _, status in self.record)


class _RecordedDecoder:
    def __init__(self, recording: Recording, decoder: Any) -> None:
        self._recording, self._decoder, self._taken = recording, decoder, 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._decoder, name)

    def setimage(self, core: Any, extents: Any) -> None:
        self._recording.core = core
        self._decoder.setimage(core, extents)

    def decode(self, data: bytes) -> tuple[int, int]:
        taken, status = self._decoder.decode(data)
        if taken < 0:
            # libtiff is called once, with the bytes or with a descriptor.
            is_libtiff = getattr(self._recording.image, "use_load_libtiff", False)
            self._recording.note_end(0 if is_libtiff else self._taken + len(data), status)
        self._taken += taken
        return taken, status


class Replay(Decoders):
    """Stand-ins for the decoders that were recorded. With no pixels they leave the image as it is."""

    pulls_fd = False

    def __init__(self, image: Any, record: Any, kept: Pixels | None) -> None:
        super().__init__(image)
        self._record, self._kept = iter(record.tolist()), kept
        self._given: list[bytes] = []

    def next(self, make_real: Callable[[], Any]) -> Any:
        (self._left, self._status), self._make_real = next(self._record), make_real
        return self

    def setimage(self, core: Any, extents: Any) -> None:
        self._extents = extents
        if self._kept:
            pixels.write(core, self._kept)
            self._kept = None

    def decode(self, data: bytes) -> tuple[int, int]:
        self._left -= len(data)
        self._given.append(data)
        return (len(data), 0) if self._left > 0 else (-1, self._status)

    def cleanup(self) -> None:
        pass

    def decode_into(self, core: Any) -> None:
        """Decodes an image of one tile after all, from the bytes that `load` gave. It has been decoded well before."""
        decoder = self._make_real()
        try:
            decoder.setimage(core, self._extents)
            rest = b""
            for piece in self._given:  # as `load` feeds them, since what libjpeg makes of damage depends on that
                taken, _ = decoder.decode(rest := rest + piece)
                if taken < 0:
                    break
                rest = rest[taken:]
        finally:
            decoder.cleanup()


def _is_mapped(image: Any) -> bool:
    """Whether Pillow may map this file in place of decoding it."""
    codec, _, _, arguments = image.tile[0]
    is_one_piece = image.filename and len(image.tile) == 1 and codec == "raw"
    return bool(is_one_piece) and image.mode in sys.modules["PIL.Image"]._MAPMODES and arguments[0] == image.mode


def file_of(image: Any) -> tuple[bytes, bytes] | None:
    """The bytes and the key of an image that is yet to be loaded, or None if it is not for the cache."""
    kind, area = type(image), image.width * image.height
    if kind.__name__ not in _CLASSES or not kind.__module__.startswith("PIL.") or area < FEWEST_PIXELS:
        return None
    is_first_frame = image._im is None and not image.tell() and not (image.format == "PNG" and image.is_animated)
    if not is_first_frame or not _CODECS.issuperset(tile[0] for tile in image.tile) or _is_mapped(image):
        return None
    # Hashing a much larger file, such as a TIFF of many pages, would cost more than decoding its first.
    if not (data := files.contents(image.fp, min(8 * area + (1 << 20), files.LARGEST))):
        return None
    state = kind.__name__, image.mode, image.size, image.tile, image.decoderconfig, image.info.get("interlace")
    settings = sys.modules["PIL.ImageFile"].LOAD_TRUNCATED_IMAGES, image.decodermaxblock
    return data, key_of_file(data, _build(), state, settings)


def is_resized(arrays: Arrays) -> bool:
    """Whether an entry has a resize of its file. Its last array then has the size and the filter."""
    return len(arrays) > 3


def _load(store: Store, image: Any, load: Callable[[Any], Any]) -> Any:
    if not (file := file_of(image)):
        store.count(0, 1)
        return Decoders(image).run(load)
    recording = Recording(image, file[0])

    def pack(_: Any) -> Any:
        return recording.is_to_be_kept() and [np.array(recording.record), *pixels.read_packed(recording.core)]

    def unpack(arrays: Arrays) -> Any:
        return Replay(image, arrays[0], Pixels.unpacked(arrays[1:])).run(load)

    return served(
        store,
        "Image.load",
        file[1],
        lambda: recording.run(load),
        pack,
        unpack,
        copy=False,
        is_usable=lambda arrays: not is_resized(arrays),
    )


def _wrap_load(original: Any) -> Any:
    @functools.wraps(original)
    def load(image: Any) -> Any:
        reading = current.get()
        if not image.tile or not (reading.store or reading.fast_images):
            return original(image)
        if (outer := _loading.get()) and outer.image is image:
            return original(image)
        start = work.clock()
        try:
            if not reading.store or image.format == "WEBP":  # which has been decoded by now
                return original(image)
            if not _is_known_release():
                work.leave_alone(f"Pillow {sys.modules['PIL'].__version__}, which is not a tested release")
                return original(image)
            return _load(reading.store, image, original)
        finally:
            work.charge(work.DECODING, start)

    return load


def _wrap_getdecoder(original: Any) -> Any:
    @functools.wraps(original)
    def getdecoder(*args: Any, **kwargs: Any) -> Any:
        if (decoders := _loading.get()) and decoders.image.tile and decoders.is_for_a_tile(args):
            token = _loading.set(None)  # in case the program has wrapped an earlier copy of this hook
            try:
                return decoders.next(lambda: original(*args, **kwargs))
            finally:
                _loading.reset(token)
        return original(*args, **kwargs)

    return getdecoder


class _WebPDecoder:
    """A decoder of one frame, whose frame comes from the cache. Pillow gives it the whole file as that is opened."""

    def __init__(self, decoder: Any, data: bytes, versions: Any) -> None:
        self._decoder, self._data, self._versions = decoder, data, versions

    def __getattr__(self, name: str) -> Any:
        return getattr(self._decoder, name)

    def get_next(self) -> Any:
        if not (store := current.get().store):
            return self._decoder.get_next()
        (width, height), _, _, frames, _ = self._decoder.get_info()
        if frames != 1 or width * height < FEWEST_PIXELS:
            store.count(0, 1)
            return self._decoder.get_next()
        return served(
            store,
            "Image.load",
            key_of_file(self._data, "WebP", self._versions),
            self._decoder.get_next,
            lambda frame: frame and [np.frombuffer(frame[0], np.uint8), np.array(frame[1])],
            lambda arrays: (arrays[0].tobytes(), int(arrays[1])),
        )


def hooks(module: Any) -> list[Hook]:
    return [Hook(module.ImageFile, "load", _wrap_load), Hook(module.Image, "_getdecoder", _wrap_getdecoder)]


def tiff_hooks(module: Any) -> list[Hook]:
    return [Hook(module.TiffImageFile, "_load_libtiff", _wrap_load)]


def webp_hooks(module: Any) -> list[Hook]:
    def wrap(original: Any) -> Any:
        def decoder(data: Any) -> Any:
            if not current.get().store or type(data) is not bytes:
                return original(data)
            return _WebPDecoder(original(data), data, (_build(), module.webpdecoder_version))

        return decoder

    return [Hook(module, "WebPAnimDecoder", wrap)] if _is_known_release() else []
