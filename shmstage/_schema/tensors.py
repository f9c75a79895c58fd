"""torch's tensors as arrays. Nothing here imports torch before the program has, or changes a tensor."""

import functools
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmstage import _core

_NUMPY_NAMES = frozenset(np.dtype(code).name for code in "?bhiqBHIQefdFD")


@functools.cache
def _torch() -> Any:
    import torch.utils.dlpack

    _core.learn_tensor_type(torch.Tensor, torch.utils.dlpack.to_dlpack)
    return torch


def is_dense_in_memory(tensor: Any) -> bool:
    return bool(tensor.is_cpu and tensor.layout is _torch().strided and not (tensor.is_quantized or tensor.is_nested))


def is_plain_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and type(value) is torch.Tensor and is_dense_in_memory(value)


@functools.cache
def name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def _integers_for(dtype: Any) -> Any:
    """The integer dtype of the same size, if NumPy lacks this one."""
    torch = _torch()
    return None if name_of(dtype) in _NUMPY_NAMES else getattr(torch, f"int{8 * dtype.itemsize}")


def with_bits(tensor: Any) -> tuple[Any, NDArray[Any]]:
    """A tensor whose memory holds these values, and that memory: as integers, if NumPy lacks the dtype.

    The first is a copy where torch negates, conjugates or zeroes the values only when they are used.
    """
    if integers := _integers_for(tensor.dtype):
        tensor = tensor.detach().resolve_conj().resolve_neg().view(integers)
    if (array := _core.tensor_array(tensor)) is None:
        tensor = _torch().empty_like(tensor).copy_(tensor.detach())
        if (array := _core.tensor_array(tensor)) is None:
            raise BufferError("the tensor has no memory of its own")
    return tensor, array


def tensor_bits(tensor: Any) -> NDArray[Any]:
    return with_bits(tensor)[1]
