"""Which bytes of a tensor are sent, with which strides, and which tensors of one object share memory."""

import itertools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmstage._containers import pickling
from shmstage._core import bytes_around

Strides = tuple[int, ...]  # in items, as torch counts them


class Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._recipe = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe


class Sent(NamedTuple):
    """A tensor that has been pickled."""

    position: int  # among the arrays that travel beside the pickle
    bits: NDArray[Any]
    strides: Strides | None  # None for those of a new tensor
    address: int


def _usual_strides(shape: tuple[int, ...]) -> Strides:
    return tuple(math.prod(size or 1 for size in shape[axis + 1 :]) for axis in range(len(shape)))


def unusual_strides(tensor: Any, bits: NDArray[Any]) -> Strides | None:
    """A tensor's strides, or None if they are the usual ones.

    Those of axes of size 1 count, since torch tells channels_last by them.
    """
    if bits.flags.c_contiguous and bits.size and 1 not in bits.shape:
        return None
    strides: Strides = tensor.stride()
    return None if strides == _usual_strides(bits.shape) else strides


def memory_order(array: NDArray[Any]) -> list[int]:
    """An array's axes, from the one with the longest stride. An axis that takes no memory keeps its position."""
    placed = [axis for axis in range(array.ndim) if array.shape[axis] > 1 and array.strides[axis]]
    ordered = iter(sorted(placed, key=lambda axis: -abs(array.strides[axis])))
    return [next(ordered) if axis in placed else axis for axis in range(array.ndim)]


def _span(bits: NDArray[Any]) -> int:
    """The bytes from the start of an array's first item to the end of its last."""
    if bits.flags.c_contiguous:
        return bits.nbytes
    return bits.itemsize + sum((size - 1) * stride for size, stride in zip(bits.shape, bits.strides, strict=True))


def _without_repeats(bits: NDArray[Any]) -> NDArray[Any]:
    return bits[(*(slice(None if stride else 1) for stride in bits.strides), ...)]


def own_memory(bits: NDArray[Any], strides: Strides) -> tuple[NDArray[Any], Strides]:
    """An array with the tensor's items, and the tensor's strides once that array is contiguous."""
    order = sorted(range(bits.ndim), key=lambda axis: -strides[axis])
    own = (_without_repeats(bits) if 0 in strides else bits).transpose(order)
    if own.flags.c_contiguous:
        return own, strides
    if (span := _span(bits)) <= own.nbytes:  # overlapping windows
        return bytes_around(bits, 0, span).view(bits.dtype), strides
    without_gaps = dict(zip(order, _usual_strides(own.shape), strict=True))
    return own, tuple(stride and without_gaps[axis] for axis, stride in enumerate(strides))


def is_slice_on_a_device(tensor: Any) -> bool:
    is_strided = tensor.layout is sys.modules["torch"].strided and not tensor.is_nested
    return bool(is_strided and not tensor.is_cpu and tensor.untyped_storage().nbytes() > tensor.nbytes)


def _overlapping(sent: list[Sent]) -> Iterator[tuple[list[Sent], int]]:
    """Each group of two or more tensors whose ranges of addresses overlap, with the end of those."""
    group: list[Sent] = []
    end = 0
    for each in sorted((each for each in sent if each.bits.size), key=lambda each: each.address):
        if each.address >= end:
            if len(group) > 1:
                yield group, end
            group = []
        group.append(each)
        end = max(end, each.address + _span(each.bits))
    if len(group) > 1:
        yield group, end


def tie(sent: list[Sent], arrays: list[Any]) -> bool:
    """Has tensors that share memory arrive so, by replacing their entries of `arrays`. Returns whether any do."""
    is_tied = False
    for group, end in _overlapping(sent):
        has_gaps = end - group[0].address > sum(_without_repeats(each.bits).nbytes for each in group)
        if has_gaps and not any(np.shares_memory(a.bits, b.bits) for a, b in itertools.combinations(group, 2)):
            continue  # such as two columns of a matrix
        is_tied, alignment = True, max(each.bits.itemsize for each in group)
        start = group[0].address // alignment * alignment
        block = bytes_around(group[0].bits, start - group[0].address, end - start)
        for each in group:
            shape = each.bits.shape if each.strides is None else (_span(each.bits) // each.bits.itemsize,)
            part = Call(pickling.part_of, block, each.address - start, each.bits.dtype.str, shape)
            arrays[each.position] = part if each.strides is None else (part, each.strides)
    return is_tied
