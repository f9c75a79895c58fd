"""Comparisons of what a cache would give with what its dataset gives. None of them leaves a generator moved."""

import contextlib
from collections.abc import Container
from typing import Any

from shmstage._base import torch_internals
from shmstage._base.caching import UnsuitableDataset
from shmstage._containers import codec
from shmstage._containers.internals import Arrays
from shmstage._datasets import pipeline
from shmstage._datasets.checkpoint import Checkpoint
from shmstage._datasets.digest import Digester
from shmstage._datasets.pipeline import Path
from shmstage._datasets.split import Split, sample_of

COMPARED = 2  # samples of each kind that a process compares with the dataset's own
TRIED_TOGETHER = 8  # samples that are loaded as a batch and one by one, to see whether that makes a difference
MUCH_LATER = 1_000_003  # loads


def as_if_kept(sample: Any) -> Any:
    """A copy of a sample by way of the cache's pickle.

    What a random step has made need not pickle, and then stays as it is.
    """
    with contextlib.suppress(Exception):
        return codec.unpack([array.copy() for array in codec.pack(sample)])
    return sample


class Trial:
    """Undoes the draws of some loads, and what they have done to the steps."""

    def __init__(self, split: Split) -> None:
        self._draws, self._steps = split.generators.snapshot(), Checkpoint(pipeline.all_steps(split.dataset))

    def undo(self) -> None:
        self._draws.restore()
        self._steps.restore()


def matches(dataset: Any, split: Split, index: int, arrays: Arrays) -> bool:
    """Whether these kept arrays give the dataset's own sample, from the same draws."""
    trial = Trial(split)
    try:
        expected = as_if_kept(sample_of(dataset, index))
        after = split.generators.snapshot()
        trial.undo()
        found = as_if_kept(split.finish(codec.unpack([array.copy() for array in arrays])))
        return not after.has_moved() and Digester()(found) == Digester()(expected)
    finally:
        trial.undo()


def require_independent_of_counts(split: Split, changed: Container[Path], index: int, arrays: Arrays) -> None:
    """Raises if a sample depends on the dataset's count of its loads, which a hit does not advance."""
    for path, count in pipeline.settings(split.dataset):
        if type(count) in (int, float) and path in changed:
            with contextlib.suppress(Exception):
                if matches(pipeline.with_replaced(split.dataset, path, count + MUCH_LATER), split, index, arrays):
                    continue
            raise split.refusal(f"changes its attribute {path[-1]!r} as it loads, and its samples depend on that")


def require_independent_of_batch(split: Split, indices: list[int]) -> None:
    """Raises if a sample depends on its batch, as with padding, since samples are kept one by one."""
    dataset = inner = split.dataset
    while torch_internals.is_instance(inner, "Subset"):
        inner = inner.dataset
    if not hasattr(inner, "__getitems__"):
        return
    trial, together, alone = Trial(split), None, None
    with contextlib.suppress(Exception):  # each sample's own load reports that
        batch = dataset.__getitems__(indices[:TRIED_TOGETHER])
        trial.undo()
        alone = [sample_of(dataset, index) for index in indices[:TRIED_TOGETHER]]
        together = list(batch) if type(batch) is tuple else batch
    trial.undo()
    if Digester()(together) != Digester()(alone):
        raise UnsuitableDataset(
            f"this {type(inner).__name__} gives other samples in a batch than one by one, so a cache would "
            "change its samples. Move what is done to a whole batch, such as padding, into the collate_fn."
        )
