"""What the adapters have done for a batch: which calls they took or left, and where the time went."""

from __future__ import annotations

import collections
import dataclasses
import threading
import time
from typing import Any

from shmstage._base.errors import DataLossError

DECODING = "decoding"


@dataclasses.dataclass
class Work:
    """A record that goes from a worker to its loader with each batch.

    Attributes:
        calls: How often each library call was replaced or served.
        seconds: By step of a Compose, without the decoding within it; and for that decoding.
        left_alone: Why calls went to the library's own code.
        difference: The first that `verify` has found.
    """

    calls: dict[str, int] = dataclasses.field(default_factory=lambda: collections.defaultdict(int))
    seconds: dict[str, float] = dataclasses.field(default_factory=lambda: collections.defaultdict(float))
    left_alone: set[str] = dataclasses.field(default_factory=set)
    difference: DataLossError | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"calls": dict(self.calls), "seconds": dict(self.seconds), "difference": None}


done = Work()  # in this process, since the last `take`


class _Thread(threading.local):
    charged = 0.0


_thread = _Thread()


def take() -> Work | None:
    """What has been done since the last call, or None."""
    global done
    if not (done.calls or done.seconds or done.left_alone):
        return None
    taken, done = done, Work()
    return taken


def count(call: str) -> None:
    done.calls[call] += 1


def leave_alone(reason: str) -> None:
    done.left_alone.add(reason)


def clock() -> float:
    """This thread's time, less what `charge` has given to steps. So a step is not charged for the steps within it."""
    return time.perf_counter() - _thread.charged


def charge(step: str, start: float) -> None:
    """Gives a step the time since `clock()` was `start`."""
    done.seconds[step] += (seconds := time.perf_counter() - _thread.charged - start)
    _thread.charged += seconds


def verify(is_equal: bool, call: str) -> None:
    """Raises if a replacement's result is not the library's. The read raises too, in case the dataset catches this."""
    if not is_equal:
        done.difference = DataLossError(
            f"shmstage's result for {call} differs from the library's own. Please report this. Until it is mended, "
            "pass fast_images=False (--no-fast-images), and use no cache."
        )
        raise done.difference
