import asyncio
import json
import os
import pickle
import signal

import pytest

import shmstage
from shmstage import CancelledError, DeadlineExceededError, InvalidArgumentError, OutOfRangeError, PeerLostError
from shmstage._containers.internals import Internals
from tests.helpers import (
    START_METHODS,
    Child,
    assert_sound,
    blocked,
    die,
    element,
    finish,
    number_of,
    segments,
    shmstage_command,
    snapshot,
    wait_until,
)

LARGE = 100_000


def stream_of(*numbers, **options):
    stream = shmstage.Broadcast(["int64", "uint8"], **options)
    put(stream, *numbers)
    return stream


def put(stream, *numbers, size=8):
    for number in numbers:
        stream.put(element(number, size), timeout=0)


def read_all(stream):
    with stream.subscribe() as subscription:
        return list(map(number_of, subscription))


@pytest.mark.parametrize("method", START_METHODS)
def test_every_subscriber_gets_every_element_whichever_starts_first(method):
    stream = stream_of(capacity=4, subscribers=2)
    with pytest.raises(DeadlineExceededError, match="2 subscribers, of which 0 have come"):
        put(stream, 0)
    readers = [Child(read_all, stream, method=method) for _ in range(2)]
    for number in range(300):
        stream.put(element(number, LARGE if number % 7 == 0 else number))
    stream.close()
    assert [reader.result() for reader in readers] == [list(range(300))] * 2
    assert (stream.size(), stream.stats().nbytes) == (0, 0)


def test_a_subscription_begins_with_the_next_put():
    stream = stream_of(0)
    early = stream.subscribe()
    put(stream, 1)
    late = stream.subscribe()
    put(stream, 2)
    stream.close()
    assert [list(map(number_of, each)) for each in (late, early, stream.subscribe())] == [[2], [1, 2], []]


@pytest.mark.parametrize("limit", [{"capacity": 2}, {"memory_limit": 2 * (LARGE + 8)}])
def test_the_slowest_pushes_back_and_views_that_it_keeps_do_not(limit):
    stream = stream_of(**limit)
    fast, slow = stream.subscribe(), stream.subscribe()
    put(stream, 0, 1, size=LARGE)
    fast.get(), fast.get()
    with pytest.raises(DeadlineExceededError, match="has 2 unread"):
        put(stream, 2, size=LARGE)
    writer = blocked(stream, stream.put, element(2, LARGE))
    kept = slow.get()
    writer.result()
    writer = blocked(stream, stream.put, element(3, LARGE))
    slow.close()
    writer.result()
    assert (number_of(kept), stream.size(), number_of(fast.get())) == (0, 2, 2)


def test_without_an_ordinary_subscriber_inserts_never_wait_and_only_the_newest_is_kept():
    stream = stream_of(capacity=1, memory_limit=LARGE + 8)
    latest, reserved = stream.subscribe(latest=True), stream.reserve([(), (LARGE,)])
    put(stream, *range(200), size=LARGE)
    reserved.abort()
    assert (stream.size(), stream.stats().nbytes) == (0, 0) and snapshot(stream).used_bytes < 4 * LARGE
    assert (number_of(latest.get()), latest.missed) == (199, 199)


def test_latest_gives_the_newest_once_even_from_before_it_began_and_after_a_close():
    stream = stream_of(0, 1)
    latest = stream.subscribe(latest=True)
    assert (number_of(latest.get()), latest.missed) == (1, 0)
    reader = blocked(stream, latest.get)
    put(stream, 2)
    assert number_of(reader.result()) == 2
    ordinary = stream.subscribe()
    put(stream, 3, 4, 5)
    stream.close()
    assert (list(map(number_of, latest)), latest.missed) == ([5], 2)
    assert list(map(number_of, ordinary)) == [3, 4, 5] and ordinary.missed == 0
    assert list(map(number_of, stream.subscribe(latest=True))) == [5]


def test_a_subscribers_arrays_outlast_later_elements_and_the_stream():
    stream = stream_of()
    first, second = (stream.subscribe() for _ in range(2))
    put(stream, 1, size=LARGE)
    (number, one), (_, other) = first.get(), second.get()
    other[:] = 0
    put(stream, *range(2, 9), size=LARGE)
    stream.unlink()
    assert number_of((number, one)) == 1


def test_a_dead_subscriber_is_dropped():
    stream = stream_of(capacity=1, subscribers=2)
    stuck = Child(lambda: (stream.subscribe(), os.kill(os.getpid(), signal.SIGSTOP)))
    survivor = stream.subscribe()
    stream.put(element(0))
    assert number_of(survivor.get()) == 0
    writer = blocked(stream, stream.put, element(1))
    stuck.kill()
    writer.result()
    assert (number_of(survivor.get()), stream.stats().subscriptions) == (1, 1)


@pytest.mark.parametrize("ending", ["close", "drop", "detach"])
def test_a_subscription_that_has_ended_holds_nobody_up(ending):
    stream = stream_of(capacity=1)
    other = pickle.loads(pickle.dumps(stream))
    subscriptions = [other.subscribe()]
    put(stream, 0, size=LARGE)
    kept = subscriptions[0].get()
    reader = ending != "drop" and blocked(stream, subscriptions[0].get)
    {"close": subscriptions[0].close, "detach": other.detach}.get(ending, list)()
    assert not reader or isinstance(reader.exception(), CancelledError)
    if ending == "drop":
        subscriptions.clear()
    put(stream, 1, 2, 3)
    assert number_of(kept) == 0


def test_a_failed_producer_reaches_every_subscriber_after_its_elements():
    stream = stream_of()
    subscriptions = stream.subscribe(), stream.subscribe(), stream.subscribe(latest=True)
    Child(lambda: die(block := stream.producing(), block.__enter__(), put(stream, 1))).wait()
    for subscription in subscriptions:
        assert number_of(subscription.get()) == 1
        with pytest.raises(PeerLostError, match="died"):
            subscription.get()
    stream.close()
    with pytest.raises(OutOfRangeError, match="no more for this subscription"):
        subscriptions[0].get()


def test_a_clear_drops_the_unread_and_the_newest_and_they_count_as_missed():
    stream = stream_of()
    subscriptions = stream.subscribe(), stream.subscribe(latest=True)
    put(stream, 0, 1)
    stream.clear()
    readers = [blocked(stream, subscription.get) for subscription in subscriptions]
    put(stream, 2)
    assert [number_of(reader.result()) for reader in readers] == [2, 2] == [each.missed for each in subscriptions]


def test_threads_that_share_a_subscription_share_its_elements():
    stream = stream_of()
    subscription = stream.subscribe()
    readers = [blocked(stream, subscription.get) for _ in range(3)]
    put(stream, 0, 1, 2)
    assert sorted(number_of(reader.result()) for reader in readers) == [0, 1, 2]


def test_misuse_is_named_and_changes_nothing():
    stream = stream_of(shared_name="a", subscribers=1)
    subscription = stream.subscribe()
    put(stream, 0)
    with pytest.raises(InvalidArgumentError, match="forked"):
        Child(subscription.get).result()
    Child(subscription.close).result()
    for error, text, call in [
        (TypeError, "Send its Broadcast", lambda: pickle.dumps(subscription)),
        (TypeError, "subscribe", lambda: iter(stream)),
        (InvalidArgumentError, "subscribe", lambda: shmstage.wait([stream])),
        (InvalidArgumentError, "latest", lambda: stream.subscribe("yes")),
        (InvalidArgumentError, "subscribers is -1", lambda: stream_of(subscribers=-1)),
        (InvalidArgumentError, r"subscribers 1 \(asked for 2\)", lambda: stream_of(shared_name="a", subscribers=2)),
        (TypeError, "subscribers", lambda: shmstage.StagingArea(subscribers=1)),
    ]:
        with pytest.raises(error, match=text):
            call()
    assert number_of(subscription.get(timeout=0)) == 0


def test_the_coroutines():
    async def main():
        stream = shmstage.Broadcast("int64", (), capacity=1)

        async def collect(subscription):
            return [int(value) async for value in subscription.aio]

        readers = [asyncio.create_task(collect(stream.subscribe())) for _ in range(2)]
        await stream.aio.put(1), await stream.aio.put(2)
        async with stream.aio.reserve() as value:
            value[...] = 3
        await stream.aio.close()
        return await asyncio.gather(*readers)

    assert asyncio.run(main()) == [[1, 2, 3]] * 2


def test_the_commands_know_it():
    stream = stream_of(shared_name="frames", capacity=4, subscribers=0)
    assert type(shmstage.attach("frames")) is shmstage.Broadcast
    with stream.subscribe():
        put(stream, 0, 1)
        (listed,) = json.loads(finish(shmstage_command("ls", "--json")))
        assert (listed["kind"], listed["size"], listed["subscriptions"]) == ("Broadcast", 2, 1)
        assert "with 2 unread" in " ".join(finish(shmstage_command("inspect", "frames")).split())
        assert "2/4" in finish(shmstage_command("top", "-n1", "--interval=0.01"))
        assert "is ok" in finish(shmstage_command("check", "frames"))
    assert_sound(stream)
    stream.unlink()
    Child(lambda: die(stream_of(0, shared_name="left", temporary=True).subscribe())).wait()
    assert wait_until(shmstage.gc) == 1 and not segments()


def test_an_unlink_gives_back_the_newest_element_though_a_handle_stays():
    stream = stream_of(shared_name="a")
    put(stream, 1, size=32 << 20)
    shmstage.unlink("a")
    assert Internals(stream).committed_bytes() < 1 << 20
