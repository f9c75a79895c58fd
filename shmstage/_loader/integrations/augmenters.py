"""MONAI's and albumentations' `Compose`, which draw from generators of their own."""

import sys
from collections.abc import Callable
from typing import Any

from shmstage._base.generators import held_by

_SEEDING_METHODS = {"monai.transforms": "set_random_state", "albumentations": "set_random_seed"}


def seeders_of(dataset: Any) -> list[Callable[[int], object]]:
    """The methods that seed each such Compose among a dataset's attributes. They take 32 bits."""
    return [
        getattr(compose, method)
        for module, method in _SEEDING_METHODS.items()
        if hasattr(kind := getattr(sys.modules.get(module), "Compose", None), method)
        for compose in held_by(dataset, lambda value, kind=kind: issubclass(type(value), kind))  # type: ignore[misc]
    ]
