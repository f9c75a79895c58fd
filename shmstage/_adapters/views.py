"""Stand-ins for the core of an RGB or grey Pillow image, whose crops, flips and copies take no time.

A view's pixels never change, so any number of images may share them. An image gets a core of its own at the first use
that no view has.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

import numpy as np

from shmstage import _pixels
from shmstage._adapters import pixels, work
from shmstage._adapters.pixels import Pixels
from shmstage._adapters.reading import current

FLIPS = {0: np.s_[:, ::-1], 1: np.s_[::-1], 3: np.s_[::-1, ::-1]}  # by Pillow's number; the last turns by 180°
FILTERS = (1, 2, 3)  # Lanczos, bilinear and bicubic
LONGEST_SIDE = 1 << 20  # well below where Pillow's float32 box or its limit on weights would matter
MOST_HELD = 4  # times its own bytes that a crop may keep alive. A smaller one is a copy.
Size = tuple[int, int]


def _resized(source: Pixels, size: Size, filter: int) -> Pixels:
    (height, width, depth), (new_width, new_height) = source.array.shape, map(int, size)
    # Pillow 13 filters vertically first where that saves work, which changes the rounding.
    is_vertical_first = pixels.release() >= (13,) and height - new_height > max(0, 2 * (width - new_width))
    array = np.empty((new_height, new_width, 1 if depth == 1 else 4), np.uint8)
    _pixels.resize(array, source.array, filter, is_vertical_first)
    return Pixels(source.mode, array)


def transform(target: Any, source: Pixels, matrix: tuple[float, ...], filter: int, clears: bool) -> None:
    """Does an affine transform into a core."""
    result = pixels.read(target)
    _pixels.transform(result.array, source.padded(), matrix, filter, clears)
    pixels.write(target, result)


def _differences_from_pillow() -> Any:
    """Tries each kernel, filter and order of passes on noise."""
    noise = np.random.default_rng(0).integers(0, 256, (37, 29, 4), np.uint8)
    rgb, matrix = Pixels("RGB", noise), (0.9, 0.3, -2.5, -0.2, 1.1, 3.3)
    for filter in FILTERS:
        for source in (rgb, Pixels("L", noise[..., :1].copy())):
            for size in ((11, 23), (27, 7), (40, 50)):
                expected = pixels.core_of(source).resize(size, filter, (0, 0, 29, 37))
                yield not pixels.are_equal(pixels.core_of(_resized(source, size, filter)), expected)
    for filter in FILTERS[1:]:
        found, expected = pixels.core_of(rgb), pixels.core_of(rgb)
        transform(found, rgb, matrix, filter, True)
        expected.transform((0, 0, 29, 37), pixels.core_of(rgb), 0, matrix, filter, True)
        yield not pixels.are_equal(found, expected)


@functools.cache
def _why_no_kernels() -> str | None:
    if not _pixels.has_kernels():
        return "Pillow's resize and transform, as this processor has no AVX2"
    if any(_differences_from_pillow()):
        return f"Pillow's resize and transform, as ours differ from this build of {sys.modules['PIL'].__version__}"
    return None


def has_kernels() -> bool:
    if reason := _why_no_kernels():
        work.leave_alone(reason)
    return not reason


class View:
    """Has the methods of a core. Those that are not defined here go to a real core with the same pixels."""

    readonly = 0

    def __init__(self, mode: str, size: Size) -> None:
        self.mode, self.size = mode, size

    def pixels(self) -> Pixels:
        raise NotImplementedError

    def reference(self) -> Any:
        """A real core with these pixels, which must not be changed."""
        return pixels.core_of(self.pixels())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.reference(), name)

    def pixel_access(self, readonly: int) -> None:
        """Pillow's methods call `load`, which calls this, and they drop the result."""

    def _replaced(self, result: View, name: str, *arguments: Any) -> View:
        work.count(f"Image.{name}")
        if current.get().verify:
            expected = getattr(self.reference(), name)(*arguments)
            work.verify(pixels.are_equal(result.reference(), expected), f"Image.{name}{arguments}")
        return result

    def copy(self) -> View:
        return self._replaced(self, "copy")

    def _cropped(self, box: tuple[int, int, int, int]) -> Pixels:
        (left, top, right, bottom), whole = box, self.pixels()
        part = whole._replace(array=whole.array[top:bottom, left:right])
        owner = part.array.base if isinstance(part.array.base, np.ndarray) else whole.array
        return part if part.array.nbytes * MOST_HELD >= owner.nbytes else part._replace(array=part.array.copy())

    def crop(self, box: tuple[int, int, int, int]) -> Any:
        left, top, right, bottom = box
        if not (0 <= left < right <= self.size[0] and 0 <= top < bottom <= self.size[1]):
            return self.reference().crop(box)
        return self._replaced(Held(self._cropped(box)), "crop", box)

    def transpose(self, method: Any) -> Any:
        if not isinstance(method, int) or method not in FLIPS:
            return self.reference().transpose(method)
        whole = self.pixels()
        return self._replaced(Held(whole._replace(array=whole.array[FLIPS[method]])), "transpose", method)

    def is_whole_resize(self, size: Any, filter: Any, box: Any) -> bool:
        is_plain = len(size) == 2 and isinstance(box, tuple | list)
        is_plain = is_plain and all(isinstance(side, int | np.integer) for side in (*size, filter, *box))
        return is_plain and tuple(box) == (0, 0, *self.size) and 0 < min(size) <= max(*size, *self.size) <= LONGEST_SIDE

    def resize(self, size: Any, filter: Any, box: Any) -> Any:
        if (
            not self.is_whole_resize(size, filter, box)
            or size == self.size
            or filter not in FILTERS
            or not has_kernels()
        ):
            return self.reference().resize(size, filter, box)
        return self._replaced(Held(_resized(self.pixels(), size, filter)), "resize", size, filter, box)


class Held(View):
    """Pixels that nothing else can write to."""

    def __init__(self, held: Pixels) -> None:
        super().__init__(held.mode, held.array.shape[1::-1])
        self._held = held

    def pixels(self) -> Pixels:
        return self._held


class Borrowed(View):
    """An ordinary image's core, for the length of one call. The image may change later, so each result is a copy."""

    def __init__(self, core: Any) -> None:
        super().__init__(core.mode, core.size)
        self._real = core

    def pixels(self) -> Pixels:
        return pixels.read(self._real)

    def reference(self) -> Any:
        return self._real

    def copy(self) -> View:
        return self._replaced(Held(self.pixels()), "copy")

    def _cropped(self, box: tuple[int, int, int, int]) -> Pixels:
        return pixels.read(self._real, box)
