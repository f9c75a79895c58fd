"""One field of a batch, whose rows are copied only once it is known where to."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmstage import _core
from shmstage._adapters.rows import Row, stack_interleaved
from shmstage._base.errors import InvalidArgumentError
from shmstage._containers.pickling import tensor_of
from shmstage._schema import tensors
from shmstage._schema.tensors import tensor_bits
from shmstage._schema.values import to_padding


@functools.lru_cache
def name_of(dtype: np.dtype[Any]) -> str:
    """A dtype's name, cached. NumPy works it out anew each time, which shows in small batches."""
    return dtype.name


class AsTensor:
    """An array or a Stack that becomes a tensor once it has reached the reader."""

    def __init__(self, source: Any, dtype: str) -> None:
        self._source, self._dtype = source, dtype

    def __reduce__(self) -> tuple[Any, ...]:
        return tensor_of, (self._source, self._dtype, False)


class Stack:
    """Rows of one dtype: all arrays, or all plain tensors. `fill` is None unless they may be padded.

    `least` is a shape that they are padded to, even if they are all alike.
    """

    def __init__(
        self, rows: Sequence[Any], where: str, as_tensor: bool, fill: Any, least: tuple[int, ...] | None = None
    ) -> None:
        first = rows[0]
        self._of_tensors = not isinstance(first, np.ndarray)
        self.dtype: np.dtype[Any] = (tensor_bits(first) if self._of_tensors else first).dtype.newbyteorder("=")
        name = tensors.name_of(first.dtype) if self._of_tensors else name_of(self.dtype)
        self.tensor_dtype = name if as_tensor else None
        self.row_shapes = [row.shape for row in rows]
        self._rows, self._fill = rows, None
        shape = tuple(first.shape)
        if len(different := set(self.row_shapes)) > 1:
            other = next(tuple(found) for found in self.row_shapes if found != shape)
            if fill is None or len(set(map(len, different))) > 1:
                remedy = "Pass pad=True, or a collate_fn." if fill is None else "Padding needs one rank."
                raise UnequalSamples(
                    f"{where} has shapes {shape} and {other} in one batch, and stack expects each tensor to be equal "
                    f"size. {remedy}"
                )
        if len(different := different | {least or first.shape}) > 1:
            shape = tuple(map(max, zip(*different, strict=True)))
            self._fill = self._checked_fill(fill, where)
        self.shape = (len(rows), *shape)
        self.ndim = len(self.shape)

    def _checked_fill(self, fill: Any, where: str) -> NDArray[Any]:
        try:
            if self._of_tensors and tensors.name_of(self._rows[0].dtype) != self.dtype.name:  # NumPy has only its bits
                return tensor_bits(self._rows[0].new_full((), fill))
            return to_padding(fill.item() if isinstance(fill, np.generic) else fill, self.dtype).reshape(())
        except ValueError as error:
            raise InvalidArgumentError(f"the padding of {where} {error}") from None

    def write(self, out: NDArray[Any]) -> None:
        if self._fill is not None:
            rows = map(tensor_bits, self._rows) if self._of_tensors else self._rows
            _core.pad_rows_into(out, tuple(rows), self._fill.astype(self.dtype).tobytes())
        elif self._of_tensors:
            if not stack_interleaved(self._rows, out):
                sys.modules["torch"].stack(self._rows, out=tensor_of(out, tensors.name_of(self._rows[0].dtype), False))
        elif self.ndim > 1:
            np.concatenate(self._rows, out=out.reshape(self.shape[0] * self.shape[1], *self.shape[2:]))
        else:
            out[:] = self._rows

    def built(self) -> Any:
        if self._of_tensors and self._fill is None:
            return sys.modules["torch"].stack(self._rows)  # keeps gradients
        out = np.empty(self.shape, self.dtype)
        self.write(out)
        return tensor_of(out, self.tensor_dtype, False) if self.tensor_dtype else out


class RowStack(Stack):
    """Images of one size, whose floats are made only as they are written into the batch."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows, self.dtype, self.shape, self.ndim = rows, np.dtype(np.float32), (len(rows), *rows[0].shape), 4

    def write(self, out: NDArray[Any]) -> None:
        for target, row in zip(out, self._rows, strict=True):
            row.write(target)


class UnequalSamples(InvalidArgumentError, RuntimeError):
    """The samples of a batch cannot be stacked. It is a RuntimeError, as in torch."""
