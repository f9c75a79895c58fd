"""What the loader knows of each framework, in a file for each."""

from shmstage._loader.integrations import accelerate, lightning
from shmstage._loader.integrations.call_stack import Caller, Sharder
from shmstage._loader.integrations.lightning import caller, reads_ahead

__all__ = ["Caller", "caller", "reads_ahead", "sharder"]


def sharder() -> Sharder | None:
    """The framework that is about to share out the calling sampler's indices among several ranks, or None."""
    return accelerate.sharder() or lightning.sharder()
