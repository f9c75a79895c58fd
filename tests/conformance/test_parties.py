"""consuming() and on_peer_lost, in every kind."""

import contextlib
import pickle

import pytest

import shmstage
from shmstage import CancelledError, DeadlineExceededError, PeerLostError
from tests.helpers import Child, Uniform, blocked, die


def die_inside(block):
    child = Child(lambda: die(entered := block(), entered.__enter__()))
    child.wait()
    return child.pid


def full(kind, **options):
    box = Uniform(kind, 1, **options)
    box.put(0)
    return box


def test_a_blocked_insert_learns_that_the_last_consumer_has_died(kind):
    box = full(kind)
    writer = blocked(box.container, box.put, 1)
    pid = die_inside(box.container.consuming)
    assert isinstance(writer.exception(), PeerLostError) and writer.exception().pid == pid
    assert box.get() == 0
    box.put(2)  # which need not wait
    with box.container.consuming(), pytest.raises(DeadlineExceededError):
        box.put(3, timeout=0)


def test_only_the_consumer_that_ends_last_counts(kind):
    box = full(kind)
    writers = [blocked(box.container, box.put, number) for number in (1, 2)]
    with box.container.consuming():
        assert box.container.stats().peers[0].consuming
        die_inside(box.container.consuming)
    for writer in writers:
        assert isinstance(writer.exception(), CancelledError) and "has finished" in str(writer.exception())
    with contextlib.suppress(KeyError), box.container.consuming():
        with box.container.consuming():
            pass
        raise KeyError("label")
    with pytest.raises(PeerLostError, match="last consumer") as failure:
        box.put(3)
    assert "KeyError: 'label'" in failure.value.traceback


def test_a_patient_handle_waits_for_a_replacement_and_others_do_not(kind):
    box, patient = Uniform(kind, shared_name="a"), Uniform(kind, shared_name="a", on_peer_lost="wait")
    die_inside(box.container.producing)
    readers = [blocked(box.container, patient.get)]
    for container in (shmstage.attach("a", on_peer_lost="wait"), pickle.loads(pickle.dumps(patient.container))):
        assert shmstage.wait([container], 0) == []
    with pytest.raises(PeerLostError):
        box.get()
    box.put(1)
    assert readers[0].result() == 1


def test_a_patient_insert_waits_past_a_lost_consumer_and_past_one_that_has_finished(kind):
    box = full(kind, on_peer_lost="wait", shared_name="a")
    die_inside(box.container.consuming)
    writer = blocked(box.container, box.put, 1)
    with pytest.raises(PeerLostError):
        Uniform(kind, 1, shared_name="a").put(2)
    with box.container.consuming():
        pass
    with pytest.raises(CancelledError):
        Uniform(kind, 1, shared_name="a").put(2)
    box.get()
    assert writer.result() is None and box.get() == 1


def test_a_bad_on_peer_lost_creates_nothing():
    for call in (shmstage.Queue, shmstage.attach):
        with pytest.raises(shmstage.InvalidArgumentError, match='"raise", "wait" or "ignore"'):
            call(shared_name="a", on_peer_lost="skip")
    assert not shmstage.list_containers()


def test_a_consumer_that_is_a_generator_ends_well_when_it_is_left_early():
    box = full("Queue")

    def read():
        with box.container.consuming():
            yield from box

    assert next(read()) == 0
    box.put(1)
    with pytest.raises(CancelledError, match="has finished"):
        box.put(2)
