import ctypes
import os
import random
import sys
import threading

import numpy as np

import shmstage
from tests.helpers import die


class Noisy:
    """An index, and draws from every global generator."""

    def __init__(self, length=24):
        self.length, self.loaded = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.loaded.append(index)
        return index, draws()


class Cursed(Noisy):
    """Sample 9 does something bad: always, or once for each file in the folder."""

    def __init__(self, curse, folder=None):
        super().__init__()
        self.curse, self.folder = curse, folder

    def __getitem__(self, index):
        if index == 9 and (not self.folder or any(file.unlink() or True for file in self.folder.iterdir())):
            CURSES[self.curse]()
        return super().__getitem__(index)


def segfault():
    import faulthandler
    import resource

    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


CURSES = {
    "kill": die,
    "segfault": segfault,
    "hang": lambda: threading.Event().wait(),
    "hog": lambda: ctypes.PyDLL(None).sleep(100),  # with the GIL
    "raise": lambda: {}["label"],
}


class Counting:
    """An iterable dataset, shared out among the workers."""

    def __init__(self, length, fatal=None):
        self.length, self.fatal = length, fatal

    def __iter__(self):
        info = shmstage.get_worker_info()
        for number in range(info.id, self.length, info.num_workers) if info else range(self.length):
            yield die() if number == self.fatal else number


class Pids(Noisy):
    def __getitem__(self, index):
        return os.getpid()


def plain(batches):
    return [[field.tolist() for field in batch] for batch in batches]


def draws():
    torch = sys.modules.get("torch")
    return np.array([random.random(), np.random.random(), torch.rand(1).item() if torch else 0])


class Buckets:
    """A sampler that draws from the global generator as it goes."""

    def __iter__(self):
        for first in range(0, 64, 8):
            yield from random.sample(range(first, first + 8), 8)


def share(length):
    """The numbers of this worker. Worker 0 has the most."""
    torch = sys.modules.get("torch")
    info = torch.utils.data.get_worker_info() if torch else shmstage.get_worker_info()
    if not info:
        return list(range(length))
    return [number for number in range(length) if max(number % (info.num_workers + 1) - 1, 0) == info.id]


class Shuffled:
    """An iterable dataset with no state, whose order and samples come from the global generators."""

    def __iter__(self):
        numbers = share(23)
        while numbers:
            yield numbers.pop(random.randrange(len(numbers))), draws()


class Stateful:
    """An iterable dataset with torchdata's protocol. Each pass begins at another number, and it logs what it loads."""

    def __init__(self, log=None):
        self.done, self.passes, self.log = 0, 0, log

    def __iter__(self):
        numbers = share(23)
        while self.done < len(numbers):
            number = numbers[(self.done + self.passes) % len(numbers)]
            self.done += 1
            if self.log:
                self.log.put(number)
            yield number, draws()
        self.done, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"done": self.done, "passes": self.passes}

    def load_state_dict(self, state):
        self.done, self.passes = state["done"], state["passes"]


class Rewinding:
    """Its own iterator, which every iter() takes back to the start."""

    def __init__(self, items):
        self.items = items

    def __iter__(self):
        self.rest = iter(self.items)
        return self

    def __next__(self):
        return next(self.rest)


class Cursor:
    def __init__(self):
        self.left = share(23)

    def __iter__(self):
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return self.left.pop(0), draws()

    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        self.left = state["left"]


class WithStatefulIterator:
    def __iter__(self):
        return Cursor()
