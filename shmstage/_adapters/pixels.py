"""The pixels of Pillow's images as arrays, and back.

Pillow's core, the C object in `image.im`, has 1, 2 or 4 bytes for a pixel. In RGB the fourth is padding, which a few
calls show, so it is reproduced too.
"""

from __future__ import annotations

import functools
import sys
from typing import Any, NamedTuple

import numpy as np

from shmstage import _pixels
from shmstage._containers.internals import Arrays

STRIP_BYTES = 120 << 10  # a buffer that stays in the processor's cache, and that malloc does not take from the kernel


class Pixels(NamedTuple):
    """An image's bytes.

    Attributes:
        array: Its shape is (height, width, bytes for a pixel). It may be a view with any strides.
        padding: The fourth byte of each pixel, where the array has three.
    """

    mode: str
    array: Any
    padding: int = 0

    def packed(self) -> list[Any]:
        """The arrays of a cache's entry. RGB takes three bytes for a pixel, unless its padding varies."""
        array = self.array
        if self.mode == "RGB" and array.shape[2] == 4:
            three, padding = np.empty((*array.shape[:2], 3), np.uint8), int(array[0, 0, 3])
            if _pixels.copy(three, array, padding):
                return Pixels(self.mode, three, padding).packed()
        return [array, np.frombuffer(bytes([self.padding]) + self.mode.encode(), np.uint8)]

    def padded(self) -> Any:
        """The bytes as a core has them, in a contiguous array."""
        height, width, depth = self.array.shape
        if depth != 3 and self.array.flags.c_contiguous:
            return self.array
        _pixels.copy(array := np.empty((height, width, 4 if depth == 3 else depth), np.uint8), self.array, self.padding)
        return array

    @classmethod
    def unpacked(cls, arrays: Arrays) -> Pixels:
        description = arrays[1].tobytes()
        return cls(description[1:].decode(), arrays[0], description[0])


@functools.cache
def release() -> tuple[int, ...]:
    """The first two numbers of Pillow's version."""
    return tuple(int(part) if part.isdigit() else -1 for part in sys.modules["PIL"].__version__.split(".")[:2])


def _bytes_for_a_pixel(mode: str) -> int:
    return 1 if mode in ("1", "L", "P") else 2 if mode.startswith("I;16") else 4


def core_over(mode: str, array: Any) -> Any:
    """A core whose pixels are those of a contiguous array."""
    height, width, depth = array.shape
    mode = "L" if mode == "1" else mode  # which Pillow cannot map, and which has the same bytes
    return sys.modules["PIL.Image"].core.map_buffer(array, (width, height), "raw", 0, (mode, width * depth, 1))


def blank(mode: str, size: tuple[int, int]) -> Pixels:
    return Pixels(mode, np.zeros((size[1], size[0], _bytes_for_a_pixel(mode)), np.uint8))


def _strips(mode: str, size: tuple[int, int]) -> tuple[Any, Any, list[int]]:
    """A buffer for some rows of an image, a core over it, and the tops of the strips that cover the image."""
    (width, height), depth = size, _bytes_for_a_pixel(mode)
    rows = min(max(STRIP_BYTES // (width * depth), 1), height)
    strip = np.empty((rows, width, depth), np.uint8)
    return strip, core_over(mode, strip), [*range(0, height - rows, rows), height - rows]


def read(core: Any, box: tuple[int, int, int, int] | None = None) -> Pixels:
    """A copy of a core's pixels, or of those in a box within it."""
    (width, height), mode = core.size, core.mode
    left, top, right, bottom = box or (0, 0, width, height)
    array = np.empty((bottom - top, right - left, _bytes_for_a_pixel(mode)), np.uint8)
    core_over(mode, array).paste(core, (-left, -top, width - left, height - top))
    return Pixels(mode, array)


def read_packed(core: Any) -> list[Any]:
    """What `read(core).packed()` gives, with no whole copy on the way."""
    if core.mode == "RGB":
        (width, height), padding = core.size, int(read(core, (0, 0, 1, 1)).array[0, 0, 3])
        array, (strip, over_strip, tops) = np.empty((height, width, 3), np.uint8), _strips("RGB", core.size)
        for top in tops:
            over_strip.paste(core, (0, -top, width, height - top))
            if not _pixels.copy(array[top : top + len(strip)], strip, padding):
                break
        else:
            return Pixels("RGB", array, padding).packed()
    return read(core).packed()


def write(core: Any, pixels: Pixels) -> None:
    """Copies pixels into a core of their mode and size."""
    array, (height, width, depth) = pixels.array, pixels.array.shape
    if depth != 3 and array.flags.c_contiguous:
        core.paste(core_over(pixels.mode, array), (0, 0, width, height))
        return
    strip, over_strip, tops = _strips(pixels.mode, (width, height))
    for top in tops:
        _pixels.copy(strip, array[top : top + len(strip)], pixels.padding)
        core.paste(over_strip, (0, top, width, top + len(strip)))


def core_of(pixels: Pixels) -> Any:
    """A new core with a copy of these pixels."""
    write(core := sys.modules["PIL.Image"].core.new(pixels.mode, pixels.array.shape[1::-1]), pixels)
    return core


def are_equal(first: Any, second: Any) -> bool:
    """Whether two cores have the same bytes."""
    return first.mode == second.mode and np.array_equal(read(first).array, read(second).array)
