"""The calls that need a container's own memory, or a handle on its host. An exposed handle refuses them on that host
too, so that a program does not work or fail by where Ray has placed it."""

import inspect
from collections.abc import AsyncIterator
from typing import Any, NoReturn

from shmstage._base.errors import InvalidArgumentError
from shmstage._broker.description import Description
from shmstage._containers.base import CLASSES

_REFUSED = ("consuming", "discard", "subscribe")


def _refuse(description: Description, call: str) -> NoReturn:
    raise InvalidArgumentError(
        f"{description.label}: {call} does not work through Ray. Call it on the container's host, with shmstage.attach."
    )


def require_iterable(description: Description) -> None:
    if description.kind.read in _REFUSED:
        _refuse(description, f"{description.kind.read}()")


def guarded(description: Description, target: Any, name: str) -> Any:
    """The target's attribute of that name, or something that refuses in its place."""
    found = getattr(target, name)
    if name == "aio":
        return _GuardedAio(description, found)
    if name in _REFUSED:
        return lambda *args, **kwargs: _refuse(description, f"{name}()")
    if name != "peek":
        return found
    signature = inspect.signature(getattr(CLASSES[description.kind], name))

    def peek(*args: Any, **kwargs: Any) -> Any:
        if not signature.bind(target, *args, **kwargs).arguments.get("copy", True):
            _refuse(description, "peek(copy=False)")
        return found(*args, **kwargs)

    return peek


class _GuardedAio:
    def __init__(self, description: Description, aio: Any) -> None:
        self._description, self._aio = description, aio

    def __getattr__(self, name: str) -> Any:
        return guarded(self._description, self._aio, name)

    def __aiter__(self) -> AsyncIterator[Any]:
        require_iterable(self._description)
        elements: AsyncIterator[Any] = aiter(self._aio)
        return elements
