"""What the loader must know of the streams of Hugging Face's `datasets`."""

import sys
from typing import Any

from shmstage._cache.dataset import unwrapped, with_dataset
from shmstage._loader.integrations.call_stack import Framework

DATASETS = Framework("datasets", ("datasets",))


def _is_stream(dataset: Any) -> bool:
    return isinstance(unwrapped(dataset), getattr(sys.modules.get("datasets.iterable_dataset"), "IterableDataset", ()))


def share_of_worker(dataset: Any, number: int, num_workers: int) -> Any:
    """One worker's share of a Hugging Face stream. A stream splits itself only among torch's workers."""
    if "torch" in sys.modules or num_workers == 1 or not _is_stream(dataset):
        return dataset
    from datasets.distributed import split_dataset_by_node

    return with_dataset(dataset, split_dataset_by_node(unwrapped(dataset), number, num_workers))


def has_shuffle_buffer(dataset: Any) -> bool:
    """Whether a dataset is, or wraps, a stream whose state leaves out the samples that wait to be shuffled."""
    streams = list(filter(_is_stream, map(unwrapped, [dataset, *getattr(dataset, "__dict__", {}).values()])))
    if not streams:
        return False
    module = sys.modules["datasets.iterable_dataset"]
    step, shuffle = (
        DATASETS.read(module, "_BaseExamplesIterable"),
        DATASETS.read(module, "BufferShuffledExamplesIterable"),
    )

    def has_one(part: Any) -> bool:
        if isinstance(part, list | tuple):
            return any(map(has_one, part))
        return isinstance(part, shuffle) or (isinstance(part, step) and any(map(has_one, vars(part).values())))

    return any(has_one(DATASETS.read(stream, "_ex_iterable")) for stream in streams)


def forget_loaded_state(dataset: Any) -> None:
    """Has a stream forget the state that was loaded, from which it would otherwise begin every later epoch."""
    if _is_stream(dataset):
        dataset.load_state_dict(None)
