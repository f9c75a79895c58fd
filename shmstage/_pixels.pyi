"""Loops over pixels. An image is an array of bytes with the shape (height, width, depth), and may be any view whose
pixels lie side by side, forwards or backwards. Each call releases the GIL.
"""

from typing import Any

def copy(target: Any, source: Any, padding: int, /) -> bool:
    """Copies an image into a contiguous one of its size. The depths are equal, or are 3 and 4.

    `padding` is each pixel's fourth byte. Where that is dropped, it returns whether all were so.
    """
