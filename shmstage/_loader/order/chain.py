"""A loader's sampler and those inside it, with what they say of the epoch, the rank and their generators."""

from typing import Any

from shmstage._base.errors import InvalidArgumentError
from shmstage._loader.integrations import accelerate, lightning
from shmstage._loader.order import randomness
from shmstage._loader.order.sampling import Seeded

STATE_ERRORS = (TypeError, ValueError, LookupError, OverflowError, RuntimeError)
_DEEPEST = 8  # samplers within samplers


def _wrapped_by(outer: Any) -> Any:
    inner = lightning.wrapped_sampler(outer)
    inner = getattr(outer, "sampler", None) if inner is None else inner
    return getattr(outer, "batch_sampler", None) if inner is None else inner


def first_number(samplers: list[Any], *names: str) -> int | None:
    values = (getattr(sampler, name, None) for sampler in samplers for name in names)
    return next((value for value in values if type(value) is int), None)


class SamplerChain:
    """A loader's samplers, each of which wraps the next.

    Attributes:
        source: The outermost: the batch sampler, or else the sampler.
        direct: That, and those that `.sampler` leads to.
        all: Those, and then the ones that frameworks' wrappers hold.
        seeded: The one among them that holds the loader's seed and epoch, or None.
        skipped: Batches that a framework's wrapper leaves out at the start.
    """

    def __init__(self, source: Any, generator: Any = None) -> None:
        self.source, self.direct = source, [source]
        while len(self.direct) < _DEEPEST and (inner := getattr(self.direct[-1], "sampler", None)) is not None:
            self.direct.append(inner)
        self.all = list(self.direct)
        while len(self.all) < 2 * _DEEPEST and (inner := _wrapped_by(self.all[-1])) is not None:
            self.all.append(inner)
        self.seeded = next((sampler for sampler in self.all if isinstance(sampler, Seeded)), None)
        self._foreign = [sampler for sampler in self.all if sampler is not self.seeded]
        found = [generator, *(getattr(sampler, "generator", None) for sampler in self.all)]
        self._generators = list({id(one): one for one in found if randomness.is_generator(one)}.values())
        self.rank = first_number(self.direct, "rank") or first_number(self.all, accelerate.RANK) or 0
        self.ranks = first_number(self.all, "num_replicas", accelerate.RANKS) or 1
        self.skipped = first_number(self.all, accelerate.SKIPPED_BATCHES) or 0

    def epoch(self) -> int | None:
        """The epoch that the samplers which are not ours have been told, or None."""
        return first_number(self._foreign, "epoch")

    def set_epoch(self, epoch: int | None) -> None:
        for sampler in self._foreign:
            if epoch is not None and hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    def generator_states(self) -> list[Any]:
        return [randomness.state_of(generator) for generator in self._generators]

    def restore_generators(self, states: list[Any]) -> None:
        saved = self.generator_states()
        try:
            for generator, state in zip(self._generators, states, strict=True):
                randomness.restore(generator, state)
        except STATE_ERRORS as error:
            self.restore_generators(saved)
            raise InvalidArgumentError(
                f"the state's random generators do not fit this loader's ({error}). Build the loader as it was."
            ) from None
