"""The functions that rebuild what `codec` has pickled. Stored pickles name them, so none can be renamed or moved."""

import io
import pickle
import types
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def _component(index: int) -> NDArray[Any]:
    """Stands for one of the arrays that travel beside a pickle. `unpack` gives that array in its place."""
    raise pickle.UnpicklingError("this pickle has lost its arrays")


class _Unpickler(pickle.Unpickler):
    arrays: Sequence[Any]

    def find_class(self, module: str, name: str) -> Any:
        if name == "_component" and module == __name__:
            return self.arrays.__getitem__
        return super().find_class(module, name)


def unpack(arrays: Sequence[Any]) -> Any:
    """The object that `codec.pack` has made these arrays of."""
    if len(arrays) == 1:
        return pickle.loads(arrays[0])
    if arrays[0].ndim == 2:  # a plain object's. Pickle puts each buffer in its place as it is.
        return pickle.loads(arrays[0], buffers=arrays[1:])
    unpickler = _Unpickler(io.BytesIO(arrays[0].data))
    unpickler.arrays = arrays
    return unpickler.load()


def tensor_of(array: NDArray[Any], dtype: str, requires_grad: bool) -> Any:
    import torch

    if not array.size:  # NumPy would give it strides of 0, with which torch refuses some views
        return torch.empty(array.shape, dtype=getattr(torch, dtype), device="cpu", requires_grad=requires_grad)
    # torch has no read-only tensors. Only a stored SharedList can give a read-only array.
    tensor, wanted = torch.from_numpy(array if array.flags.writeable else array.copy()), getattr(torch, dtype)
    tensor = tensor if tensor.dtype is wanted else tensor.view(wanted)
    return tensor.requires_grad_() if requires_grad else tensor


def strided_tensor(memory: Any, dtype: str, requires_grad: bool, shape: Sequence[int], strides: Sequence[int]) -> Any:
    """Rebuilds a tensor with these strides.

    `memory` is a contiguous array, or for a tied tensor that and the strides to use.
    """
    memory, strides = memory if type(memory) is tuple else (memory, strides)
    return tensor_of(memory, dtype, False).as_strided(shape, strides).detach().requires_grad_(requires_grad)


def part_of(block: NDArray[Any], offset: int, dtype: str, shape: tuple[int, ...]) -> NDArray[Any]:
    """One tensor's part of the memory that several share."""
    return np.ndarray(shape, dtype, block, offset)


def new_exception(kind: type[BaseException], arguments: tuple[Any, ...]) -> BaseException:
    """Rebuilds an exception.

    It runs only the constructors that are written in C, since one in Python may want other arguments.
    """

    def inherited(name: str) -> Any:
        methods = (vars(base).get(name) for base in kind.__mro__)
        return next(each for each in methods if isinstance(each, types.BuiltinMethodType | types.WrapperDescriptorType))

    error: BaseException = inherited("__new__")(kind, *arguments)
    inherited("__init__")(error, *arguments)
    return error


def set_attributes(target: object, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        object.__setattr__(target, name, value)
