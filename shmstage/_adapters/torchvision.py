"""torchvision's `decode_image`, `decode_jpeg` and `decode_png` on the CPU from the cache.

Programs import those by name, so the hooks are on the operators that they look up at each call.
"""

import functools
import sys
from typing import Any

import numpy as np

from shmstage._adapters import files
from shmstage._adapters.hooks import Hook
from shmstage._adapters.reading import FEWEST_PIXELS, current, key_of_file, served

_OPERATORS = ("decode_image", "decode_jpeg", "decode_png")
_GREY_MODES = (1, 2)  # of ImageReadMode


def _is_grey_webp(data: Any, options: tuple[Any, ...]) -> bool:
    """Whether grey is asked of a WebP file. torchvision decodes that in colour, with a warning."""
    return bytes(data[8:12]) == b"WEBP" and bool(options) and options[0] in _GREY_MODES


class _Operator:
    """Stands in for an operator, and has its attributes."""

    def __init__(self, name: str, original: Any) -> None:
        self._name, self._original, self._torch = name, original, sys.modules["torch"]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def _is_usual(self, encoded: Any = None, *options: Any) -> bool:
        torch = self._torch
        is_plain = type(encoded) is torch.Tensor and encoded.is_cpu and encoded.dtype is torch.uint8
        is_flat = is_plain and encoded.dim() == 1 and encoded.is_contiguous()
        return is_flat and all(type(option) in (int, bool) for option in options) and not torch.jit.is_tracing()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not (store := current.get().store):
            return self._original(*args, **kwargs)
        if kwargs or not self._is_usual(*args):
            store.count(0, 1)
            return self._original(*args, **kwargs)
        data = np.from_dlpack(args[0]).data  # unlike .numpy(), this leaves the tensor resizable
        key = key_of_file(data, "torchvision", sys.modules["torchvision"].version.__version__, self._name, args[1:])
        pack = functools.partial(self._pack, data, args[1:])
        return served(store, self._name, key, lambda: self._original(*args), pack, self._unpack)

    def _pack(self, data: Any, options: tuple[Any, ...], image: Any) -> Any:
        """An image's whole storage, and how it lies there."""
        if image.dim() != 3 or image.shape[1] * image.shape[2] < FEWEST_PIXELS:
            return None
        if files.is_cut_jpeg(data) or _is_grey_webp(data, options):  # a hit would not warn
            return None
        storage = image.as_strided([image.untyped_storage().nbytes() // image.element_size()], [1], 0)
        layout = *image.shape, *image.stride(), image.storage_offset(), image.untyped_storage().resizable()
        return [np.from_dlpack(storage), np.array(layout)]

    def _unpack(self, arrays: Any) -> Any:
        storage, (*layout, offset, is_resizable) = self._torch.from_numpy(arrays[0]), arrays[1].tolist()
        return (storage.clone() if is_resizable else storage).as_strided(layout[:3], layout[3:], offset)


def hooks(module: Any) -> list[Hook]:
    operators = sys.modules["torch"].ops.image

    def wrap(name: str, original: Any) -> Any:
        return _Operator(name, original) if type(original).__name__ == "OpOverloadPacket" else None

    return [Hook(operators, name, functools.partial(wrap, name)) for name in _OPERATORS if hasattr(operators, name)]
