"""enable() and disable(): every DataLoader of this process iterates through shmstage, or through torch again."""

import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data.dataloader import DataLoader

from shmstage import _torch_internals as torch_internals
from shmstage._loader.loader import Loader
from shmstage._torch.iterator import DataLoaderIterator

_torchs_own: dict[tuple[type, str], Any] = {}  # what enable() has replaced
_served: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_warned_of: "weakref.WeakSet[type]" = weakref.WeakSet()


def _make_iterator(loader: Any) -> DataLoaderIterator:
    _served[id(loader)] = loader
    return DataLoaderIterator(loader)


def _warn_once(loader: Any) -> None:
    if (kind := type(loader)) not in _warned_of:
        _warned_of.add(kind)
        warnings.warn(
            f"{kind.__module__}.{kind.__qualname__} has an iterator of its own, so shmstage leaves it alone.",
            stacklevel=3,
        )


def _checked_iter(torchs_iter: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(torchs_iter)
    def iterate(loader: Any) -> Any:
        if torch_internals.iterator_factory_of(loader) is _make_iterator:  # its workers may be from before enable()
            torch_internals.drop_persistent_iterator(loader, unless_of=DataLoaderIterator)
        if not isinstance(iterator := torchs_iter(loader), DataLoaderIterator):
            _warn_once(loader)
        return iterator

    return iterate


def _warning_init(torchs_init: Callable[..., None]) -> Callable[..., None]:
    """Catches the subclasses that never call DataLoader.__iter__, and build on torch's iterators."""

    @functools.wraps(torchs_init)
    def initialize(iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        _warn_once(loader)
        torchs_init(iterator, loader, *args, **kwargs)

    return initialize


def enable() -> None:
    """From now on, every torch DataLoader in this process iterates through shmstage. Calling it again does nothing.

    That includes subclasses and existing loaders. A subclass with an iterator of its own is left alone, with a warning.
    """
    if _torchs_own:
        return
    base = torch_internals.iterator_class()
    replacements = {
        (DataLoader, torch_internals.ITERATOR_FACTORY): _make_iterator,
        (DataLoader, "__iter__"): _checked_iter(DataLoader.__iter__),
        (base, "__init__"): _warning_init(base.__init__),
    }
    for (owner, name), replacement in replacements.items():
        _torchs_own[owner, name] = getattr(owner, name)
        setattr(owner, name, replacement)


def disable() -> None:
    """Undo `enable`. Epochs that are under way finish as they began."""
    while _torchs_own:
        (owner, name), original = _torchs_own.popitem()
        setattr(owner, name, original)
    for loader in list(_served.values()):
        if not isinstance(loader, Loader):
            torch_internals.drop_persistent_iterator(loader, unless_of=())
    _served.clear()
