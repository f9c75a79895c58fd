"""One input value as an array. No cast that could change a value is made.

Messages here continue a sentence that begins with the component's name.
"""

import datetime
import math
import numbers
import reprlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmstage._base import torch_internals
from shmstage._base.arguments import MEMORY_BYTES
from shmstage._base.errors import InvalidArgumentError
from shmstage._core import RANK_LIMIT
from shmstage._schema import dtypes, tensors
from shmstage._schema.dtypes import DType

_SEQUENCES = (list, tuple, range)
_LEAVES = (numbers.Number, bytes, bytearray, str, datetime.date, datetime.timedelta, np.generic)
_BYTES_TO_CONVERT = 48  # at the peak, for each Python number
_FINE_UNITS = ("ms", "us", "ns", "ps", "fs")
_FAILURES = (TypeError, ValueError, OverflowError, RuntimeError, BufferError)


def _from_torch(tensor: Any) -> NDArray[Any]:
    if torch_internals.wraps_other_tensors(tensor):
        raise BufferError(f"a {type(tensor).__name__} has no memory of its own")
    if not tensors.is_dense_in_memory(tensor):
        raise BufferError(f"it is a {tensor.layout} tensor of {tensor.dtype} on {tensor.device}")
    bits, name = tensors.tensor_bits(tensor), tensors.name_of(tensor.dtype)
    if name.startswith(("bfloat16", "float8_")):
        return bits.view(dtypes.ml_dtype(name))
    if name != bits.dtype.name:
        raise TypeError(f"NumPy has no {name}")
    return bits


def _as_array(value: Any) -> NDArray[Any]:
    if isinstance(value, np.ndarray | np.generic):
        if hasattr(type(value), "mask"):  # not of the value, where a recarray has its fields
            raise InvalidArgumentError("is a masked array, whose mask would be lost. Pass value.filled().")
        return np.asarray(value)
    try:
        if hasattr(value, "resolve_conj"):
            return _from_torch(value)
        only_dlpack = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
        array = np.from_dlpack(value) if only_dlpack else np.asarray(value)
    except InvalidArgumentError:
        raise
    except _FAILURES as error:
        raise InvalidArgumentError(f"is not a dense array in CPU memory: {error}") from error
    if array.dtype.kind == "O" and not array.ndim:
        raise InvalidArgumentError(
            f"is {type(value).__name__}, expected an array, a number or a list. For objects use shmstage.Queue."
        )
    return array


def _require_lossless(source: DType, target: DType) -> None:
    if not dtypes.is_lossless(source, target):
        raise InvalidArgumentError(
            f"has dtype {source}, expected {dtypes.show(target)}. "
            f"That cast {'is not made for records' if target.names else 'could change values'}; "
            "if you mean it, use astype()."
        )


def outer_shape(value: Any) -> tuple[int, ...]:
    """The shape of nested lists, tuples and ranges, going by the first item of each."""
    shape: list[int] = []
    while isinstance(value, _SEQUENCES) and value and len(shape) < RANK_LIMIT:
        shape.append((value[-1] - value[0]) // value.step + 1 if isinstance(value, range) else len(value))
        value = value[0]
    return tuple(shape)


def _require_convertible(sequence: Any) -> None:
    """Refuses a sequence with more items than memory holds.

    NumPy cannot be interrupted, and a range can be of any size.
    """
    if math.prod(outer_shape(sequence)) * _BYTES_TO_CONVERT > MEMORY_BYTES:
        raise InvalidArgumentError("has more items than there is memory to convert. Pass an array, or fewer.")


def _from_range(value: range, dtype: DType | None) -> NDArray[Any] | None:
    """A range as an array, with no Python int for each item; or None unless int64 holds it."""
    if not value or max(abs(value.start), abs(value.stop), abs(value.step)) >= 2**62:
        return None
    ends = _from_python([value[0], value[-1]], dtype)
    if ends.dtype.kind not in "iu":
        return None
    array = np.arange(len(value), dtype=np.int64)
    array *= value.step
    array += value.start
    return array.astype(ends.dtype, copy=False)


def _survey(value: Any, target: DType | None, depth: int = 0) -> set[type]:
    """The types of the scalars in nested lists. Arrays among them follow the rule for arrays."""
    if isinstance(value, _LEAVES):
        return {type(value)}
    if not isinstance(value, _SEQUENCES):
        dtype = _as_array(value).dtype
        if target is not None:
            _require_lossless(dtype, target)
        return {dtype.type}
    if depth >= RANK_LIMIT:
        raise InvalidArgumentError(f"is nested more than {RANK_LIMIT} deep, which is the highest rank")
    if isinstance(value, range):
        _require_convertible(value)
        return {int} if value else set()
    types = set(map(type, value))
    if all(issubclass(kind, _LEAVES) for kind in types):
        return types
    return set().union(*(_survey(item, target, depth + 1) for item in value))


def _without_tensors(value: Any) -> Any:
    """Nested lists with an array in place of each tensor, which NumPy would leave unable to grow."""
    if isinstance(value, list | tuple):
        return list(map(_without_tensors, value))
    return _as_array(value) if hasattr(value, "resolve_conj") else value


def _natural_dtype(value: Any, types: set[type]) -> DType:
    for kind, dtype in ((bytes | bytearray, dtypes.BYTES), (str, dtypes.STR)):
        if types and all(issubclass(found, kind) for found in types):
            return dtype
    natural = np.array(value).dtype
    if natural.kind in "OSU":
        raise ValueError("no one dtype holds it")
    return natural


def _to_inexact(value: Any, types: set[type], dtype: DType) -> NDArray[Any]:
    """Converts to a float or complex dtype.

    Fractions may round, but integers must stay exact and nothing may overflow.
    """
    if any(issubclass(kind, str | bytes | bytearray | np.datetime64 | np.timedelta64) for kind in types):
        raise TypeError("it is not a number")
    if dtype.kind != "c" and any(issubclass(kind, complex | np.complexfloating) for kind in types):
        raise TypeError("it is complex")
    wide = np.array(value, np.clongdouble if dtype.kind == "c" else np.longdouble)
    array = (wide.astype(float) if dtypes.is_ml(dtype) else wide).astype(dtype)
    back = array.astype(float) if dtypes.is_ml(dtype) else array
    if ((np.isfinite(wide) != np.isfinite(back)) | (np.isnan(wide) != np.isnan(back))).any():
        raise OverflowError("it is out of range")
    if any(issubclass(kind, numbers.Integral) for kind in types):
        rounded = np.array(value, object)[back != wide]
        if any(isinstance(item, numbers.Integral) for item in rounded):
            raise ValueError("an integer would be rounded")
    return array


def _cast_exactly(given: NDArray[Any], dtype: DType) -> NDArray[Any]:
    array = given.astype(dtype)
    if not np.array_equal(array.astype(given.dtype), given, equal_nan=dtype.kind in "mM"):
        raise ValueError("a value would change")
    return array


def _to_times(value: Any, dtype: DType) -> NDArray[Any]:
    """Converts to dates or durations."""
    given = np.array(value, f"{dtype.kind}8")
    # NumPy has taken all items to the finest unit among them. It says nothing if one has overflowed, or had no unit.
    if np.datetime_data(given.dtype)[0] in _FINE_UNITS:
        in_seconds = np.array(value, f"{dtype.kind}8[s]")
        if not np.array_equal(given.astype(in_seconds.dtype), in_seconds, equal_nan=True):
            raise OverflowError(f"an item is out of the range of {given.dtype}")
    array = _cast_exactly(given, dtype)
    if not np.array_equal(array, np.array(value, dtype), equal_nan=True):
        raise ValueError("a number stands among items of another unit, so give each its unit")
    return array


def _to_exact(value: Any, types: set[type], dtype: DType) -> NDArray[Any]:
    if dtype.kind in "ium" and types <= {int, bool}:
        return np.array(value, dtype)
    if any(issubclass(kind, complex | np.complexfloating) for kind in types):
        raise TypeError("it is complex")
    if others := types & ({np.datetime64, np.timedelta64} - {dtype.type}):
        raise TypeError(f"it has a {others.pop().__name__}")
    return _to_times(value, dtype) if dtype.kind in "mM" else _cast_exactly(np.array(value, object), dtype)


def _is_records(value: Any, depth: int = 0) -> bool:
    """Whether nested lists hold only records. NumPy would copy a plain number into every field."""
    if isinstance(value, list):
        return depth < RANK_LIMIT and all(_is_records(item, depth + 1) for item in value)
    return isinstance(value, tuple) or (isinstance(value, np.ndarray | np.void) and value.dtype.names is not None)


def _to_structured(value: Any, dtype: DType) -> NDArray[Any]:
    names = dtype.names or ()
    if len(names) > 1 and not _is_records(value):
        raise TypeError("each record must be a tuple, with a value for each field")
    given = np.array(value, [(name, object, dtype[name].shape) for name in names])
    array = np.zeros(given.shape, dtype)
    for name in names:
        array[name] = to_array(given[name].tolist(), dtype[name].base)
    return array


def _from_python(value: Any, dtype: DType | None) -> NDArray[Any]:
    if isinstance(value, _SEQUENCES):
        _require_convertible(value)
    if dtype is not None and dtype.names:
        return _to_structured(value, dtype)
    if isinstance(value, range) and (array := _from_range(value, dtype)) is not None:
        return array
    types = _survey(value, dtype)
    if torch_internals.is_loaded() and any(issubclass(kind, np.generic) for kind in types):
        value = _without_tensors(value)
    dtype = _natural_dtype(value, types) if dtype is None else dtype
    if dtypes.is_variable(dtype):
        given = np.array(bytes(value) if isinstance(value, bytearray) else value, object)
        return given.astype(dtype) if dtype.kind == "T" and types == {str} else given
    inexact = "float" in dtype.name or dtype.kind == "c"
    with np.errstate(all="ignore"):
        return (_to_inexact if inexact else _to_exact)(value, types, dtype)


def to_array(value: Any, dtype: DType | None) -> NDArray[Any]:
    """An array that casts to `dtype` without loss. It shares memory with `value` where it can."""
    if dtype is not None and type(value) in (np.float64, np.complex128):  # which are Python numbers too
        value = value.item()
    if isinstance(value, np.generic) or not isinstance(value, _LEAVES + _SEQUENCES):
        array = _as_array(value)
        if dtype is not None:
            _require_lossless(array.dtype, dtype)
        return array
    try:
        return _from_python(value, dtype)
    except InvalidArgumentError:
        raise
    except _FAILURES as error:
        target = "an array" if dtype is None else dtypes.show(dtype)
        shown = "an integer" if isinstance(value, int) and abs(value) > 1e40 else reprlib.repr(value)
        raise InvalidArgumentError(f"is {shown}, which does not fit {target}: {error}") from None


def to_padding(value: Any, dtype: DType) -> NDArray[Any]:
    """Like `to_array`, but one value may stand for every field of a record."""
    if dtype.names and isinstance(value, _LEAVES) and not isinstance(value, np.generic):
        value = tuple(to_padding(value, dtype[name].base).item() for name in dtype.names)
    return to_array(value, dtype)
