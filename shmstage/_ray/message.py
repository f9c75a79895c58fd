"""A request as the arguments of an actor call.

Ray sends an argument under 100 KB inside the call, and a larger one through its object store, which takes
milliseconds more. So a request of modest size goes in pieces, and only a large one through the store.
"""

import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import cloudpickle

PIECE_BYTES = 96_000
INLINE_BYTES = 4_000_000


class Request(NamedTuple):
    session: str
    number: int  # of this call, in its session
    received: list[int]  # earlier reads whose answers have arrived, so that they will not be withdrawn
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def wrap(request: Request) -> Sequence[Any]:
    arrays: list[pickle.PickleBuffer] = []
    pickled = cloudpickle.dumps(request, 5, arrays.append)
    if len(pickled) + sum(array.raw().nbytes for array in arrays) > INLINE_BYTES:
        return [request]
    whole = cloudpickle.dumps(request, 5) if arrays else pickled
    return [whole[start : start + PIECE_BYTES] for start in range(0, len(whole), PIECE_BYTES)]


def unwrap(pieces: Sequence[Any]) -> Request:
    request: Request = pickle.loads(b"".join(pieces)) if type(pieces[0]) is bytes else pieces[0]
    return request
