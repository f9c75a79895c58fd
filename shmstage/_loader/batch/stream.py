"""One pass over an iterable dataset in one process, and the states from which a pass can resume."""

from __future__ import annotations

import contextlib
import itertools
import pickle
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from shmstage._containers import codec, pickling
from shmstage._loader.batch.fetch import Exhausted, Fetcher
from shmstage._loader.integrations import hugging_face
from shmstage._loader.order import randomness
from shmstage._loader.order.cursors import StreamState
from shmstage._loader.order.sampling import batched
from shmstage._schema import tensors

STATE_BYTES_PER_BATCH = 64 << 10  # a larger state of a dataset is taken less often
OTHER_SAMPLES = (
    "the iterable dataset began with other samples than when the state was saved, so skipping what was consumed may "
    "repeat or miss some. Seed its shuffling, or give it state_dict() and load_state_dict()."
)


def _is_stateful(value: Any) -> bool:
    """Whether this object can save and load its state, by torchdata's protocol."""
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


class _FingerprintPickler(codec.Pickler):
    """A pickler that ignores how tensors share memory.

    Stored states hold checksums of its output, so that cannot change.
    """

    def reduce_array(self, array: Any) -> Any:
        if array.flags.fnc:
            return np.transpose, (array.T,)
        return self.set_aside(array) if codec.is_ordinary(array.dtype) else NotImplemented

    def reduce_tensor(self, tensor: Any) -> tuple[Any, ...]:
        return pickling.tensor_of, (tensors.tensor_bits(tensor), tensors.name_of(tensor.dtype), tensor.requires_grad)

    def copy_of(self, array: Any) -> Any:
        return array


def _fingerprint(samples: Any) -> int | None:
    with contextlib.suppress(Exception):  # samples need not be picklable
        checksum = 0
        for array in codec.pack(samples, _FingerprintPickler):
            checksum = zlib.crc32(array.tobytes(), checksum)
        return checksum
    return None


class Stream:
    """The batches of an iterable dataset.

    `state` follows each fetch, and `has_new_state` says whether that did more than add one to its `skip`.

    Args:
        resumable: If false, the dataset is never asked for its state.
        in_worker: A worker's global generators are its stream's own, so they are part of its state.
    """

    def __init__(self, fetcher: Fetcher, *, resumable: bool, in_worker: bool) -> None:
        self._fetcher, self._resumable, self._in_worker = fetcher, resumable, in_worker
        self._iterator: Iterator[Any] = iter(())
        self._batches: Iterator[Any] = iter(())
        self._has_loaded_state = self._is_stateful = self._ran_out = False
        self.state, self.has_new_state = StreamState(), False
        self.warning: str | None = None

    def begin(self, state: StreamState | None) -> None:
        self._fetcher.reading.call(self._begin, state)

    def _begin(self, state: StreamState | None) -> None:
        if state:
            self._resume(state)
            if not state.in_last_epoch:
                return
            self._drop_batch()  # which may let the dataset reach its end, as it did before the state was saved
            for told_epoch, batches in state.later_passes:
                self._tell(told_epoch)
                self._open()
                for _ in range(batches):
                    self._drop_batch()
            self._tell(state.told_epoch)
        self._forget_loaded_state()
        self.state = StreamState(random=self._random())
        self._open()

    def _tell(self, epoch: int | None) -> None:
        """Ends a pass that was replayed. The dataset was told this epoch after it, which its state may have undone."""
        self._forget_loaded_state()
        if epoch is not None:
            self._fetcher.dataset.set_epoch(epoch)

    def _open(self) -> None:
        self._batches, self._ran_out = iter(()), False  # what is left if iter() fails
        self._iterator = iter(self._fetcher.dataset)
        self._is_stateful = self._resumable and (_is_stateful(self._fetcher.dataset) or _is_stateful(self._iterator))
        # A state that would lose samples is not taken, so a resume replays the pass.
        self._is_stateful = self._is_stateful and not hugging_face.has_shuffle_buffer(self._fetcher.dataset)
        self._batches = map(next, itertools.repeat(self._iterator))  # some iterators start over at every iter()

    def _resume(self, state: StreamState) -> None:
        saved = pickle.loads(state.saved) if state.saved else {}
        random = pickle.loads(state.random) if state.random else {}
        randomness.restore_globals(random)
        if "dataset" in saved:
            self._fetcher.dataset.load_state_dict(saved["dataset"])
            self._has_loaded_state = True
        self._open()
        if "iterator" in saved:
            self._iterator.load_state_dict(saved["iterator"])  # type: ignore[attr-defined]
        if saved:
            randomness.restore_globals(random)  # again, because iter() may have drawn
        for number in range(state.skip):
            self._drop_batch(state.fingerprint if number == 0 else None)
        self.state = state

    def _drop_batch(self, fingerprint: int | None = None) -> None:
        """Loads a batch and drops it.

        It is collated too, because that may draw from the generators that the samples depend on.
        """
        with contextlib.suppress(Exception):  # the program saw any error the first time
            samples = self._next_samples()
            if fingerprint is not None and fingerprint != _fingerprint(samples):
                self.warning = OTHER_SAMPLES
            self._fetcher.collate(samples)

    def _forget_loaded_state(self) -> None:
        if self._has_loaded_state:
            hugging_face.forget_loaded_state(self._fetcher.dataset)
            self._has_loaded_state = False

    def _next_samples(self) -> Any:
        fetcher = self._fetcher
        if not self._ran_out:
            batches = (
                batched(self._batches, fetcher.batch_size, fetcher.drop_last) if fetcher.batches else self._batches
            )
            for samples in batches:
                self._ran_out = fetcher.batches and len(samples) < fetcher.batch_size
                return samples
        self._ran_out = True
        raise Exhausted

    def fetch(self) -> Any:
        """The next batch. One that fails counts too, since a resume must pass over it."""
        return self._fetcher.reading.call(self._fetch)

    def _fetch(self) -> Any:
        before = self.state
        self.has_new_state = not before.skip and not before.saved  # the first batch after a fresh start
        self.state = before.advanced()
        try:
            samples = self._next_samples()
        except Exhausted:
            self._end(before)
            raise
        if self.has_new_state and self._resumable and not self._is_stateful:
            self.state = self.state._replace(fingerprint=_fingerprint(samples))
        batch = self._fetcher.collate(samples)
        # After its end, a dataset's state may already be that of its next pass.
        due = self.state.skip * STATE_BYTES_PER_BATCH >= len(before.saved or b"")
        if self._is_stateful and due and not self._ran_out:
            self._take_state()
        return batch

    def _take_state(self) -> None:
        owners = {"iterator": self._iterator, "dataset": self._fetcher.dataset}
        if self._iterator is self._fetcher.dataset:
            del owners["dataset"]
        # Training must go on if a state cannot be taken. The older state still leads here.
        with contextlib.suppress(Exception):
            saved = {name: owner.state_dict() for name, owner in owners.items() if _is_stateful(owner)}
            self.state, self.has_new_state = StreamState(pickle.dumps(saved), self._random()), True

    def _end(self, last: StreamState) -> None:
        """Leaves in `state` where this process would begin its next epoch."""
        self._forget_loaded_state()
        self.state = last._replace(in_last_epoch=True) if last.saved else StreamState(random=self._random())
        self.has_new_state = True

    def _random(self) -> bytes | None:
        if not (self._resumable and self._in_worker):
            return None
        states = randomness.raw_global_states()
        if "torch" in states:  # as an array it pickles ten times as fast
            states["torch"] = states["torch"].numpy()
        return pickle.dumps(states)
