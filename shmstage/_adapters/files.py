"""Reading the bytes that a decoder is about to read, with no effect that its caller could see."""

import contextlib
import io
import os
import stat
import sys
from typing import Any

LARGEST = 1 << 30  # a larger file goes to its library


def _of_path(path: Any, most: int) -> bytes | None:
    if not stat.S_ISREG((status := os.stat(path)).st_mode) or status.st_size > most:  # a pipe can be read only once
        return None
    with open(path, "rb", buffering=0) as file:
        return file.readall()


def _of_open_file(file: Any, most: int) -> bytes | None:
    position = file.tell()
    try:
        if (size := file.seek(0, os.SEEK_END)) > most:
            return None
        file.seek(0)
        data = file.read(size)
    finally:
        file.seek(position)
    return data if type(data) is bytes and len(data) == size else None


def contents(source: Any, most: int = LARGEST) -> bytes | None:
    """All bytes of a path or an open file, which stays at its position.

    It returns None if they are too many or cannot be read, and for a file of a class that is not Python's own, whose
    reads may do anything.
    """
    if type(source) is io.BytesIO:
        return data if not source.closed and len(data := source.getvalue()) <= most else None
    with contextlib.suppress(Exception):  # the library meets the same error, and reports it in its own way
        if isinstance(source, str | bytes | os.PathLike):
            return _of_path(source, most)
        classes = (type(source), type(getattr(source, "raw", source)))
        if all(kind.__module__.partition(".")[0] in sys.stdlib_module_names for kind in classes):
            return _of_open_file(source, most)
    return None


def is_cut_jpeg(data: Any) -> bool:
    """Whether this is a JPEG whose last scan has no end. libjpeg decodes that with a warning."""
    return bytes(data[:2]) == b"\xff\xd8" and (data := bytes(data)).rfind(b"\xff\xd9") < data.rfind(b"\xff\xda")
