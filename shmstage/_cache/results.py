"""Keeping what the user's own code returns, as pickles: frozen samples, and the results of `memoize`."""

import contextlib
import copy
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from shmstage._adapters import reading
from shmstage._base.errors import InvalidArgumentError
from shmstage._cache.store import PATIENCE, Store
from shmstage._containers import codec
from shmstage._containers.internals import Arrays


def image_of(mode: str, size: tuple[int, int], pixels: Any, palette: Any, info: Any, format: str | None) -> Any:
    """Rebuilds a Pillow image. Stored pickles name this function, so it can be neither renamed nor moved."""
    from PIL import Image

    image = Image.frombytes(mode, size, pixels.data)
    if palette:
        image.putpalette(*palette)
    image.info, image.format = info, format
    return image


def _is_image(value: Any) -> bool:
    return getattr(sys.modules.get("PIL.Image"), "Image", None) in type(value).__mro__


def private_copy(value: Any) -> Any:
    """A copy of a sample that a transform may write to. What cannot be copied, such as an open image, is itself."""
    if type(value) in (list, tuple):
        return type(value)(map(private_copy, value))
    if type(value) is dict:
        return {key: private_copy(item) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(private_copy, value))
    if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        return value.clone()  # type: ignore[union-attr]
    if _is_image(value):
        if getattr(value, "tile", None) or getattr(value, "is_animated", False):
            return value
        (image := value.copy()).format = value.format
        return image
    with contextlib.suppress(Exception):
        return copy.deepcopy(value)
    return value


class _Pickler(codec.Pickler):
    most_arrays = codec.Pickler.most_arrays - 1  # an entry's head is one too

    def reducer_override(self, value: Any) -> Any:
        """Pillow's own pickle would lose a palette's alpha, and all frames but one."""
        if not _is_image(value):
            return super().reducer_override(value)
        if getattr(value, "is_animated", False):
            raise ValueError("a Pillow image has several frames, of which a copy would have one. Return frame.copy()")
        pixels = np.frombuffer(value.tobytes(), np.uint8)
        has_palette = value.mode in ("P", "PA") and value.palette is not None
        palette = has_palette and (bytes(value.getpalette(None)), value.im.getpalettemode())
        return image_of, (value.mode, value.size, pixels, palette, value.info, value.format)


def _packed(value: Any, what: str) -> Arrays:
    """Packs a copy of a value, so that the caller gets the same whether or not it is kept."""
    try:
        return tuple(array.copy() for array in codec.pack(value, _Pickler))
    except (MemoryError, OSError):  # the latter from an image that is decoded only now
        raise
    except Exception as error:
        raise InvalidArgumentError(
            f"{what} cannot be pickled, so it cannot be shared ({type(error).__name__}: {error}). "
            "Make it of plain data, arrays or tensors."
        ) from error


def result_of(
    store: Store,
    digest: bytes,
    compute: Callable[[], Any],
    what: str,
    patience: float = PATIENCE,
    *,
    may_keep: Callable[[], bool] = lambda: True,
    may_evict: bool = True,
) -> Any:
    """A private copy of what `compute` has returned under this digest, in any process. `what` names it in errors."""
    with store.entry(digest, patience) as entry:
        if arrays := entry.arrays:
            store.count(1, 0)
        else:
            # The files that it decodes are not kept too.
            arrays = reading.without_cache().call(lambda: _packed(compute(), what))
            store.count(0, 1)
            # If another process has been quicker, its result holds.
            if may_keep() and not entry.keep(arrays, may_evict=may_evict) and entry.look():
                arrays = entry.arrays or arrays
    return codec.unpack(arrays)
