"""From samples to a batch, with the structure and dtypes of torch's default collation."""

import copy
import dataclasses
import sys
from collections import OrderedDict
from collections.abc import Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

import numpy as np

from shmstage._adapters.rows import Row
from shmstage._base import torch_internals
from shmstage._base.errors import InvalidArgumentError
from shmstage._loader.batch.rounding import Rounding
from shmstage._loader.batch.stack import AsTensor, RowStack, Stack, UnequalSamples, name_of
from shmstage._loader.options import Options
from shmstage._schema.tensors import is_plain_tensor
from shmstage._schema.values import to_array

_NUMBERS = (int, float, np.number, np.bool_)


def _is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _is_plain_container(value: Any) -> bool:
    kind = type(value)
    return kind in (dict, list, tuple, OrderedDict) or (kind.__base__ is tuple and hasattr(kind, "_fields"))


def _like(model: Any, children: Any) -> Any:
    """`children` (a dict or a list) in the type of `model`, where that type allows it."""
    if type(model) in (dict, list, tuple):
        return children
    if isinstance(model, tuple):
        return type(model)(*children) if hasattr(model, "_fields") else children
    try:
        if not isinstance(model, MutableMapping | MutableSequence):
            return type(model)(children)
        clone: Any = copy.copy(model)
        for key, child in children.items() if isinstance(children, dict) else enumerate(children):
            clone[key] = child
        return clone
    except TypeError:
        return children


def _fills_by_key(fills: Any, sample: Any, keys: list[Any], where: str) -> dict[Any, Any]:
    """The padding of each field of a sample. A value that is for no field would be ignored, so it is refused."""
    if not isinstance(fills, Mapping) and not _is_sequence(fills):
        return dict.fromkeys(keys, fills)
    positions = {name: position for position, name in enumerate(getattr(sample, "_fields", ()))}
    given = fills.items() if isinstance(fills, Mapping) else enumerate(fills)
    by_key = {positions.get(key, key): value for key, value in given}
    if unknown := [key for key in by_key if key not in keys]:
        raise InvalidArgumentError(
            f"padding_values has a value for {unknown[0]!r}, but {where} has only the fields {list(positions) or keys}."
        )
    return dict.fromkeys(keys) | by_key


def _holds_numbers(value: Any) -> bool:
    return type(value) is list and (not value or isinstance(value[0], _NUMBERS) or _holds_numbers(value[0]))


@dataclasses.dataclass(frozen=True)
class Collator:
    """The default collation, with padding.

    With `deferred`, stacked fields are left as Stack objects for the caller to write.
    """

    tensors: bool
    pad: bool = False
    padding_values: Any = None
    return_shapes: bool = False
    deferred: bool = False
    rounding: Rounding | None = None

    @classmethod
    def of(cls, options: Options, *, tensors: bool, deferred: bool) -> "Collator":
        rounding = Rounding(options.pad_to_multiple_of) if options.pad_to_multiple_of else None
        return cls(tensors, options.pad, options.padding_values, options.return_shapes, deferred, rounding)

    def __call__(self, samples: Sequence[Any]) -> Any:
        batch, shapes = self._collate(samples, "the sample", self.padding_values)
        return (batch, shapes) if self.return_shapes else batch

    def prepare(self, dataset: Any) -> None:
        """Looks at some samples of a map-style dataset, if dimensions are to be rounded and it has not yet."""
        if self.rounding and not self.rounding.is_surveyed and hasattr(dataset, "__len__"):
            self.rounding.survey(dataset, self)

    def convert(self, sample: Any) -> Any:
        """What becomes of a sample when there are no batches."""
        if self.tensors:
            return sys.modules["torch"].utils.data.default_convert(sample)
        if isinstance(sample, Mapping):
            return _like(sample, {key: self.convert(sample[key]) for key in sample})
        if _is_sequence(sample):
            return _like(sample, [self.convert(item) for item in sample])
        return _as_arrays([sample], "the sample")[0] if _is_tensor(sample) else sample

    def _collate(self, column: Sequence[Any], where: str, fills: Any) -> tuple[Any, Any]:
        if self.deferred and self.tensors and Row in map(type, column):
            if len({each.shape if type(each) is Row else None for each in column}) == 1:
                return AsTensor(RowStack(column), "float32"), None
            column = [each.tensor() if type(each) is Row else each for each in column]
        first = column[0]
        if self.tensors and self._is_left_to_torch(first):
            return self._other(column, where), None
        if isinstance(first, np.ndarray) or _is_tensor(first):
            return self._stack(column, where, fills)
        if isinstance(first, _NUMBERS):
            return self._numbers(column, where), self._shapes([()] * len(column))
        if isinstance(first, str | bytes):
            return column, None
        if self.pad and all(map(_holds_numbers, column)):
            return self._stack(_arrays_of(column, where), where, fills)
        if self.deferred and not _is_plain_container(first):
            # The container's own code would be handed fields that are not yet stacked.
            return dataclasses.replace(self, deferred=False)._collate(column, where, fills)
        if isinstance(first, Mapping):
            fields = {key: [sample[key] for sample in column] for key in first}
        elif isinstance(first, Sequence):
            if len(lengths := set(map(len, column))) > 1:
                raise UnequalSamples(
                    f"{where} has lengths {sorted(lengths)}, and each element in list of batch should be of equal "
                    "size. Pass pad=True for lists of numbers, or a collate_fn."
                )
            fields = dict(enumerate(zip(*column, strict=True)))  # type: ignore[arg-type]
        else:
            return self._other(column, where), None
        fills = _fills_by_key(fills, first, list(fields), where)
        done = {key: self._collate(field, f"{where}[{key!r}]", fills[key]) for key, field in fields.items()}

        def side(index: int) -> Any:
            children = {key: pair[index] for key, pair in done.items()}
            return _like(first, children if isinstance(first, Mapping) else list(children.values()))

        return side(0), side(1) if self.return_shapes else None

    def _is_left_to_torch(self, first: Any) -> bool:
        """Whether torch collates this field.

        We do only what we pad or can write straight into shared memory, and no registered type.
        """
        torch, kind = sys.modules["torch"], type(first)
        is_quicker = kind in (np.ndarray, torch.Tensor, int, float) or _is_plain_container(first)
        if not (is_quicker or self.pad or self.return_shapes):
            return True
        stacked_as_tensors = kind is np.ndarray and torch_internals.has_custom_collation(torch.Tensor)
        return stacked_as_tensors or torch_internals.has_custom_collation(kind)

    def _other(self, column: Sequence[Any], where: str) -> Any:
        if self.tensors:  # users may have taught torch more types
            return sys.modules["torch"].utils.data.default_collate(column)
        raise TypeError(
            f"{where} is {type(column[0]).__name__}, expected an array, a number, a string, a dict or a list. "
            "Convert it in the dataset, or pass a collate_fn."
        )

    def _numbers(self, column: Sequence[Any], where: str) -> Any:
        kinds = set(map(type, column))
        if self.tensors and len(kinds) > 1:
            return self._other(column, where)
        if not all(issubclass(kind, _NUMBERS) for kind in kinds):
            names = sorted(kind.__name__ for kind in kinds)
            raise TypeError(f"{where} mixes numbers with other things: {names}. Make the dataset's samples alike.")
        return self._wrapped(np.array(column, np.int64 if kinds == {int} else None))

    def _wrapped(self, array: Any) -> Any:
        if self.tensors and self.deferred and _is_ordinary(array.dtype):
            return AsTensor(array, name_of(array.dtype))
        return sys.modules["torch"].from_numpy(array) if self.tensors else array

    def _shapes(self, shapes: list[Any]) -> Any:
        return self._wrapped(np.array(shapes, np.int64)) if self.return_shapes else None

    def _stack(self, rows: Sequence[Any], where: str, fill: Any) -> tuple[Any, Any]:
        kinds = set(map(type, rows))
        least = self.rounding.shape(where, [tuple(np.shape(row)) for row in rows]) if self.rounding else None
        plain = len(kinds) == 1 and (kinds == {np.ndarray} or (self.tensors and is_plain_tensor(rows[0])))
        if not plain or len({row.dtype for row in rows}) > 1:
            is_subclass = len(kinds) == 1 and _is_tensor(rows[0]) and not plain
            if self.tensors and (is_subclass or not self.pad):
                padded = _padded_by_torch(rows, fill or 0, least) if self.pad else rows
                return self._other(padded, where), self._shapes([tuple(row.shape) for row in rows])
            rows = _as_arrays(rows, where)
            common = np.result_type(*{row.dtype for row in rows})
            rows = [row.astype(common, copy=False) for row in rows]
        if isinstance(rows[0], np.ndarray) and not _is_ordinary(rows[0].dtype):
            shapes = [row.shape for row in rows]
            if self.pad and len({*shapes, least or shapes[0]}) > 1 and not self.tensors and not rows[0].dtype.hasobject:
                padding = np.zeros((), rows[0].dtype) if fill is None else fill
                return Stack(rows, where, False, padding, least).built(), self._shapes(shapes)
            return self._other(rows, where) if self.tensors else np.stack(rows), self._shapes(shapes)
        stack = Stack(rows, where, self.tensors, (0 if fill is None else fill) if self.pad else None, least)
        if self.deferred:
            return AsTensor(stack, stack.tensor_dtype) if stack.tensor_dtype else stack, self._shapes(stack.row_shapes)
        # Outside a worker, torch stacks rows whose channels are last in memory into a batch that is so too.
        strided = self.tensors and not self.pad and type(rows[0]) is np.ndarray and _is_permuted(rows[0])
        return self._other(rows, where) if strided else stack.built(), self._shapes(stack.row_shapes)


def _padded_by_torch(rows: Sequence[Any], fill: Any, least: tuple[int, ...] | None) -> Sequence[Any]:
    """Pads tensors with torch's operations, because a subclass of tensor decides for itself what those give."""
    shapes = {tuple(row.shape) for row in rows} | {least or tuple(rows[0].shape)}
    if len(set(map(len, shapes))) > 1 or len(shapes) == 1:
        return rows
    largest, pad = list(map(max, *shapes)), sys.modules["torch"].nn.functional.pad
    lacking = ([most - size for most, size in zip(largest, row.shape, strict=True)][::-1] for row in rows)
    return [
        pad(row, [side for end in ends for side in (0, end)], value=fill)
        for row, ends in zip(rows, lacking, strict=True)
    ]


def _as_arrays(rows: Sequence[Any], where: str) -> list[Any]:
    try:
        return [to_array(row, None) for row in rows]
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{where} {error}") from error.__cause__


def _is_ordinary(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" and dtype.isbuiltin != 2 and dtype.char not in "gG"


def _is_permuted(row: Any) -> bool:
    return row.ndim > 2 and row.dtype.isnative and min(row.strides) > 0 and not row.flags.c_contiguous


def _arrays_of(lists: Sequence[Any], where: str) -> list[Any]:
    try:
        arrays = [np.array(numbers) for numbers in lists]
    except ValueError:
        raise UnequalSamples(f"{where} is ragged within one sample. Make it an array, or pass a collate_fn.") from None
    # An empty list has no dtype of its own.
    dtype = np.result_type(*{array.dtype for array in arrays if array.size} or {np.dtype(np.int64)})
    return [array.astype(dtype, copy=False) for array in arrays]
