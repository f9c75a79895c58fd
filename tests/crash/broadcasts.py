"""Runs under the build with crash points: a kill at every step of a broadcast, beside a subscriber that lives."""

import itertools

import shmstage
from tests.crash.driver import is_killed_at, refused
from tests.crash.scenarios import LARGE, starving
from tests.helpers import assert_sound, element, number_of, snapshot


def subscribed(stream, latest):
    """`latest` may also be a depth."""
    return stream.subscribe(latest) if isinstance(latest, bool) else stream.subscribe(depth=latest)


class Victim:
    """A subscriber that has put two elements, and read none."""

    def __init__(self, stream, size, latest):
        self.stream, self.size, self.subscription = stream, size, subscribed(stream, latest)
        for number in range(2):
            stream.put(element(number, size))


def put(victim):
    victim.stream.put(element(2, victim.size))


def get(victim):
    victim.subscription.get()


def get_that_fails(victim):
    starving(victim.subscription.get)
    assert number_of(victim.subscription.get()) == victim.subscription.missed


def subscribe(victim):
    victim.second = victim.stream.subscribe()


def unsubscribe(victim):
    victim.subscription.close()


def clear(victim):
    victim.stream.clear()


# The operation, the size of elements, whether the victim wants the latest, whether the survivor is an ordinary
# subscriber (a number in either place is a depth), and what the survivor may then read: with nothing done, and at
# the end.
CASES = [
    (put, 8, False, True, [[0, 1], [0, 1, 2]]),
    (put, LARGE, True, False, [[1], [2]]),
    (get, 8, False, True, [[0, 1]]),
    (get, 8, False, False, [[1]]),
    (get, LARGE, False, False, [[1]]),
    (get, LARGE, True, True, [[0, 1]]),
    (get_that_fails, 8, False, True, [[0, 1]]),
    (get_that_fails, 8, False, False, [[1]]),
    (get_that_fails, LARGE, False, False, [[1]]),
    (get_that_fails, 8, True, False, [[1]]),
    (subscribe, 8, False, True, [[0, 1]]),
    (unsubscribe, 8, False, True, [[0, 1]]),
    (unsubscribe, LARGE, False, False, [[1]]),
    (clear, 8, False, True, [[0, 1], []]),
    (put, 8, 1, 2, [[0, 1], [1, 2]]),
    (put, LARGE, False, 1, [[1], [2]]),
    (get, 8, 2, 1, [[1]]),
    (get_that_fails, 8, 2, True, [[0, 1]]),
    (get_that_fails, 8, False, 2, [[0, 1]]),
    (unsubscribe, LARGE, 2, 1, [[1]]),
    (clear, 8, 1, 2, [[0, 1], []]),
]


def what_is_left(stream, survivor):
    assert_sound(stream)
    stream.close()
    contents = list(map(number_of, survivor))
    seen = snapshot(stream)
    assert (seen.size, seen.nbytes, seen.views, len(seen.tickets)) == (0, 0, 0, 1), seen
    assert_sound(stream)
    return contents


def crash(step, operation, size, latest, is_ordinary):
    stream, victims = shmstage.Broadcast(["int64", "uint8"], capacity=3), []
    survivor = subscribed(stream, not is_ordinary if isinstance(is_ordinary, bool) else is_ordinary)
    killed = is_killed_at(step, lambda: operation(*victims), lambda: victims.append(Victim(stream, size, latest)))
    return killed, what_is_left(stream, survivor)


def operations():
    points = 0
    for *case, outcomes in CASES:
        for step in itertools.count(1):
            killed, contents = crash(step, *case)
            assert contents in (outcomes if killed else outcomes[-1:]), (case, step, contents)
            if not killed:
                assert step > 1, case
                break
            points += 1
    return points


def allocations():
    for step in itertools.count():
        stream = shmstage.Broadcast(["int64", "uint8"])
        survivor = stream.subscribe()
        _, raised = refused(step, lambda: stream.put(element(0, LARGE)))  # noqa: B023
        assert what_is_left(stream, survivor) == [0] * (not raised)
        if not raised:
            return step
