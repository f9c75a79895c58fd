"""The parts of a dataset that its fingerprint has: its attributes, those of datasets inside it, and its steps."""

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


def parts_of(dataset: Any) -> Iterator[tuple[Path, Any, bool]]:
    """A dataset's settings, with a transform's steps in place of the transform, and whether each is a step."""
    for path, value in settings(dataset):
        if is_transform(path, value):
            yield from (((*path, number), step, True) for number, step in enumerate(steps_of(value)))
        else:
            yield path, value, False
