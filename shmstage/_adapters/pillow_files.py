"""Loading a JPEG or PNG as a view, and keeping its resize in the cache in place of its decode.

A file has one entry. It holds the decoded image, or the one smaller resize that was all that its reader wanted. Any
other use then decodes the file again, and that replaces the resize.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from shmstage._adapters import pillow, pixels, work
from shmstage._adapters.pixels import Pixels
from shmstage._adapters.reading import Entry, Store, current
from shmstage._adapters.views import Held, View

_CLASSES = ("JpegImageFile", "MpoImageFile", "PngImageFile")


class _File(View):
    """The whole of a file that has an entry, or is to get one."""

    def __init__(self, image: Any, store: Store, entry: Entry, record: Any) -> None:
        super().__init__(image.mode, image.size)
        self._store, self._entry, self._record = store, entry, record
        self.decoded: Pixels | None = None
        self.replay: pillow.Replay | None = None  # which can still decode, after a hit
        self.resized: tuple[list[int], Pixels] | None = None  # with its size and filter
        self.is_kept = False  # the entry is the decoded image

    def _decode(self) -> Pixels:
        assert self.replay
        start, result = work.clock(), pixels.blank(self.mode, self.size)
        self.replay.decode_into(pixels.core_over(self.mode, result.array))
        work.charge(work.DECODING, start)
        return result

    def reference(self) -> Any:
        if current.get().verify and self.replay:
            return pixels.core_of(self._decode())
        return pixels.core_of(self.decoded if current.get().verify and self.decoded else self.pixels())

    def pixels(self) -> Pixels:
        if not self.decoded:
            self.decoded = self._decode()
            self._store.count(-1, 1)
        if not self.is_kept:
            self.is_kept = True
            self._entry.keep([self._record, *self.decoded.packed()])
        return self.decoded

    def resize(self, size: Any, filter: Any, box: Any) -> Any:
        if self.is_kept or not self.is_whole_resize(size, filter, box):
            return super().resize(size, filter, box)
        wanted = [int(size[0]), int(size[1]), int(filter)]
        if self.resized and self.resized[0] == wanted:
            return self._replaced(Held(self.resized[1]), "resize", size, filter, box)
        if self.resized or not self.decoded or wanted[0] * wanted[1] >= self.size[0] * self.size[1]:
            return super().resize(size, filter, box)
        result = Held(self.decoded).resize(size, filter, box)
        self.resized = wanted, result.pixels() if isinstance(result, View) else pixels.read(result)
        self._entry.keep([self._record, *self.resized[1].packed(), np.array(wanted)])
        return Held(self.resized[1])


def can_load(image: Any) -> bool:
    """Whether Pillow's own code will load this image, into the core that it is given."""
    load = type(image).load
    load = load.__wrapped__ if getattr(load, "__globals__", None) is vars(pillow) else load
    is_pillows = getattr(load, "__globals__", None) is vars(sys.modules["PIL.ImageFile"]) and "load" not in vars(image)
    is_one_piece = len(image.tile) == 1 and image._im is None and not getattr(image, "is_animated", False)
    return is_pillows and type(image).__name__ in _CLASSES and is_one_piece


@contextlib.contextmanager
def _decoding_into(image: Any, blank: Pixels) -> Iterator[None]:
    """Gives an image a core over these pixels for its `load`. If that fails, it has a core of its own, as ever."""
    image._im = pixels.core_over(image.mode, blank.array)
    try:
        yield
    except BaseException:
        image._im = image._im.copy()
        raise


def _from_entry(image: Any, store: Store, entry: Entry, arrays: Any) -> View:
    view, kept = _File(image, store, entry, arrays[0]), Pixels.unpacked(arrays[1:])
    view.replay = pillow.Replay(image, arrays[0], None)
    if pillow.is_resized(arrays):
        view.resized = arrays[-1].tolist(), kept
    else:
        view.decoded, view.is_kept = kept, True
    store.count(1, 0)
    work.count("Image.load")
    image._im = sys.modules["PIL.Image"].core.new(image.mode, (1, 1))  # so that `load` makes no larger one
    try:
        view.replay.run(type(image).load)
    except BaseException:
        image._im = pixels.core_of(kept) if view.is_kept else None
        raise
    if current.get().verify and view.decoded:
        work.verify(pixels.are_equal(pixels.core_of(view.decoded), view.reference()), "Image.load")
    return view


def load(image: Any) -> View:
    """Loads an image, and returns the view that is to stand in for its core."""
    start, store = work.clock(), current.get().store
    try:
        if not store or not (file := pillow.file_of(image)):
            with _decoding_into(image, blank := pixels.blank(image.mode, image.size)):
                image.load()
            return Held(blank)
        with store.entry(file[1], copy=False) as entry:
            if entry.arrays:
                return _from_entry(image, store, entry, entry.arrays)
            store.count(0, 1)
            with _decoding_into(image, blank := pixels.blank(image.mode, image.size)):
                (recording := pillow.Recording(image, file[0])).run(type(image).load)
        if not recording.is_to_be_kept():
            return Held(blank)
        (view := _File(image, store, entry, np.array(recording.record))).decoded = blank
        return view
    finally:
        work.charge(work.DECODING, start)
