"""The random generators that datasets and samplers draw from: seeding them, and their state as plain data."""

import contextlib
import hashlib
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from shmstage._base import torch_internals
from shmstage._base.generators import get_state, global_generators, set_state

T = TypeVar("T")


def mixed(*numbers: int) -> int:
    """A seed from several. Stored states rely on it, so it can never change."""
    return int.from_bytes(hashlib.sha256(repr(numbers).encode()).digest()[:8], "little") >> 1


def seed_for_sampler(seed: int) -> None:
    """Seeds the global generators for a sampler.

    `random` and NumPy get the same stream, which stored states rely on.
    """
    _seed(seed, seed_of_random=seed)


def seed_for_dataset(seed: int) -> None:
    # From one seed, `random` and NumPy would draw the same numbers: both are the Mersenne Twister.
    _seed(seed, seed_of_random=seed + 2**64)


def _seed(seed: int, seed_of_random: int) -> None:
    random.seed(seed_of_random)
    np.random.seed(numpy_seed(seed))
    for generator in global_generators().values():
        if hasattr(generator, "manual_seed"):
            generator.manual_seed(seed)


def seed_gpus_yet_to_start(seed: int) -> None:
    """Has torch use this seed if CUDA starts in this process. That cannot be undone, so it is only for workers."""
    if (torch := sys.modules.get("torch")) and not torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


def numpy_seed(seed: int) -> list[int]:
    return [seed % 2**32, seed >> 32]


def seed_as_torch_worker(base_seed: int, number: int) -> None:
    random.seed(base_seed + number)
    np.random.seed(np.random.SeedSequence([number, *numpy_seed(base_seed), 0]).generate_state(4))
    if torch := sys.modules.get("torch"):
        torch.manual_seed(base_seed + number)


def branch_off(salt: int) -> None:
    """Moves the global generators to new streams, which still depend on how they were seeded."""
    torch = sys.modules.get("torch")
    seeds = random.getrandbits(64), int(np.random.randint(2**63 - 1)), torch.initial_seed() if torch else 0
    seed_for_dataset(mixed(salt, *seeds))


def plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: plain(value) for key, value in state.items()}
    if isinstance(state, tuple):
        return [part if type(part) is int else plain(part) for part in state]
    return state.tolist() if hasattr(state, "tolist") else state


def state_of(generator: Any) -> Any:
    return plain(get_state(generator))


def restore(generator: Any, state: Any) -> None:
    current = get_state(generator)
    if isinstance(current, tuple):
        state = tuple(tuple(part) if isinstance(part, list) else part for part in state)
    set_state(generator, current.new_tensor(state) if hasattr(current, "new_tensor") else state)


def is_generator(value: Any) -> bool:
    return isinstance(value, np.random.Generator | random.Random) or hasattr(value, "get_state")


def global_states() -> dict[str, Any]:
    return {name: plain(state) for name, state in raw_global_states().items()}


def restore_globals(states: dict[str, Any]) -> None:
    for name, generator in global_generators().items():
        if name in states:
            restore(generator, states[name])


def raw_global_states() -> dict[str, Any]:
    """The global generators' states as each library gives them, which is much quicker than plain data."""
    return {name: get_state(generator) for name, generator in global_generators().items()}


def changed(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    return [name for name in before if before[name] != after.get(name)]


@contextlib.contextmanager
def borrowed(start: Callable[[T], None], argument: T) -> Iterator[None]:
    """Runs a block after `start` has set the global generators, and then puts them back as they were."""
    saved = raw_global_states()
    try:
        start(argument)
        yield
    finally:
        generators = global_generators()
        for name, state in saved.items():
            set_state(generators[name], state)


@contextlib.contextmanager
def seeded(start: Callable[[int], None], seed: int) -> Iterator[None]:
    """As `borrowed`, for a `start` that seeds. The seed also reaches a GPU that the block is the first to use."""
    with borrowed(start, seed), torch_internals.seeding_a_gpu_that_starts(seed):
        yield
