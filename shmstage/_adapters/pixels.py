"""The pixels of Pillow's images as arrays, and back.

Pillow's core, the C object in `image.im`, has 1, 2 or 4 bytes for a pixel. In RGB the fourth is padding, which a few
calls show, so it is reproduced too.
"""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import numpy as np

from shmstage import _pixels
from shmstage._containers.internals import Arrays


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
        array, padding = self.array, self.padding
        if self.mode == "RGB" and array.shape[2] == 4:
            three, padding = np.empty((*array.shape[:2], 3), np.uint8), int(array[0, 0, 3])
            array = three if _pixels.copy(three, array, padding) else array
        return [array, np.frombuffer(bytes([padding]) + self.mode.encode(), np.uint8)]

    @classmethod
    def unpacked(cls, arrays: Arrays) -> Pixels:
        description = arrays[1].tobytes()
        return cls(description[1:].decode(), arrays[0], description[0])


def _bytes_for_a_pixel(mode: str) -> int:
    return 1 if mode in ("1", "L", "P") else 2 if mode.startswith("I;16") else 4


def core_over(mode: str, array: Any) -> Any:
    """A core whose pixels are those of a contiguous array."""
    height, width, depth = array.shape
    mode = "L" if mode == "1" else mode  # which Pillow cannot map, and which has the same bytes
    return sys.modules["PIL.Image"].core.map_buffer(array, (width, height), "raw", 0, (mode, width * depth, 1))


def read(core: Any) -> Pixels:
    """A copy of a core's pixels."""
    width, height = core.size
    array = np.empty((height, width, _bytes_for_a_pixel(core.mode)), np.uint8)
    core_over(core.mode, array).paste(core, (0, 0, width, height))
    return Pixels(core.mode, array)


def write(core: Any, pixels: Pixels) -> None:
    """Copies pixels into a core of their mode and size."""
    array, (height, width, depth) = pixels.array, pixels.array.shape
    if depth == 3 or not array.flags.c_contiguous:
        array = np.empty((height, width, 4 if depth == 3 else depth), np.uint8)
        _pixels.copy(array, pixels.array, pixels.padding)
    core.paste(core_over(pixels.mode, array), (0, 0, width, height))
