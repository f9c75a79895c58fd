"""The dtypes that can be staged, their stored text, and which casts change no value."""

import functools
import json
import warnings
from typing import Any

import numpy as np

from shmstage._base.arguments import refuse
from shmstage._base.errors import DataLossError, InvalidArgumentError

DType = np.dtype[Any]

BYTES: DType = np.dtype(object)
STR: DType = np.dtypes.StringDType()
_ML_PREFIX = "ml_dtypes."  # the core looks for it too
_ML_NAMES = ("bfloat16", "float8_", "float6_", "float4_", "int4", "uint4", "int2", "uint2")
_FULL_NAMES = frozenset(np.dtype(code).name for code in "?bhiqBHIQefdgFDGSUO")


def is_variable(dtype: DType) -> bool:
    return dtype.kind in "OT"


def is_ml(dtype: DType) -> bool:
    return dtype.type.__module__ == "ml_dtypes"


def ml_dtype(name: str) -> DType:
    try:
        import ml_dtypes
    except ImportError:
        raise InvalidArgumentError(f"dtype {name} needs a package: pip install ml_dtypes") from None
    dtype: DType = np.dtype(getattr(ml_dtypes, name))
    return dtype


def _is_plain(dtype: DType) -> bool:
    if dtype.fields is not None:
        return all(len(field) == 2 and _is_plain(field[0].base) for field in dtype.fields.values())
    return dtype.kind in "biufcmMSUV" and dtype.isbuiltin != 2 and dtype.subdtype is None


def _is_pair_of_dtypes(spec: tuple[Any, Any]) -> bool:
    """Whether this is a pair of dtypes, which NumPy would take for the first seen as the second.

    Its other pairs give a size or a shape.
    """
    return not all(isinstance(size, int | np.integer) for size in (spec[1] if type(spec[1]) is tuple else spec[1:]))


def _numpy_takes(spec: Any) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of spellings that NumPy has deprecated
            np.dtype(spec)
    except (TypeError, ValueError, LookupError, AttributeError, SyntaxError, OverflowError, RecursionError):
        return False
    return True


def _is_a_dtypes_name(name: Any) -> bool:
    if not isinstance(name, str):
        return False
    return name == "string" or name.startswith(_ML_NAMES) or name in _FULL_NAMES


def is_one_dtype(spec: Any) -> bool:
    """Whether a dict, list or tuple is NumPy's way to write one dtype, and not a nest of several."""
    is_pair = isinstance(spec, tuple) and len(spec) == 2
    if is_pair and not isinstance(spec[1], list | dict):
        return not _is_pair_of_dtypes(spec)
    if not spec or not _numpy_takes(spec):
        return False
    # NumPy takes [("float32", "int32")] for one field that is named float32.
    fields = spec[1] if is_pair else spec
    return not isinstance(fields, list) or not all(len(field) == 2 and _is_a_dtypes_name(field[0]) for field in fields)


def is_one_outermost_dtype(spec: list[Any] | tuple[Any, ...]) -> bool:
    """`is_one_dtype` for the whole of `dtypes`. It refuses a list that could be either fields or pairs of dtypes."""
    if not is_one_dtype(spec):
        return False
    if isinstance(spec, list) and all(len(field) == 2 and _numpy_takes(field[0]) for field in spec):
        raise InvalidArgumentError(
            f"dtypes {spec!r} could be the fields of one structured dtype, or pairs of dtypes. For the first, wrap it "
            'in np.dtype(). For the second, use full names such as "int8".'
        )
    return True


def parse(spec: Any) -> DType:
    """The native dtype that `spec` names."""
    name = str(spec).removeprefix("torch.") if type(spec).__module__ == "torch" else spec
    try:
        if isinstance(name, str) and name.startswith(_ML_NAMES):
            return ml_dtype(name)
        if name is None:
            raise TypeError
        dtype: DType = BYTES if isinstance(name, str) and name == "string" else np.dtype(name)
    except InvalidArgumentError:
        raise
    except (TypeError, ValueError, AttributeError, SyntaxError, OverflowError):
        raise refuse("dtype", spec, 'a dtype such as "float32"; wrap a structured one in np.dtype()') from None
    if is_variable(dtype) or (dtype.kind in "SU" and not dtype.itemsize):
        return BYTES if dtype.kind in "OS" else STR
    if is_ml(dtype):
        return dtype
    if not _is_plain(dtype) or not dtype.itemsize:
        raise refuse("dtype", dtype, "one of fixed size, with no objects, titles or shape of its own")
    if dtype.kind in "mM" and np.datetime_data(dtype)[0] == "generic":
        raise refuse("dtype", dtype, f'one with a unit, such as "{dtype.name}[ns]"')
    native = dtype.newbyteorder("=")
    # As it will be stored. NumPy's own instance, where it has one, also lets the core compare pointers.
    return _rebuild(_describe(native))


def show(dtype: DType) -> str:
    return {"O": "bytes", "T": "str"}.get(dtype.kind) or str(dtype)


def _describe(dtype: DType) -> Any:
    if dtype.fields is None:
        return dtype.str
    fields = [[name, _describe(field[0].base), field[0].shape, field[1]] for name, field in dtype.fields.items()]
    return [dtype.itemsize, fields]


def _rebuild(described: Any) -> DType:
    if isinstance(described, str):
        return np.dtype(described)
    itemsize, fields = described
    spec: Any = {
        "names": [field[0] for field in fields],
        "formats": [(_rebuild(field[1]), tuple(field[2])) for field in fields],
        "offsets": [field[3] for field in fields],
        "itemsize": itemsize,
    }
    rebuilt: DType = np.dtype(spec)
    return rebuilt


MOST_REMEMBERED = 256  # dtypes. Records of text may each have one of their own.


def _remember(table: dict[Any, Any], key: Any, value: Any) -> None:
    if len(table) >= MOST_REMEMBERED:
        table.clear()
    table[key] = value


class _Texts(dict[DType, bytes]):
    def __missing__(self, dtype: DType) -> bytes:
        if is_variable(dtype) or is_ml(dtype):
            text = (show(dtype) if is_variable(dtype) else _ML_PREFIX + dtype.name).encode()
        else:
            text = (dtype.str if dtype.fields is None else json.dumps(_describe(dtype))).encode()
        _remember(self, dtype, text)
        return text


TEXTS = _Texts()
"""The dtypes that have been approved lately. The core reads it."""


def text_of(dtype: DType) -> bytes:
    return TEXTS[dtype]


class _ByText(dict[bytes, DType]):
    def __missing__(self, stored: bytes) -> DType:
        text = stored.decode(errors="replace")
        if text.startswith(_ML_PREFIX):
            ml_dtype("bfloat16")  # a missing package is not damage
        try:
            dtype = parse(_rebuild(json.loads(text)) if text[0] == "[" else text.removeprefix(_ML_PREFIX))
        except (TypeError, ValueError, LookupError, SyntaxError, OverflowError, RecursionError):
            raise DataLossError(f"the stored dtype {text[:80]!r} is damaged. Unlink the container.") from None
        _remember(self, stored, dtype)
        return dtype


BY_TEXT = _ByText()


def _keeps_every_value(source: DType, target: DType) -> bool:
    """Whether a cast loses no value. It tries them all, because ml_dtypes calls some lossy casts safe."""
    if source.itemsize > 2 or not all(is_ml(dtype) or dtype.kind in "biufc" for dtype in (source, target)):
        return False
    values = np.arange(2 if source.kind == "b" else 256**source.itemsize, dtype=f"u{source.itemsize}").view(source)
    with np.errstate(all="ignore"):
        return np.can_cast(source, target, "same_kind") and np.array_equal(
            values.astype(complex), values.astype(target).astype(complex), equal_nan=True
        )


@functools.lru_cache(maxsize=1024)
def is_lossless(source: DType, target: DType) -> bool:
    if is_variable(source) or is_variable(target):
        return source.kind in {"O": "OS", "T": "TUO"}.get(target.kind, "")
    if is_ml(source) or is_ml(target):
        return source == target or _keeps_every_value(source, target)
    if source.kind in "iu" and target.kind in "fc":
        return bool(8 * source.itemsize - (source.kind == "i") <= np.finfo(target).nmant + 1)
    if (source.kind in "biufc" and target.kind in "biufc") or source.kind == target.kind in "SU":
        return np.can_cast(source, target, "safe")
    return source.newbyteorder("=") == target
