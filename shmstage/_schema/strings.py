"""Variable-length bytes and str. A payload is one u64 length per item, then the items."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmstage._base.errors import DataLossError, InvalidArgumentError
from shmstage._schema.dtypes import DType, show


def encode(array: NDArray[Any], dtype: DType) -> bytes:
    items = array.ravel().tolist()
    wanted = bytes | bytearray if dtype.kind == "O" else str
    for item in items:
        if not isinstance(item, wanted):
            raise InvalidArgumentError(
                f"holds {type(item).__name__}, expected {show(dtype)}. For other objects use shmstage.Queue."
            )
    if dtype.kind == "T":
        try:
            items = list(map(str.encode, items))
        except UnicodeEncodeError as error:
            raise InvalidArgumentError(f"is not valid Unicode ({error.reason}). Stage it as bytes.") from None
    else:  # a bytearray could change its length, and a subclass misstate it
        items = [item if type(item) is bytes else memoryview(item).tobytes() for item in items]
    return b"".join([np.fromiter(map(len, items), np.uint64, len(items)).tobytes(), *items])


def decode(empty: NDArray[Any], payload: bytes) -> NDArray[Any]:
    start = 8 * empty.size
    lengths = np.frombuffer(payload, np.uint64, empty.size).tolist() if start <= len(payload) else []
    if start + sum(lengths) != len(payload):
        raise DataLossError("a stored string is damaged. Unlink the container.")
    items = [payload[a:b] for a, b in itertools.pairwise(itertools.accumulate(lengths, initial=start))]
    # Through an object array, because NumPy's fixed-width strings drop trailing NULs.
    empty.reshape(-1)[:] = np.fromiter(items if empty.dtype.kind == "O" else map(bytes.decode, items), object)
    return empty
