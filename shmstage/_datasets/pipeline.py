"""Where a dataset keeps its transforms, and which steps those have."""

import copy
import functools
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

Path = tuple[str | int, ...]  # attributes and positions, from the outermost dataset

TRANSFORMS = ("transform", "transforms", "target_transform")
_SIGNS = (*TRANSFORMS, "dataset", "datasets")  # the attributes of a dataset that may have transforms
_NAMES = re.compile("transform|tfm|aug")  # of other attributes that are taken for transforms
_DEEPEST = 16  # datasets within datasets


def _attributes(holder: Any) -> dict[str, Any]:
    has_more = isinstance(holder, list | tuple | dict | type) or hasattr(type(holder), "_digested")
    return {} if has_more else getattr(holder, "__dict__", {})


def _is_torchvisions(value: Any, name: str) -> bool:
    return type(value).__name__ == name and type(value).__module__.startswith("torchvision.")


def _is_holder(name: str, value: Any) -> bool:
    """Whether this attribute is a dataset inside another, or torchvision's pair of transforms."""
    is_dataset = hasattr(type(value), "__getitem__") and any(map(_attributes(value).__contains__, _SIGNS))
    return (is_dataset and name not in TRANSFORMS) or _is_torchvisions(value, "StandardTransform")


def settings(holder: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each attribute of a dataset and of those inside it. An object with no attributes is its own one setting."""
    if not (attributes := _attributes(holder)) or len(path) > _DEEPEST:
        yield path, holder
        if type(holder).__module__ != "builtins":
            yield (*path, "__class__"), type(holder)
        return
    yield (*path, "__class__"), type(holder)
    for name, value in list(attributes.items()):
        if name == "datasets" and type(value) in (list, tuple):
            for position, inner in enumerate(value):
                yield from settings(inner, (*path, name, position))
        elif name == "dataset" or _is_holder(name, value):
            yield from settings(value, (*path, name))
        else:
            yield (*path, name), value


def _part(holder: Any, key: str | int) -> Any:
    return holder[key] if isinstance(key, int) else vars(holder)[key]


def holders(dataset: Any) -> Iterator[tuple[Path, Any]]:
    """The dataset, and those inside it."""
    paths = (path[:-1] for path, _ in settings(dataset) if path[-1:] == ("__class__",))
    return ((path, functools.reduce(_part, path, dataset)) for path in paths)


def all_steps(dataset: Any) -> Iterator[Any]:
    return (step for path, value in settings(dataset) if is_transform(path, value) for step in steps_of(value))


def is_transform(path: Path, value: Any) -> bool:
    is_named_so = bool(path) and (_NAMES.search(str(path[-1])) or _is_torchvisions(value, "Compose"))
    return bool(is_named_so) and callable(value) and not isinstance(value, type)


def steps_of(transform: Any) -> list[Callable[..., Any]]:
    """The steps of a transform. Only classes that are known to do nothing but call their steps in turn have several."""
    if _is_torchvisions(transform, "Compose"):
        return [step for part in transform.transforms for step in steps_of(part)]
    if (torch := sys.modules.get("torch")) and type(transform) is torch.nn.Sequential:
        return [step for part in transform for step in steps_of(part)]
    return [transform]


def with_replaced(holder: Any, path: Path, value: Any) -> Any:
    """A shallow copy that has another value at this path."""
    if not path:
        return value
    if isinstance(key := path[0], int):
        return [with_replaced(item, path[1:], value) if at == key else item for at, item in enumerate(holder)]
    kind: Any = type(holder)
    if hasattr(kind, "__del__"):  # the copy must not close the original's files
        kind = type(kind.__name__, (kind,), {"__del__": lambda self: None})
    clone = copy.copy(holder) if kind.__new__ is not object.__new__ and kind is type(holder) else object.__new__(kind)
    vars(clone).update(vars(holder), **{key: with_replaced(vars(holder)[key], path[1:], value)})
    return clone
