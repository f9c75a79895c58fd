"""Any object as a list of arrays: its pickle, and then the arrays and tensors found inside it.

Queue, the cache, SharedList and the loader all send objects this way. An object arrives as it was sent, a slice brings
only its own bytes, and the sender's object is never changed.
"""

import builtins
import contextlib
import copyreg
import functools
import operator
import pickle
import sys
import types
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmstage._base import torch_internals
from shmstage._base.errors import InvalidArgumentError, add_note
from shmstage._containers import pickling, shared_array, tensor_layout
from shmstage._containers.pickling import unpack as unpack
from shmstage._containers.tensor_layout import Call, Sent
from shmstage._core import COMPONENT_LIMIT, RANK_LIMIT, pack_plain
from shmstage._schema import tensors

_BYTE = np.dtype(np.uint8)
_REUSE_BYTES = 1024
_ARROW_SLACK = 256  # bytes of padding that an array may have without being a slice
_STAND_IN = pickle.PickleBuffer(bytearray(1))  # for each array of a plain object
_DUMPS = pickle.dumps, ("buffer_callback",), 5, operator.not_  # False means out of band
_idle: dict[type, "Pickler"] = {}


def _registered_reducer(kind: type) -> Any:
    """The reducer that ForkingPickler.register gave this type, as for sockets.

    torch's are left out: they would fill /dev/shm. So are ours, whose handles might outlast what they stand for.
    """
    reduction = sys.modules.get("multiprocessing.reduction")
    reduce = reduction and reduction.ForkingPickler._extra_reducers.get(kind)
    is_left_out = str(getattr(reduce, "__module__", "")).startswith(("torch.multiprocessing.reductions", "shmstage."))
    return None if is_left_out else reduce


def _pickles_by_default(kind: type) -> bool:
    """Whether this class leaves pickling to a base class that is written in C."""
    methods = (getattr(kind, name, None) for name in ("__reduce__", "__reduce_ex__"))
    return kind not in copyreg.dispatch_table and all(isinstance(each, types.MethodDescriptorType) for each in methods)


def _slots_of(value: object) -> dict[str, Any]:
    owners = [vars(kind) for kind in type(value).__mro__ if "__slots__" in vars(kind)]
    names = [name for each in owners for name, member in each.items() if isinstance(member, types.MemberDescriptorType)]
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def _reduce_exception(error: BaseException) -> Any:
    """The pickle recipe of an exception.

    pickle would call the class with its `args`, which the constructor need not take.
    """
    recipe: Any = error.__reduce__()
    kind, arguments, *rest = recipe
    if kind is not type(error):
        return NotImplemented
    state = (rest[0] if rest else {}) | _slots_of(error)
    if isinstance(error, getattr(builtins, "BaseExceptionGroup", ())):  # whose `args` are those of its subclass
        group: Any = error
        arguments, state = (group.message, group.exceptions), state | {"args": arguments}
    if isinstance(type(error).__setstate__, types.FunctionType):
        return pickling.new_exception, (kind, arguments), state
    return pickling.new_exception, (kind, arguments), state or None, None, None, pickling.set_attributes


def _reduce_array_subclass(array: NDArray[Any]) -> Any:
    """The pickle recipe of an ndarray subclass, with the attributes that pickle would drop.

    A memmap's stay behind with its file.
    """
    if isinstance(type(array).__setstate__, types.FunctionType):
        return NotImplemented
    state = {} if isinstance(array, np.memmap) else getattr(array, "__dict__", {}) | _slots_of(array)
    arguments = np.ndarray.view(array, np.ndarray), array.dtype, type(array)
    return np.ndarray.view, arguments, state or None, None, None, pickling.set_attributes


def _reduce_arrow_array(array: Any) -> Any:
    """The pickle recipe of an Arrow array, or a table's column.

    Arrow would pickle all of the buffers that a slice points into.
    """
    with contextlib.suppress(NotImplementedError, TypeError):  # it cannot measure or concatenate every type
        if array.get_total_buffer_size() > array.nbytes + _ARROW_SLACK:
            return sys.modules["pyarrow"].concat_arrays([array]).__reduce__()
    return NotImplemented


def is_ordinary(dtype: np.dtype[Any]) -> bool:
    """Whether a container gives this dtype back exactly, with no package needed."""
    return dtype.kind in "biufcSU" and dtype.isnative and dtype.isbuiltin != 2 and dtype.itemsize > 0


def _is_raw_bytes(dtype: np.dtype[Any]) -> bool:
    """Whether this dtype is plain raw bytes, as which any dtype that is not ordinary travels."""
    return dtype.type is np.void and dtype.names is None and dtype.itemsize > 0


class Pickler(pickle.Pickler):
    most_arrays = COMPONENT_LIMIT  # any others stay in the pickle
    destination: Any = None  # the handle of the container that the object is for, if that is known

    def __init__(self) -> None:
        self.frames: list[bytes] = []
        self.arrays: list[Any] = [None]
        self.tensors: list[Sent] = []
        self._tensor_memory: Any = None  # the array that is pickled next, if it is a tensor's
        super().__init__(types.SimpleNamespace(write=self.frames.append), 5)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray:
            return self._beside(value) if value is self._tensor_memory else self.reduce_array(value)
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            return self._reduce_any_tensor(value)
        if reduce := _registered_reducer(kind):
            return reduce(value)
        if isinstance(value, (BaseException, np.ndarray)) and _pickles_by_default(kind):
            return _reduce_exception(value) if isinstance(value, BaseException) else _reduce_array_subclass(value)
        if (arrow := sys.modules.get("pyarrow")) and isinstance(value, getattr(arrow, "Array", ())):
            return _reduce_arrow_array(value)
        return NotImplemented

    def reduce_array(self, array: NDArray[Any]) -> Any:
        """The pickle recipe of an array, which keeps its dtype and the order of its axes in memory."""
        dtype = array.dtype
        if not array.flags.c_contiguous and (order := tensor_layout.memory_order(array)) != sorted(order):
            return np.transpose, (array.transpose(order), tuple(np.argsort(order).tolist()))
        if dtype.metadata is None and (is_ordinary(dtype) or _is_raw_bytes(dtype)):
            return self.set_aside(array)
        if dtype.hasobject or not dtype.itemsize:
            return NotImplemented
        return np.ndarray.view, (array.view(f"V{dtype.itemsize}"), dtype)

    def set_aside(self, array: Any) -> Any:
        """Has an array travel beside the pickle.

        Past an element's limits it stays inside, as a copy so that it arrives writable.
        """
        if len(self.arrays) < self.most_arrays and array.ndim <= RANK_LIMIT:
            return self._beside(array)
        return self.copy_of(array).__reduce_ex__(5)

    def copy_of(self, array: Any) -> Any:
        return array.copy()

    def _beside(self, array: Any) -> tuple[Any, ...]:
        self._tensor_memory = None
        self.arrays.append(array)
        return pickling._component, (len(self.arrays) - 1,)

    def _reduce_any_tensor(self, tensor: Any) -> Any:
        """The pickle recipe of a tensor. torch's own recipe for a view would hold the whole storage."""
        if tensor.requires_grad and not tensor.is_leaf:
            raise InvalidArgumentError(
                f"a tensor of shape {tuple(tensor.shape)} from {type(tensor.grad_fn).__name__} is inside an autograd "
                "graph, and its gradient could not flow back. Send tensor.detach(), or a module's state_dict()."
            )
        is_bare = type(tensor) is sys.modules["torch"].Tensor and not vars(tensor)
        if is_bare and tensors.is_dense_in_memory(tensor):
            return self.reduce_tensor(tensor)
        if is_bare and (tensor.is_quantized or tensor_layout.is_slice_on_a_device(tensor)):
            return tensor.detach().clone().requires_grad_(tensor.requires_grad).__reduce_ex__(5)
        if is_bare and tensor.requires_grad and tensor.layout is not sys.modules["torch"].strided:
            return type(tensor).requires_grad_, (tensor.detach(),)  # which torch's recipe for a sparse one drops
        return torch_internals.reduce_subclass(tensor, self.reduce_tensor) or NotImplemented

    def reduce_tensor(self, tensor: Any) -> tuple[Any, ...]:
        dtype, requires_grad = tensors.name_of(tensor.dtype), tensor.requires_grad
        tensor, bits = tensors.with_bits(tensor)
        strides = tensor_layout.unusual_strides(tensor, bits)
        self.tensors.append(Sent(len(self.arrays), bits, strides, tensor.data_ptr()))
        if strides is None:
            self._tensor_memory = bits
            return pickling.tensor_of, (bits, dtype, requires_grad)
        self._tensor_memory, strides = tensor_layout.own_memory(bits, strides)
        return pickling.strided_tensor, (self._tensor_memory, dtype, requires_grad, bits.shape, strides)


def pack(value: Any, pickler_class: type[Pickler] = Pickler, destination: Any = None) -> list[Any]:
    if plain := pack_plain(value, pickler_class.most_arrays, _DUMPS, _STAND_IN):
        return plain
    # Making a pickler costs more than pickling a small object. One that is in use is in nobody else's reach.
    pickler = _idle.pop(pickler_class, None) or pickler_class()
    pickler.destination = destination
    pickler.dump(value)
    pickler.destination = None
    arrays, pickler.arrays, body = pickler.arrays, [None], b"".join(pickler.frames)
    sent, pickler.tensors = pickler.tensors, []
    arrays[0] = np.frombuffer(body, _BYTE)
    if len(body) < _REUSE_BYTES:  # a memo never shrinks
        pickler.frames.clear()
        pickler.clear_memo()
        _idle[pickler_class] = pickler
    if not sent:
        return arrays
    # Only now is it known which tensors share memory. If any do, a second pickle says where each lies in it.
    is_tied = len(sent) > 1 and tensor_layout.tie(sent, arrays)
    if is_tied or len(arrays) > pickler_class.most_arrays or any(each.bits.ndim > RANK_LIMIT for each in sent):
        return pack(Call(unpack, arrays), pickler_class)
    return arrays


def pack_item(value: Any, what: str, index: int, pickler_class: type[Pickler] = Pickler) -> list[Any]:
    """Packs one of many items. An error names it by its index."""
    try:
        return pack(value, pickler_class)
    except MemoryError:
        raise
    except Exception as error:
        raise InvalidArgumentError(
            f"{what} {index} cannot be pickled, so it cannot be shared ({type(error).__name__}: {error}). "
            "Make it of plain data, arrays or tensors."
        ) from error


def unpack_taken(arrays: Any) -> Any:
    """Unpacks an object that has left its container. An error keeps the object, so that it is not lost."""
    try:
        if arrays[0].ndim == 2:  # the usual case of `unpack`, without its frame
            return pickle.loads(arrays[0], buffers=arrays[1:])
        return unpack(arrays)
    except BaseException as error:
        vars(error)["retry"] = functools.partial(unpack_taken, arrays)
        add_note(error, "The object has left its queue, and could not be unpickled. This error's retry() tries again.")
        raise


class MessagePickler(Pickler):
    """For what is on its way to another process, and not stored. A SharedArray goes as a handle."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is shared_array.SharedArray:
            return shared_array.as_handle(value, self.destination)
        return Pickler.reducer_override(self, value)


class WholePickler(Pickler):
    """Sets no array aside, so that `pickle.loads` alone gives the object."""

    most_arrays = 1


def dumps(value: Any) -> bytes:
    pickled: bytes = pack(value, WholePickler)[0].tobytes()
    return pickled
