"""Writing images straight into their batch."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shmstage import _pixels
from shmstage._schema.tensors import tensor_bits


@dataclasses.dataclass(frozen=True)
class Row:
    """A float32 tensor that is yet to be looked up. Only the default collation ever sees one.

    Attributes:
        source: An image's bytes, which nothing can change.
        tensor: Makes the tensor, where it cannot be written into a batch.
    """

    source: Any
    table: Any
    tensor: Callable[[], Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.table), *self.source.shape[:2]

    def write(self, out: Any) -> None:
        _pixels.look_up(out, self.source, self.table, True)


def stack_interleaved(rows: Sequence[Any], out: Any) -> bool:
    """Stacks float32 tensors whose three channels change fastest in memory, or returns False for any others.

    torch takes several times as long to transpose them.
    """
    if out.ndim != 4 or out.shape[1] != 3 or out.dtype != np.float32 or not out.size:
        return False
    if any(row.stride() != (1, 3 * out.shape[3], 3) for row in rows):
        return False
    for target, row in zip(out, rows, strict=True):
        _pixels.to_planes(target, tensor_bits(row).transpose(1, 2, 0))
    return True
