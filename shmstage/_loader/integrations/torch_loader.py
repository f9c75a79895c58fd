"""Telling when one of torch's own iterators is driving a loader of ours."""

from typing import Any

from shmstage._loader.integrations.call_stack import Framework

TORCH = Framework("torch", ("torch.utils.data.dataloader", "torchdata.stateful_dataloader.stateful_dataloader"))


def calling_iterator() -> Any:
    """The iterator of torch's or of torchdata's whose method is running, or None."""
    return next(TORCH.running("_BaseDataLoaderIter"), None)
