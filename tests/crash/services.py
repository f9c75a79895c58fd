"""A service's server, and then its client, is killed at each step."""

import itertools

import numpy as np

import shmstage
from tests.crash.driver import is_killed_at
from tests.crash.scenarios import LARGE
from tests.helpers import PATIENCE, assert_sound, segments


def _end(service):
    assert_sound(service)
    info = service.stats()
    assert (info.size, info.leased, info.nbytes) == (0, 0, 0), info
    service.detach(), shmstage.gc()
    assert not segments()


def server(batch_size):
    """Whatever it leaves, the next server completes, and each future gets its own reply."""
    requests = [np.arange(2), np.arange(LARGE // 8)]
    function = (lambda batch: [-each for each in batch]) if batch_size else np.negative
    for step in itertools.count(1):
        service = shmstage.Service("victim")
        futures = [service.submit(request) for request in requests]
        service.close()
        killed = is_killed_at(step, lambda: service.serve(function, max_batch_size=batch_size))  # noqa: B023
        service.stats(), service.serve(function, max_batch_size=batch_size)
        for request, future in zip(requests, futures, strict=True):
            assert (future.result(PATIENCE) == -request).all(), step
        _end(service)
        if not killed:
            return step - 1


def client():
    """No request of its is begun, and nothing of it stays."""

    def ask():
        service.submit(np.arange(LARGE // 8))
        service.submit(1).cancel()

    for step in itertools.count(1):
        service, begun = shmstage.Service("victim"), []
        killed = is_killed_at(step, ask)
        service.stats(), service.close(), service.serve(begun.append)
        assert not begun, step
        _end(service)
        if not killed:
            return step - 1
