"""Splitting the loading of a sample at its first random step: what comes before can be kept, and the rest cannot.

A sample is loaded from a shallow copy of the dataset, whose transforms are stand-ins. Each runs its steps up to the
first that draws, and gives a placeholder for what the others would make. Those are run whenever the sample is read.
Stored pickles name Call, Unfinished and Placeholder, so none can be renamed or moved.
"""

from __future__ import annotations

import contextlib
import contextvars
import copy
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from shmstage._base.arguments import refuse
from shmstage._base.caching import UnsuitableDataset
from shmstage._base.generators import Generators, Snapshot
from shmstage._datasets import pipeline
from shmstage._datasets.pipeline import Path

REMEDY = (
    "Move what is random into an attribute named `transform`, and return its result as it is in a tuple, list or dict, "
    "or move it into the cache's transform=. Or pass freeze=True to keep the first draw on purpose."
)


class Call(NamedTuple):
    """A call of a transform, of which the steps from `start` on have yet to run."""

    path: Path
    start: int
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


class Unfinished(NamedTuple):
    """A sample that has placeholders, and the calls that they stand for, in their order."""

    sample: Any
    calls: list[Call]


@dataclasses.dataclass(frozen=True, eq=False)
class Placeholder:
    call: int
    keys: tuple[Any, ...] = ()  # within that call's result
    outputs: int = 1

    def __getitem__(self, key: Any) -> Placeholder:
        return Placeholder(self.call, (*self.keys, key))

    def __iter__(self) -> Iterator[Placeholder]:
        if self.outputs < 2:
            raise TypeError("the length of a transform's result is not known")
        return map(self.__getitem__, range(self.outputs))

    def __bool__(self) -> bool:
        raise TypeError("the value of a transform's result is not known")

    def __eq__(self, other: object) -> bool:
        return bool(self)


class _Drew(BaseException):
    """Stops a load that has drawn from a generator. It passes through datasets that catch their own errors."""


class _Load(NamedTuple):
    before: Snapshot
    calls: list[Call]


_load: contextvars.ContextVar[_Load] = contextvars.ContextVar("load")


class _StandIn:
    def __init__(self, split: Split, path: Path, transform: Any) -> None:
        self._steps, self._starts, self._path, self._transform = split.steps[path], split.starts, path, transform

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transform, name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if (load := _load.get(None)) is None or load.before.has_moved():
            return self._transform(*arguments, **keywords)
        start = self._starts.get(self._path, len(self._steps))
        try:
            _filled((arguments, keywords) if load.calls else (), [])
        except IndexError:  # it is given an earlier call's placeholder
            start = 0
        for number, step in enumerate(self._steps[:start]):
            result = step(*arguments, **keywords)
            if load.before.has_moved():
                self._starts[self._path] = number
                raise _Drew
            arguments, keywords = _passed_on(result, arguments), {}
        if start and start == len(self._steps):
            return result
        load.calls.append(Call(self._path, start, arguments, keywords))
        return Placeholder(len(load.calls) - 1, outputs=len(arguments))


def _passed_on(result: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """The next step's arguments. As in torchvision's Compose, a step that is given several inputs returns as many."""
    return tuple(result) if len(arguments) > 1 else (result,)


def _filled(value: Any, results: list[Any]) -> Any:
    """The value, with results in place of its placeholders."""
    if isinstance(value, Placeholder):
        result = results[value.call]
        for key in value.keys:
            result = result[key]
        return result
    if isinstance(value, list | tuple):
        items = [_filled(item, results) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return getattr(type(value), "_make", type(value))(items)
    elif isinstance(value, dict) or (dataclasses.is_dataclass(value) and hasattr(value, "__dict__")):
        fields = value if isinstance(value, dict) else vars(value)
        if changes := {key: new for key, old in fields.items() if (new := _filled(old, results)) is not old}:
            value = copy.copy(value)
            (value if isinstance(value, dict) else vars(value)).update(changes)
    return value


def sample_of(dataset: Any, index: int) -> Any:
    if not hasattr(dataset, "__getitems__"):
        return dataset[index]
    if hasattr(dataset, "__getitem__"):
        with contextlib.suppress(NotImplementedError):  # as that of torch's base class is
            return dataset[index]
    batch = dataset.__getitems__([index])
    if not isinstance(batch, list) or len(batch) != 1:
        raise refuse(f"the dataset's __getitems__([{index}])", batch, "a list of one sample. Give it a __getitem__.")
    return batch[0]


class Split:
    """A dataset, split into what can be kept and what draws, by the transforms that it has now.

    Attributes:
        clone: The copy of the dataset that has the stand-ins.
        steps: Of each transform.
        starts: The first step of each that this process has seen draw.
    """

    def __init__(self, dataset: Any, generators: Generators, starts: dict[Path, int]) -> None:
        transforms = {path: value for path, value in pipeline.settings(dataset) if pipeline.is_transform(path, value)}
        self.steps = {path: pipeline.steps_of(transform) for path, transform in transforms.items()}
        self.starts = {path: start for path, start in starts.items() if start < len(self.steps.get(path, ()))}
        self.generators, self.dataset, self.clone = generators, dataset, dataset
        for path, transform in transforms.items():
            self.clone = pipeline.with_replaced(self.clone, path, _StandIn(self, path, transform))

    def load(self, index: int) -> Any:
        """All of a sample that no draw decides: the sample itself, or an Unfinished. It leaves no generator moved."""
        strikes = 0  # one may be another thread's draw
        while strikes < 2:
            token = _load.set(load := _Load(self.generators.snapshot(), []))
            try:
                sample = sample_of(self.clone, index)
                if not load.before.has_moved():
                    return Unfinished(sample, load.calls) if load.calls else sample
                strikes += 1
            except _Drew:
                pass
            except Exception as error:
                if not load.calls:
                    raise
                sample_of(self.dataset, index)  # which raises if the error is the dataset's own
                raise self.refusal("goes on to use the result of a random transform") from error
            finally:
                _load.reset(token)
            load.before.restore()
        raise self.refusal("draws random numbers outside its transform")

    def load_unwatched(self, index: int) -> Any:
        """Like `load`, beside other threads.

        The result holds only if no generator has moved by the time they have all ended.
        """
        token = _load.set(load := _Load(Snapshot([]), []))
        try:
            sample = sample_of(self.clone, index)
        finally:
            _load.reset(token)
        return Unfinished(sample, load.calls) if load.calls else sample

    def finish(self, loaded: Any) -> Any:
        """The sample, from what `load` gave in any process."""
        if type(loaded) is not Unfinished:
            return loaded
        results: list[Any] = []
        for path, start, arguments, keywords in loaded.calls:
            arguments, keywords = _filled((arguments, keywords), results) if results else (arguments, keywords)
            result = arguments if len(arguments) != 1 else arguments[0]
            for step in self.steps[path][start:]:
                result = step(*arguments, **keywords)
                arguments, keywords = _passed_on(result, arguments), {}
            results.append(result)
        return _filled(loaded.sample, results)

    def refusal(self, cause: str) -> UnsuitableDataset:
        name = type(self.dataset).__name__
        return UnsuitableDataset(f"this {name} {cause}, so a cache would change its samples. {REMEDY}")
