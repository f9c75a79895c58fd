"""What the loader must know of the frameworks that call it, and which they do not tell it.

A framework is recognised by its objects on the call stack, so none is imported or patched.
"""

import sys
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

_LIGHTNING = ("lightning.pytorch", "pytorch_lightning")


def _callers(*modules: str) -> Iterator[Any]:
    """The objects of these modules whose methods are running in this thread, innermost first."""
    frame: Any = sys._getframe(1)
    while frame:
        if frame.f_globals.get("__name__") in modules and (caller := frame.f_locals.get("self")) is not None:
            yield caller
        frame = frame.f_back


def calling_torch_iterator() -> Any:
    """The iterator of torch's whose method is running, or None."""
    callers = _callers("torch.utils.data.dataloader", "torchdata.stateful_dataloader.stateful_dataloader")
    return next((caller for caller in callers if type(caller).__name__.endswith("DataLoaderIter")), None)


class Sharder(NamedTuple):
    framework: str
    ranks: int
    deals_batches: bool  # each rank gets whole batches in turn


def calling_sharder() -> Sharder | None:
    """What is about to share out the calling sampler's indices among several ranks, or None."""
    for caller in _callers("accelerate.data_loader"):
        name = type(caller).__name__
        sharer = caller.state if name == "DataLoaderDispatcher" else caller if name == "BatchSamplerShard" else None
        if sharer is not None and sharer.num_processes > 1:
            return Sharder("Accelerate", sharer.num_processes, deals_batches=sharer is caller)
    for caller in _callers("lightning.fabric.utilities.distributed", "lightning_fabric.utilities.distributed"):
        if getattr(caller, "num_replicas", 1) > 1:
            return Sharder("Lightning", caller.num_replicas, deals_batches=False)
    return None


def lightning_is_reading() -> bool:
    """It is iterating over the calling sampler's loader, or asking for its length."""
    modules = {f"{package}.utilities.{name}" for package in _LIGHTNING for name in ("combined_loader", "data")}
    modules |= {"lightning.fabric.wrappers", "lightning_fabric.wrappers"}
    return any(frame.f_globals.get("__name__") in modules for frame, _ in traceback.walk_stack(sys._getframe()))


def _fit_loop(loader: Any) -> Any:
    """Lightning's loop, if it is calling and trains on this loader."""
    for loop in _callers(*(f"{package}.loops.fit_loop" for package in _LIGHTNING)):
        combined = getattr(loop, "_combined_loader", None)
        if combined is not None and any(loader is trained for trained in combined.flattened):
            return loop
    return None


def lightning_epoch(loader: Any) -> int | None:
    """The epoch that Lightning is in. It makes a run's first iterator before it tells the sampler."""
    loop = _fit_loop(loader)
    return None if loop is None else int(loop.epoch_progress.current.processed)


def lightning_epoch_is_over(loader: Any) -> bool:
    """Lightning ends an epoch by counting batches, and never asks for the one that would tell us."""
    loop = _fit_loop(loader)
    return loop is not None and bool(loop.epoch_loop._num_ready_batches_reached())


def lightning_reads_ahead() -> bool:
    """Where it knows no length, Lightning keeps one batch in hand, on which it has not yet trained."""
    fetchers = _callers(*(f"{package}.loops.fetchers" for package in _LIGHTNING))
    return any(getattr(fetcher, "prefetch_batches", 0) and fetcher.length is None for fetcher in fetchers)


def _is_hugging_face_stream(dataset: Any) -> bool:
    return isinstance(dataset, getattr(sys.modules.get("datasets.iterable_dataset"), "IterableDataset", ()))


def share_of_worker(dataset: Any, number: int, num_workers: int) -> Any:
    """A Hugging Face stream splits itself among torch's workers only. Without torch, we must split it."""
    if "torch" in sys.modules or num_workers == 1 or not _is_hugging_face_stream(dataset):
        return dataset
    from datasets.distributed import split_dataset_by_node

    return split_dataset_by_node(dataset, number, num_workers)


def forget_loaded_state(dataset: Any) -> None:
    """A Hugging Face stream would begin every later epoch from the state that was loaded for one."""
    if _is_hugging_face_stream(dataset):
        dataset.load_state_dict(None)
