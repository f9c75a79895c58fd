"""enable() and disable(): every DataLoader of this process iterates through shmstage, or through torch again."""

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data.dataloader import DataLoader

from shmstage._base import torch_internals
from shmstage._base.errors import warn_caller
from shmstage._cache import run
from shmstage._loader.base import BaseLoader
from shmstage._torch import report
from shmstage._torch.iterator import DataLoaderIterator, iterator_for
from shmstage._workers.supervisor import can_start_workers

_torchs_own: dict[tuple[type, str], Any] = {}  # what enable() has replaced
_served: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_warned_of: "weakref.WeakSet[type]" = weakref.WeakSet()


def _make_iterator(loader: Any) -> Any:
    _served[id(loader)] = loader
    return iterator_for(loader)


def _warn_once(loader: Any) -> None:
    report.left_alone(loader)
    if (kind := type(loader)) not in _warned_of and can_start_workers(loader.multiprocessing_context):
        _warned_of.add(kind)
        warn_caller(
            f"{kind.__module__}.{kind.__qualname__} has an iterator of its own, so shmstage leaves it alone.",
            UserWarning,
        )


def _checked_iter(torchs_iter: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(torchs_iter)
    def iterate(loader: Any) -> Any:
        is_served = torch_internals.iterator_factory_of(loader) is _make_iterator
        if is_served and can_start_workers(loader.multiprocessing_context):  # its workers may be from before enable()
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


def enable(
    *,
    cache: int | str | None = None,
    cache_path: str | os.PathLike[str] | None = None,
    cache_disk_limit: int | str | None = None,
    fast_images: bool | None = None,
    verify: bool | None = None,
) -> None:
    """Make every torch DataLoader in this process iterate through shmstage, from now on.

    That includes subclasses and existing loaders. A subclass with an iterator of its own is left alone, with a warning.
    An argument that is None stays as it is.

    Args:
        cache: The most bytes, or text such as "8GiB", in which to keep the files that datasets decode. That is for all
            loaders and ranks of this run on this host. 0 is no limit. At first there is no cache.
        cache_path: A folder in which to keep them too, for later runs and beyond that limit.
        cache_disk_limit: The most bytes in that folder. 0 is no limit. By default it leaves a fifth of the disk free.
        fast_images: False leaves Pillow's and torchvision's steps to their own code, in every loader.
        verify: Also run the library's own code for each call that is replaced or cached, and raise DataLossError at the
            first difference.
    """
    sizes = {"cache": cache, "cache_path": cache_path, "cache_disk_limit": cache_disk_limit}
    run.configure(run.options.updated(**sizes, fast_images=fast_images, verify=verify))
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
    run.configure(run.RunOptions(report=run.options.report))
    while _torchs_own:
        (owner, name), original = _torchs_own.popitem()
        setattr(owner, name, original)
    for loader in list(_served.values()):
        if not isinstance(loader, BaseLoader):
            torch_internals.drop_persistent_iterator(loader, unless_of=())
    _served.clear()
