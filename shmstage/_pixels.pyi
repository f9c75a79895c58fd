"""Loops over pixels. An image is an array of bytes with the shape (height, width, depth), and may be any view whose
pixels lie side by side, forwards or backwards. Each call releases the GIL.
"""

from typing import Any

def copy(target: Any, source: Any, padding: int, /) -> bool:
    """Copies an image into a contiguous one of its size. The depths are equal, or are 3 and 4.

    `padding` is each pixel's fourth byte. Where that is dropped, it returns whether all were so.
    """

def look_up(target: Any, source: Any, table: Any, is_planar: bool, /) -> None:
    """Fills contiguous float32 with `table[channel][byte]`, as whole planes or with each pixel's channels together."""

def to_planes(target: Any, source: Any, /) -> None:
    """Copies contiguous float32 of the shape (height, width, 3) to the shape (3, height, width)."""

def has_kernels() -> bool:
    """Whether this processor can run `resize` and `transform`, which need AVX2."""

def resize(target: Any, source: Any, filter: int, is_vertical_first: bool, /) -> None:
    """Resizes as Pillow does with its filter 1, 2 or 3. The target has a depth of 1, or else 4 with a padding of 0."""

def transform(target: Any, source: Any, matrix: tuple[float, ...], filter: int, clears: bool, /) -> None:
    """Does Pillow's affine transform with its filter 2 or 3, between contiguous images of depth 4.

    A pixel that lies outside the source becomes 0 if `clears`, and otherwise stays. So does each pixel's padding.
    """
