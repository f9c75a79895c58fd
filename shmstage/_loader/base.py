"""The methods that `Loader` and `DataLoader` have in common. Each passes its call on to the loader's Core."""

from __future__ import annotations

import copy
import dataclasses
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from shmstage._base.arguments import integer, refuse
from shmstage._base.errors import InvalidArgumentError
from shmstage._loader.core import Core
from shmstage._loader.indexed import IndexedPlan
from shmstage._loader.integrations.carried_options import EpochCounter, holders_for_a_copy
from shmstage._loader.options import OptionKeywords, Options
from shmstage._loader.order.chain import SamplerChain
from shmstage._loader.plan import Plan
from shmstage._loader.stats import LoaderStats
from shmstage._loader.streamed import StreamedPlan

if TYPE_CHECKING:
    from typing_extensions import Self

T_co = TypeVar("T_co", covariant=True)

FIXED_AS_IN_TORCH = frozenset(("batch_size", "batch_sampler", "sampler", "drop_last", "dataset", "persistent_workers"))
_ONLY_ARGUMENTS = OptionKeywords.__annotations__.keys() - {"max_restarts"}


def check_functions(*, collate_fn: Any, worker_init_fn: Any, generator: Any) -> None:
    for name, function in (("collate_fn", collate_fn), ("worker_init_fn", worker_init_fn)):
        if function is not None and not callable(function):
            raise refuse(name, function, "a function")
    if not (generator is None or isinstance(generator, np.random.Generator) or hasattr(generator, "manual_seed")):
        raise refuse("generator", generator, "a torch.Generator or a numpy.random.Generator")


def plan_class(*, stream: bool) -> type[Plan]:
    return StreamedPlan if stream else IndexedPlan


def counter_for(source: Any, dataset: Any, options: Options) -> EpochCounter:
    """The counter of the seeded sampler that a new loader is given, or else a new one."""
    if (seeded := SamplerChain(source).seeded) is None:
        return EpochCounter()
    seeded.require_fit(dataset)
    seeded.allow_for_padding(options.pad_to_multiple_of or 1)
    return seeded.counter


class BaseLoader(Generic[T_co]):
    _shmstage: Core  # it is set last, so a loader that has it is built

    def _plan(self) -> Plan:
        raise NotImplementedError

    def _set_options(self, options: Options) -> None:
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        if "_shmstage" in vars(self):
            is_subclass = not type(self).__module__.startswith("shmstage.")
            if name in _ONLY_ARGUMENTS and not is_subclass:  # which may well have attributes with these names
                raise self._cannot_be_set(name)
            if name in FIXED_AS_IN_TORCH and is_subclass:
                current = getattr(self, name)
                if value is current or (type(value) is int and value == current):
                    return  # such as `self.dataset = dataset` after `super().__init__(dataset)`
        self._set(name, value)

    def _set(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)

    def _cannot_be_set(self, name: str) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"{name} attribute should not be set after {type(self).__name__} is initialized. Make a new loader."
        )

    @property
    def max_restarts(self) -> int:
        """How many dead workers this loader replaces in one epoch."""
        return self._plan().options.max_restarts

    @max_restarts.setter
    def max_restarts(self, count: int) -> None:
        self._set_options(dataclasses.replace(self._plan().options, max_restarts=integer("max_restarts", count)))

    def set_epoch(self, epoch: int) -> None:
        """Say which epoch comes next: here, to the sampler, and to the dataset in every worker.

        Otherwise the loader counts up from 0, and tells neither.
        """
        self._shmstage.set_epoch(self._plan(), integer("epoch", epoch))

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that was yielded.

        It is plain data that JSON can hold, as long as an iterable dataset's own state is.
        """
        return self._shmstage.state_dict(self, self._plan())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next iteration go on from a saved position.

        What was consumed is not loaded again, except by an iterable dataset that has no state of its own.

        Raises:
            InvalidArgumentError: The state is damaged, or is of a loader with other settings.
        """
        self._shmstage.load_state_dict(self._plan(), state)

    def stats(self) -> LoaderStats:
        """Return where the latest epoch's time went, its slowest batches, and what went wrong."""
        return self._shmstage.stats._copy()

    def __getstate__(self) -> dict[str, Any]:
        """The state for a pickle or a deep copy, which has no workers."""
        return vars(self) | {name: None for name in ("_pool", "_iterator") if name in vars(self)}

    def __copy__(self) -> Self:
        """A loader that starts where this one stands. From then on neither moves the other."""
        clone, old = object.__new__(type(self)), self._shmstage.position.counter
        attributes, new = self.__getstate__(), copy.copy(old)
        vars(clone).update(attributes | holders_for_a_copy(attributes, old, new), _shmstage=self._shmstage.copy(new))
        return clone
