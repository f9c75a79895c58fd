"""torch's DataPipes, which leave their seeding and sharding to the loader."""

import sys
from typing import Any

from shmstage._base import torch_internals


def is_iterable_pipe(dataset: Any) -> bool:
    return torch_internals.is_instance(dataset, "IterDataPipe")


def _distributed() -> Any:
    """torch.distributed, if there is a process group."""
    module = sys.modules["torch"].distributed
    return module if module.is_available() and module.is_initialized() else None


def rank_and_world(dataset: Any) -> tuple[int, int] | None:
    """The rank and the world size by which a DataPipe is sharded, or None for any other dataset."""
    if not (is_iterable_pipe(dataset) or torch_internals.is_instance(dataset, "MapDataPipe")):
        return None
    return (module.get_rank(), module.get_world_size()) if (module := _distributed()) else (0, 1)


class PipeSeeds:
    """Draws the seeds of a loader's DataPipe. The ranks agree on each, so every rank must draw."""

    _group: Any = None

    def draw(self, generator: Any) -> int:
        self._group = self._group or ((module := _distributed()) and module.new_group(backend="gloo"))
        return torch_internals.draw_pipe_seed(generator, self._group)


def apply_seed(dataset: Any, seed: int | None) -> None:
    if seed is not None:
        torch = sys.modules["torch"]
        torch.utils.data.graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(seed))


def apply_sharding(dataset: Any, ranks: tuple[int, int] | None, worker: int, num_workers: int) -> None:
    if ranks:
        rank, world = ranks
        sys.modules["torch"].utils.data.graph_settings.apply_sharding(
            dataset, num_workers * world, worker * world + rank
        )
