"""The dicts and lists of a reserved element. Assigning to one of their items writes into the element."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NoReturn

from numpy.typing import NDArray

from shmstage._base.errors import InvalidArgumentError
from shmstage._broker.callbacks import Callbacks
from shmstage._schema import nesting
from shmstage._schema.values import to_array


class Filler:
    """Writes assigned values into the arrays of one reservation, by the rules of `put`."""

    def __init__(self, callbacks: Callbacks, arrays: tuple[NDArray[Any], ...]) -> None:
        self._callbacks, self._arrays = callbacks, arrays
        self.has_assigned = False

    def element(self) -> Any:
        return self._build(self._callbacks.schema.tree, iter(range(len(self._arrays))))[0]

    def _build(self, tree: nesting.Tree, indices: Iterator[int]) -> tuple[Any, Any]:
        """A branch of the element, and the same branch with the index of each component in place of its array."""
        if tree is None:
            return self._arrays[index := next(indices)], index
        children, places = zip(*(self._build(child, indices) for _, child in nesting.items(tree)), strict=True)
        branch, place = nesting.like(tree, list(children)), nesting.like(tree, list(places))
        if not isinstance(branch, tuple):
            branch = _ReservedDict(branch) if isinstance(branch, dict) else _ReservedList(branch)
            branch._filler, branch._tree, branch._place = self, tree, place
        return branch, place

    def assign(self, tree: Any, place: Any, key: Any, value: Any) -> None:
        self._callbacks.labelled(self._assign, tree, place, key, value)

    def _assign(self, tree: Any, place: Any, key: Any, value: Any) -> None:
        if isinstance(tree, dict) and key not in tree:
            raise InvalidArgumentError(f"the reserved element has no key {key!r}. Its keys here are {list(tree)}.")
        values = nesting.flatten(tree[key], value, f"the value for {key!r}", [])
        indices = nesting.flatten(tree[key], place[key], "", [])
        # All are checked before any is written, so that a refused assignment changes nothing.
        for index, array in [(index, self._checked(index, each)) for index, each in zip(indices, values, strict=True)]:
            self._arrays[index][...] = array
        self.has_assigned = True

    def _checked(self, index: int, value: Any) -> NDArray[Any]:
        target = self._arrays[index]
        try:
            if not target.flags.writeable:
                raise InvalidArgumentError("cannot be assigned, because its reservation is over. Reserve anew.")
            if (array := to_array(value, target.dtype)).shape != target.shape:
                raise InvalidArgumentError(f"has shape {array.shape}, expected {target.shape}")
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{self._callbacks.schema.label(index)} {error}") from error.__cause__
        return array


class _Branch:
    _filler: Filler
    _tree: nesting.Tree
    _place: Any

    def __setitem__(self, key: Any, value: Any) -> None:
        self._filler.assign(self._tree, self._place, key, value)

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise InvalidArgumentError("the structure of a reserved element is fixed. Assign to its items, or fill them.")

    __delitem__ = pop = clear = _refuse


class _ReservedDict(_Branch, dict[str, Any]):
    popitem = _Branch._refuse

    def update(self, *others: Any, **items: Any) -> None:
        for key, value in dict(*others, **items).items():
            self[key] = value

    def setdefault(self, key: str, default: Any = None, /) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def __ior__(self, other: Any) -> Any:  # type: ignore[misc]
        self.update(other)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _ReservedList(_Branch, list[Any]):
    append = extend = insert = remove = reverse = sort = __iadd__ = __imul__ = _Branch._refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)
