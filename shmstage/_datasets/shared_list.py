"""SharedList: the pickles of its items end to end, and where each begins, as one element."""

from __future__ import annotations

import array
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from pickle import loads
from typing import Any, TypeVar, overload

import numpy as np

from shmstage._base.arguments import refuse
from shmstage._containers import codec
from shmstage._containers.internals import Arrays, Internals
from shmstage._containers.stores import ListStore

T = TypeVar("T")


def _packed(items: Any) -> Arrays:
    if hasattr(items, "__len__") and not isinstance(items, Iterable):  # a dataset need not raise past its end
        items = map(items.__getitem__, range(len(items)))
    pickles, borders = bytearray(), array.array("q", [0])
    for index, item in enumerate(items):
        pickles += codec.pack_item(item, "item", index, codec.WholePickler)[0].data
        borders.append(len(pickles))
    return np.frombuffer(pickles, np.uint8), np.frombuffer(borders, np.int64)


class SharedList(Sequence[T]):
    """An immutable list that is stored once, however many processes read it. Each lookup unpickles a private item.

    Pickling it sends a handle, which loads for as long as the sender has the list. Reading it trusts whoever built it.

    Args:
        items: Any iterable of picklable items, which is read once, or a function that returns one.
        shared_name: With a name, the first process builds the list. The others wait for it, and never use their own
            `items` unless the builder fails. The list goes with the last process that has it.
        container: The namespace of that name.

    Raises:
        InvalidArgumentError: An item cannot be pickled.
        ResourceExhaustedError: Shared memory is full.
    """

    __module__ = "shmstage"

    def __init__(
        self, items: Iterable[T] | Callable[[], Iterable[T]], *, shared_name: str = "", container: str = ""
    ) -> None:
        if not isinstance(items, Iterable) and not callable(items) and not hasattr(items, "__getitem__"):
            raise refuse("items", items, "an iterable, or a function that returns one")
        store = ListStore(shared_name, container)
        try:
            _build_unless_built(store, items)
            self._open(store)
        except BaseException:
            store.detach()
            raise
        if isinstance(items, Sized) and len(items) not in (0, len(self)):
            warnings.warn(
                f"{Internals(store).description.label} has {len(self)} items, and this process was given {len(items)}. "
                "If that is another list, give it another shared_name.",
                RuntimeWarning,
                stacklevel=2,
            )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_pickles", "_starts", "_ends")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open(self._store)

    def _open(self, store: ListStore) -> None:
        pickles, borders = (view.data for view in store.views())
        self._store, self._pickles, self._starts, self._ends = store, pickles, borders[:-1], borders[1:]

    def __len__(self) -> int:
        return len(self._starts)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: Any) -> Any:
        try:
            pickled = self._pickles[self._starts[index] : self._ends[index]]
        except (TypeError, IndexError, NotImplementedError):
            pass
        else:
            return loads(pickled)
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        raise IndexError(f"index {operator.index(index)} is out of range for a SharedList of {len(self)} items")

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<shmstage.SharedList of {len(self)} items>"


def _build_unless_built(store: ListStore, items: Any) -> None:
    """The kernel ends a builder's turn if it dies, and the one put makes the list appear whole or not at all."""
    if store.size():
        return
    with Internals(store).turn(None):
        if not store.stats().size:  # which first undoes or finishes what a dead builder has left
            is_function = callable(items) and not isinstance(items, Iterable) and not hasattr(items, "__getitem__")
            store.put(_packed(items() if is_function else items))
