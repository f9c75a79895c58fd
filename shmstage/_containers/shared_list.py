"""SharedList: the pickles of its items end to end, and where each begins, as one element."""

from __future__ import annotations

import array
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from pickle import loads
from typing import Any, TypeVar, overload

import numpy as np

from shmstage._base.arguments import refuse
from shmstage._base.errors import InvalidArgumentError
from shmstage._broker import kinds
from shmstage._containers import codec
from shmstage._containers.base import Container
from shmstage._containers.digest import Digester
from shmstage._containers.internals import Arrays, Internals
from shmstage._containers.options import Request

T = TypeVar("T")


class ListStore(Container, kind=kinds.SHARED_LIST):
    """A SharedList's container. Its one element is put once, and then only peeked at."""

    def __init__(self, shared_name: str, container: str) -> None:
        self._adopt(Request(kinds.SHARED_LIST, shared_name=shared_name, container=container, temporary=True).open())

    def put(self, arrays: Arrays) -> None:
        self._core.put(arrays, None)

    def views(self) -> Arrays:
        arrays: Arrays = self._core.peek(0, False, None)
        return arrays


def _pickles(items: Any) -> Iterator[memoryview]:
    if hasattr(items, "__len__") and not isinstance(items, Iterable):  # a dataset need not raise past its end
        items = map(items.__getitem__, range(len(items)))
    return (codec.pack_item(item, "item", index, codec.WholePickler)[0].data for index, item in enumerate(items))


def _packed(items: Any) -> Arrays:
    pickles, borders = bytearray(), array.array("q", [0])
    for pickled in _pickles(items):
        pickles += pickled
        borders.append(len(pickles))
    return np.frombuffer(pickles, np.uint8), np.frombuffer(borders, np.int64)


class SharedList(Sequence[T]):
    """An immutable list that is stored once, however many processes read it. Each lookup unpickles a private item.

    A task or a child process gets a handle to it, and any other pickle has the items. Reading it trusts its builder.

    Args:
        items: Any iterable of picklable items, which is read once, or a function that returns one.
        shared_name: With a name, the first process builds the list. The others wait for it, and compare their
            `items` if those have a length. The list goes with the last process that has it.
        container: The namespace of that name.

    Raises:
        InvalidArgumentError: An item cannot be pickled, or the name has other items.
        ResourceExhaustedError: Shared memory is full.
    """

    __module__ = "shmstage"
    _store: ListStore

    def __init__(
        self, items: Iterable[T] | Callable[[], Iterable[T]], *, shared_name: str = "", container: str = ""
    ) -> None:
        if not isinstance(items, Iterable) and not callable(items) and not hasattr(items, "__getitem__"):
            raise refuse("items", items, "an iterable, or a function that returns one")
        store = ListStore(shared_name, container)
        try:
            has_built = _build_unless_built(store, items)
            self._open(store)
            if not has_built and isinstance(items, Sized) and len(items):
                self._require_equal(items)
        except BaseException:
            store.detach()
            raise

    def __getstate__(self) -> dict[str, Any]:
        """The state for a pickle. It has the items, because a pickle may outlive the list."""
        return self._attributes() | {"_store": self._store.views()}

    def _attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_pickles", "_starts", "_ends")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not isinstance(state["_store"], ListStore):
            self._store = ListStore("", "")
            self._store.put(state["_store"])
        self._open(self._store)

    def _digested(self) -> Any:
        """What stands for this list in the fingerprint of a dataset that holds it."""
        return self._store.views()

    def _require_equal(self, items: Any) -> None:
        """Raises if these items differ from the list's. Equal items may have different pickles."""
        difference = f"has {len(self)} items, and this process was given {len(items)}"
        if len(items) == len(self):
            for index, pickled in enumerate(_pickles(items)):
                stored = self._pickles[self._starts[index] : self._ends[index]]
                if stored != pickled and Digester()(loads(stored)) != Digester()(loads(pickled)):
                    difference = f"has another item {index} than this process was given"
                    break
            else:
                return
        label = Internals(self._store).description.label
        raise InvalidArgumentError(f"{label} {difference}. Give each list its own shared_name.")

    def _open(self, store: ListStore) -> None:
        from multiprocessing.reduction import ForkingPickler

        ForkingPickler.register(type(self), as_handle)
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


def as_handle(items: SharedList[Any]) -> tuple[Any, ...]:
    return object.__new__, (type(items),), items._attributes()


def _build_unless_built(store: ListStore, items: Any) -> bool:
    """Builds the list unless that is done.

    A builder's lock goes if it dies, and the one put makes the list appear whole or not at all.
    """
    if store.size():
        return False
    with Internals(store).turn(None):
        if store.stats().size:  # which first undoes or finishes what a dead builder has left
            return False
        is_function = callable(items) and not isinstance(items, Iterable) and not hasattr(items, "__getitem__")
        store.put(_packed(items() if is_function else items))
    return True
