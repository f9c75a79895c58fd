"""Any object as a tuple of arrays: its pickle, and then the arrays and tensors found inside it."""

import io
import pickle
import sys
import types
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmstage import _torch_internals as torch_internals
from shmstage._core import COMPONENT_LIMIT, RANK_LIMIT, pack_plain
from shmstage._errors import InvalidArgumentError

_BYTE = np.dtype(np.uint8)
_REUSE_BYTES = 1024
_idle: dict[type, "Pickler"] = {}


# Stored pickles name the next two functions, so they can never be renamed or moved.
def _component(index: int) -> NDArray[Any]:
    raise pickle.UnpicklingError("this pickle has lost its arrays")


def tensor_of(array: NDArray[Any], dtype: str, requires_grad: bool) -> Any:
    import torch

    # torch has no read-only tensors, so a leased array is copied.
    tensor, wanted = torch.from_numpy(array if array.flags.writeable else array.copy()), getattr(torch, dtype)
    tensor = tensor if tensor.dtype is wanted else tensor.view(wanted)
    return tensor.requires_grad_() if requires_grad else tensor


def is_plain_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and type(value) is torch.Tensor and _is_dense_in_memory(value)


def _is_dense_in_memory(tensor: Any) -> bool:
    is_strided = tensor.layout is sys.modules["torch"].strided
    return bool(tensor.is_cpu and is_strided and not (tensor.is_quantized or tensor.is_nested))


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def tensor_bits(tensor: Any) -> NDArray[Any]:
    """A tensor's memory as an array: of integers, if NumPy lacks the dtype."""
    try:
        array: NDArray[Any] = tensor.numpy(force=True)
    except TypeError:
        integers = getattr(sys.modules["torch"], f"int{8 * tensor.element_size()}")
        array = tensor.detach().view(integers).numpy()
    return array


def _registered_reducer(kind: type) -> Any:
    """By ForkingPickler.register, as sockets and connections are. torch's are left out: they would fill /dev/shm."""
    reduction = sys.modules.get("multiprocessing.reduction")
    reduce = reduction and reduction.ForkingPickler._extra_reducers.get(kind)
    return reduce if reduce and getattr(reduce, "__module__", None) != "torch.multiprocessing.reductions" else None


class Pickler(pickle.Pickler):
    most_arrays = COMPONENT_LIMIT  # any others stay in the pickle

    def __init__(self) -> None:
        self.frames: list[bytes] = []
        self.arrays: list[Any] = [None]
        super().__init__(types.SimpleNamespace(write=self.frames.append), 5)

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            dtype = value.dtype
            if value.flags.fnc:
                return np.transpose, (value.T,)  # so that it arrives in Fortran order
            if dtype.kind in "biufcSU" and dtype.isnative and dtype.isbuiltin != 2 and dtype.itemsize:
                return self.set_aside(value)
        elif (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            return self._reduce_any_tensor(value)
        elif reduce := _registered_reducer(type(value)):
            return reduce(value)
        return NotImplemented

    def _reduce_any_tensor(self, tensor: Any) -> Any:
        """torch's own recipe for a view holds the whole storage that it views."""
        torch = sys.modules["torch"]
        is_bare = type(tensor) is torch.Tensor and not vars(tensor)
        if is_bare and _is_dense_in_memory(tensor):
            return self.reduce_tensor(tensor)
        if is_bare and tensor.is_quantized:
            return tensor.clone().__reduce_ex__(5)
        return torch_internals.reduce_subclass(tensor, self.reduce_tensor) or NotImplemented

    def reduce_tensor(self, tensor: Any) -> tuple[Any, ...]:
        return tensor_of, (tensor_bits(tensor), dtype_name(tensor), tensor.requires_grad)

    def set_aside(self, array: Any) -> Any:
        if len(self.arrays) == self.most_arrays or array.ndim > RANK_LIMIT:
            return NotImplemented
        self.arrays.append(array)
        return _component, (len(self.arrays) - 1,)


class _Unpickler(pickle.Unpickler):
    arrays: Sequence[NDArray[Any]]

    def find_class(self, module: str, name: str) -> Any:
        if name == "_component" and module == __name__:
            return self.arrays.__getitem__
        return super().find_class(module, name)


def pack(value: Any, pickler_class: type[Pickler] = Pickler) -> list[Any]:
    if plain := pack_plain(value, pickle.dumps):
        return plain
    # Making a pickler costs more than pickling a small object. One that is in use is in nobody else's reach.
    pickler = _idle.pop(pickler_class, None) or pickler_class()
    pickler.dump(value)
    arrays, pickler.arrays, body = pickler.arrays, [None], b"".join(pickler.frames)
    arrays[0] = np.frombuffer(body, _BYTE)
    if len(body) < _REUSE_BYTES:  # a memo never shrinks
        pickler.frames.clear()
        pickler.clear_memo()
        _idle[pickler_class] = pickler
    return arrays


def pack_item(value: Any, what: str, index: int, pickler_class: type[Pickler] = Pickler) -> list[Any]:
    """`pack`, for one of many."""
    try:
        return pack(value, pickler_class)
    except MemoryError:
        raise
    except Exception as error:
        raise InvalidArgumentError(
            f"{what} {index} cannot be pickled, so it cannot be shared ({type(error).__name__}: {error}). "
            "Make it of plain data, arrays or tensors."
        ) from error


def unpack(arrays: Sequence[NDArray[Any]]) -> Any:
    if len(arrays) == 1:
        return pickle.loads(arrays[0])  # type: ignore[arg-type]
    unpickler = _Unpickler(io.BytesIO(arrays[0].data))
    unpickler.arrays = arrays
    return unpickler.load()
