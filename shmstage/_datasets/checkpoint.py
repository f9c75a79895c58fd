"""Undoing what a trial load does to objects that keep state, such as a step that counts its calls."""

import collections
import copy
import io
from collections.abc import Iterable
from typing import Any

_MUTABLE = (list, dict, set, collections.deque)


class Checkpoint:
    """The attributes of some objects, with the items of their lists, dicts and sets and the offsets of their files."""

    def __init__(self, holders: Iterable[Any]) -> None:
        attributes = [found for holder in holders if type(found := getattr(holder, "__dict__", None)) is dict]
        values = [*attributes, *(value for each in attributes for value in each.values())]
        self._items = [(value, copy.copy(value)) for value in values if type(value) in _MUTABLE]
        files = (value for value in values if isinstance(value, io.BufferedReader))
        self._offsets = [(file, file.tell()) for file in files if not file.closed and file.seekable()]

    def restore(self) -> None:
        for container, items in self._items:
            container.clear()
            (container.update if isinstance(container, dict | set) else container.extend)(items)
        for file, offset in self._offsets:
            file.seek(offset)
