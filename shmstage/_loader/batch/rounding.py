"""`pad_to_multiple_of`: which dimensions are rounded up, and to what.

One batch does not tell a fixed dimension, such as 3 colours, from one in which its samples just happen to agree. So
the first batch is preceded by a look at a few samples from all over the dataset.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shmstage._base.generators import Generators, held_by
from shmstage._loader.order import randomness

SURVEYED = 16


class Rounding:
    def __init__(self, multiple: int) -> None:
        self._multiple, self.is_surveyed = multiple, False
        self._first: dict[str, Sequence[int]] = {}  # by field: the first shape seen
        self._ragged: dict[str, set[int]] = {}  # by field: the dimensions that have differed from it

    def survey(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        """Learns from some samples which dimensions vary.

        Nothing is learnt later, so a batch's shape does not depend on its worker.
        """
        load = getattr(dataset, "__getitems__", None) or (lambda indices: [dataset[indices[0]]])
        # Not evenly spaced, which could be in step with a pattern.
        indices = np.random.RandomState(0).choice(len(dataset), SURVEYED) if len(dataset) > SURVEYED else None
        own = Generators(held_by(dataset)).snapshot()
        with randomness.seeded(randomness.seed_for_dataset, 0):
            for index in range(len(dataset)) if indices is None else indices.tolist():
                with contextlib.suppress(Exception):  # the batch that has this sample reports that
                    collate(load([index]))
        own.restore()
        self.is_surveyed = True

    def shape(self, where: str, shapes: list[Sequence[int]]) -> tuple[int, ...] | None:
        """What the rows of this field are padded to. None if their ranks differ."""
        first, ragged = self._first.setdefault(where, shapes[0]), self._ragged.setdefault(where, set())
        if any(len(shape) != len(shapes[0]) for shape in shapes):
            return None
        sizes = list(zip(*shapes, strict=True))
        reference = first if len(first) == len(sizes) and not self.is_surveyed else shapes[0]
        differing = ragged | {axis for axis, along in enumerate(sizes) if set(along) != {reference[axis]}}
        if not self.is_surveyed:
            ragged |= differing
        largest = enumerate(map(max, sizes))
        return tuple(size + -size % self._multiple if axis in differing else size for axis, size in largest)
