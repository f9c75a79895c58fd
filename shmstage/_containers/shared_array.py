"""SharedArray: a NumPy array that every process may write to."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, TypedDict

import numpy as np

from shmstage._base.arguments import refuse, spelled_out
from shmstage._base.errors import InvalidArgumentError
from shmstage._broker import array_file, handle, kinds
from shmstage._containers import array_memory
from shmstage._containers.array_memory import Use
from shmstage._containers.options import Request
from shmstage._schema import dtypes
from shmstage._schema.schema import Schema, parse_shape
from shmstage._schema.values import to_array

if TYPE_CHECKING:
    from typing_extensions import Unpack

COMPARED_BYTES = 1 << 20  # at a time
# The methods of ndarray that give a copy of the caller's class.
_COPYING = (
    "__copy__", "__deepcopy__", "argmax", "argmin", "argpartition", "argsort", "astype", "byteswap", "choose",
    "compress", "copy", "dot", "flatten", "ravel", "repeat", "reshape", "round", "searchsorted", "take",
)  # fmt: skip


class ArrayOptions(TypedDict, total=False):
    shared_name: str
    container: str
    mode: int
    temporary: bool | None
    if_exists: Literal["attach", "error", "replace"] | None


_DEFAULTS: ArrayOptions = {"shared_name": "", "container": "", "mode": 0o600, "temporary": True, "if_exists": None}


def _use_behind(array: Any) -> Use | None:
    while array is not None and type(array) is not Use:
        array = getattr(array, "base", None)
    return array


def _plain_unless_shared(result: Any) -> Any:
    return result.view(np.ndarray) if type(result) is SharedArray and not _use_behind(result) else result


def _giving_plain_copies(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        return _plain_unless_shared(method(*args, **kwargs))

    return call


class SharedArray(np.ndarray[Any, Any]):
    """A NumPy array that every process sees and may write to, with no locking.

    It and its views go as handles to tasks, child processes and containers of objects. Any other pickle has its
    values. Arithmetic and copies give plain arrays. `shmstage.attach` opens one by name.

    Args:
        values: They are copied once. If the name is in use, it must have the same values.
        shared_name: Other programs reach it by this name. Without one it takes no room in /dev/shm.
        container: The namespace of that name. The default is $SHMSTAGE_CONTAINER.
        mode: The permissions of its file.
        temporary: It goes with its last process, killed or not. With False it stays until `shmstage.unlink`.
        if_exists: If the name is in use: "attach", which is the default, "error" or "replace".

    Raises:
        InvalidArgumentError: An argument is wrong, or the name has another shape, dtype or values.
        AlreadyExistsError: The name is in use, and `if_exists` is "error".
        ResourceExhaustedError: There is no room for it.
    """

    __module__ = "shmstage"
    __array_priority__ = -100.0

    @spelled_out(ArrayOptions, _DEFAULTS)
    def __new__(cls, values: Any, **options: Unpack[ArrayOptions]) -> SharedArray:
        try:
            given = to_array(values, None)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"values {error}") from None
        return _opened(given.shape, given.dtype, given, options)

    @staticmethod
    @spelled_out(ArrayOptions, _DEFAULTS)
    def zeros(shape: Any, dtype: Any = "float64", **options: Unpack[ArrayOptions]) -> SharedArray:
        """Make one of zeros. If the name is in use with this shape and dtype, return that one as it is."""
        return _opened((shape,) if isinstance(shape, int | np.integer) else shape, dtype, None, options)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False, /) -> Any:
        return array[()] if return_scalar else _plain_unless_shared(array)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return np.asarray, (self.view(np.ndarray),)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.__reduce_ex__(2)


for _name in (*_COPYING, "__getitem__", "__array_function__"):
    setattr(SharedArray, _name, _giving_plain_copies(getattr(np.ndarray, _name)))


def _shown(use: Use, shape: Any, dtype: Any, offset: int = 0, strides: Any = None) -> SharedArray:
    _register()
    return np.ndarray.__new__(SharedArray, shape, dtype, np.asarray(use), offset, strides)


def whole(opened: handle.Handle) -> SharedArray:
    use = array_memory.use_of(opened)
    return _shown(use, use.memory.shape, use.memory.dtype)


def _are_equal(array: SharedArray, values: Any) -> bool:
    """Whether two arrays of one shape have the same values, NaNs included. It takes little memory."""
    step = max(COMPARED_BYTES // array.itemsize, 1)
    ours, theirs = array.view(np.ndarray).reshape(-1), values.reshape(-1) if values.flags.c_contiguous else values.flat
    pairs = ((ours[at : at + step], theirs[at : at + step].astype(array.dtype)) for at in range(0, array.size, step))
    return all(one.tobytes() == other.tobytes() or np.array_equal(one, other) for one, other in pairs)


def _opened(shape: Any, dtype: Any, values: Any, options: ArrayOptions) -> SharedArray:
    if unknown := [name for name in options if name not in _DEFAULTS]:
        raise TypeError(f"a SharedArray has no option {unknown[0]!r}. It takes {', '.join(_DEFAULTS)}.")
    if (known := parse_shape(shape)) is None or -1 in known:
        raise refuse("shape", shape, "one with every dimension known")
    if dtypes.is_variable(parsed := dtypes.parse(dtype)):
        raise refuse("dtype", dtype, "one of fixed size. For objects use a SharedList.")

    def fill(fd: int, schema: Schema) -> None:
        np.ndarray(known, parsed, array_file.mapped(fd, schema), array_file.VALUES_OFFSET)[...] = values

    given: dict[str, Any] = {**options, "temporary": True if options.get("temporary") is None else options["temporary"]}
    request = Request(kinds.SHARED_ARRAY, parsed, known, address_range=array_file.START, **given)
    opened = request.open(None if values is None else fill)
    array = whole(opened)
    if values is not None and not opened.has_created and not _are_equal(array, values):
        del array
        raise InvalidArgumentError(
            f"{opened.description.label} is in use, and has other values than these. Use shmstage.attach, another "
            'shared_name, or if_exists="replace".'
        )
    return array


def as_handle(array: SharedArray, container: handle.Handle | None = None, *, is_kept: bool = False) -> tuple[Any, ...]:
    """The pickle recipe of a handle, which may be meant for a container.

    With `is_kept`, the caller keeps the array until the handle has been received.
    """
    if not array.size or not (use := _use_behind(array)):
        return array.__reduce__()
    memory = use.memory
    sent = (
        memory.id,
        memory.reference(),
        handle.pass_to_new_process(memory.handle),
        0 if is_kept else memory.note_sent(container),
    )
    address, is_read_only = array.__array_interface__["data"]
    dtype = None if array.dtype is memory.dtype else array.dtype
    return _from_handle, (sent, array.shape, dtype, address - memory.interface["data"][0], array.strides, is_read_only)


def _from_handle(sent: Any, shape: Any, dtype: Any, offset: int, strides: Any, is_read_only: bool) -> SharedArray:
    """Pickles in containers name this function, so it can be neither renamed nor moved."""
    use = array_memory.received(*sent)
    array = _shown(use, shape, use.memory.dtype if dtype is None else dtype, offset, strides)
    if is_read_only:
        array.flags.writeable = False
    return array


@functools.cache
def _register() -> None:
    from multiprocessing.reduction import ForkingPickler

    ForkingPickler.register(SharedArray, as_handle)
