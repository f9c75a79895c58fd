"""The type of an element, for `Queue[T]` and `Lease[T]`. To a checker, one that is left out is Any."""

from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import typing_extensions

    Item = typing_extensions.TypeVar("Item", default=Any)
else:
    Item = TypeVar("Item")
