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
        torch = sys.modules.get("torch")
        return index, np.array([random.random(), np.random.random(), torch.rand(1).item() if torch else 0])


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
