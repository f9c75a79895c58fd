"""`cv2.imread` and `cv2.imdecode` from the cache."""

import functools
import os
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from shmstage._adapters import files
from shmstage._adapters.hooks import Function, Hook
from shmstage._adapters.reading import FEWEST_PIXELS, current, digest_of, key_of_file, served


def _bytes_of_buffer(buffer: Any) -> Any:
    is_plain = isinstance(buffer, np.ndarray) and buffer.dtype == np.uint8 and buffer.flags.c_contiguous
    return buffer.reshape(-1).data if is_plain and buffer.shape in ((buffer.size,), (buffer.size, 1)) else None


def _bytes_of_file(name: Any) -> Any:
    return files.contents(name) if isinstance(name, str | os.PathLike) else None


def hooks(cv2: Any) -> list[Hook]:
    if not hasattr(cv2, "getBuildInformation"):
        return []
    # The build names the versions of its codecs. OpenCV reads these variables once.
    variables = sorted(pair for pair in os.environ.items() if pair[0].startswith(("OPENCV_IO", "OPENCV_IMGCODECS")))
    build = digest_of(cv2.getBuildInformation().encode(), variables)

    def wrap(first: str, bytes_of: Callable[[Any], Any], original: Any) -> Any:
        if type(original) is not types.BuiltinFunctionType:  # the program has put its own code there
            return None

        def decode(*args: Any, **kwargs: Any) -> Any:
            if not (store := current.get().store):
                return original(*args, **kwargs)
            given = dict(zip((first, "flags", "more"), args, strict=False)) | kwargs
            is_usual = given.keys() <= {first, "flags"} and len(given) == len(args) + len(kwargs)
            if not is_usual or type(given.get("flags", 0)) is not int or not (data := bytes_of(given.get(first))):
                store.count(0, 1)
                return original(*args, **kwargs)

            def key_of(data: Any) -> bytes:
                return key_of_file(data, build, original.__name__, given.get("flags"), cv2.useOptimized())

            def pack(image: Any) -> Any:
                if image is None or image.shape[0] * image.shape[1] < FEWEST_PIXELS or files.is_cut_jpeg(data):
                    return None
                is_unchanged = key_of(bytes_of(given[first]) or b"") == key
                return [image] if is_unchanged and image.flags.c_contiguous else None

            key = key_of(data)
            return served(
                store,
                f"cv2.{original.__name__}",
                key,
                lambda: original(*args, **kwargs),
                pack,
                lambda arrays: arrays[0],
            )

        return Function(cv2, original, decode)

    return [
        Hook(cv2, "imread", functools.partial(wrap, "filename", _bytes_of_file)),
        Hook(cv2, "imdecode", functools.partial(wrap, "buf", _bytes_of_buffer)),
    ]
