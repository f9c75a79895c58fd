"""What a run leaves for the next: a finished one nothing, a short one its stream, and a broken one no surprise."""

import re

import pytest

import shmstage
from shmstage import AlreadyExistsError, OutOfRangeError, PeerLostError
from tests.helpers import (
    ROOT,
    START_METHODS,
    Child,
    Uniform,
    die,
    finish,
    run_script,
    segments,
    shmstage_command,
    start_script,
    wait_until,
)


def opened(kind="StagingArea", **options):
    return Uniform(kind, shared_name="run", producers=1, **options)


def produce(kind="StagingArea", numbers=(1, 2), **options):
    box = opened(kind, **options)
    with box.container, box.container.producing():
        for number in numbers:
            box.put(number)


def consume(kind="StagingArea"):
    box = opened(kind)
    with box.container:
        return list(box)


def break_off(kind="StagingArea", ending=die, **options):
    def run():
        box = opened(kind, **options)
        with box.container.producing():
            box.put(9)
            ending()

    Child(run).wait()


@pytest.mark.parametrize("temporary", [None, True])
def test_a_stream_waits_for_its_reader_and_then_leaves_nothing(kind, temporary):
    for _ in range(2):
        Child(lambda: produce(kind, temporary=temporary)).result()
        assert shmstage.gc() == 0 and Child(consume, kind).result() == [1, 2]
        assert not segments()


@pytest.mark.parametrize("temporary", [None, True])
def test_a_second_producer_that_is_refused_or_killed_does_not_cost_the_first_its_stream(temporary):
    produce(temporary=temporary)
    with pytest.raises(shmstage.CancelledError, match="was closed"):
        produce(temporary=temporary)
    Child(lambda: die(block := opened().container.producing(), block.__enter__())).wait()
    assert shmstage.gc() == 0 and consume() == [1, 2]


def test_with_temporary_false_a_finished_container_stays(kind):
    produce(kind, temporary=False)
    assert consume(kind) == [1, 2] and shmstage.gc() == 0 and segments()


def test_a_container_is_not_finished_until_a_reader_is_told_of_the_end(kind):
    produce(kind)
    box = opened(kind)
    with box.container:
        assert box.drain() == [1, 2] and box.container.is_closed() and shmstage.wait([box.container])
    assert segments()
    with pytest.warns(RuntimeWarning, match="was empty before"):
        assert consume(kind) == []
    assert not segments()


def test_a_container_that_keeps_a_remainder_is_not_finished():
    with shmstage.FIFOQueue(4, "int64", (), shared_name="run") as queue:
        queue.enqueue_many([1, 2, 3]), queue.close()
        assert len(list(queue.batches(2, drop_remainder=True))) == 1
    with shmstage.attach("run") as queue:
        assert queue.dequeue() == 3
    assert not segments()


def test_a_finished_container_goes_with_its_last_process_and_not_before():
    produce()
    with shmstage.attach("run"):
        assert Child(consume).result() == [1, 2] and segments()
    assert not segments()


def test_a_finished_container_whose_last_process_was_killed_does_not_spoil_the_next_run():
    produce()
    Child(lambda: die(box := opened(), list(box))).wait()
    produce(numbers=[3])
    assert consume() == [3]


def test_a_finished_container_goes_with_a_child_of_a_plain_fork():
    produce()
    run_script(
        """
        area, gate = shmstage.attach("run"), shmstage.Queue()
        if not os.fork():
            gate.get(), list(area), sys.exit(0)
        area.detach(), gate.put(None), os.wait()
        os._exit(0)
        """
    )
    assert not segments()


def test_only_an_ordinary_subscription_finishes_a_broadcast():
    with shmstage.Broadcast("int64", shared_name="run") as stream:
        stream.put(1), stream.close()
        assert list(stream.subscribe(latest=True)) == [1]
    with shmstage.attach("run") as stream, pytest.raises(OutOfRangeError):
        stream.subscribe().get()
    assert not segments()


def test_arrays_outlive_a_finished_container():
    box = opened()
    with box.container, box.container.producing():
        box.put(7, 100_000)
    with shmstage.attach("run") as area:
        ((_, payload),) = area
    assert not segments() and (payload == 7).all()


def test_ls_says_that_a_temporary_container_waits_for_its_first_reader():
    produce(temporary=True)
    (info,) = shmstage.list_containers()
    assert info.awaits_reader and "waits for its first reader" in finish(shmstage_command("ls"))


@pytest.mark.parametrize(
    ("use", "stays"),
    [
        (lambda area: area.stats(), True),
        (lambda area: area.lease().abort(), True),
        (lambda area: die(area.lease()), True),
        (lambda area: area.lease().ack(), False),
        (lambda area: area.get(), False),
        (lambda area: area.peek(0), True),
    ],
)
def test_a_temporary_container_waits_only_until_somebody_has_read(use, stays):
    produce(temporary=True)
    Child(lambda: use(shmstage.attach("run")) and None).wait()
    shmstage.gc()
    assert bool(segments()) == stays


@pytest.mark.parametrize("ending", [lambda: 1 / 0, die])
def test_a_temporary_container_whose_producer_failed_goes_even_if_it_was_closed(ending):
    break_off(temporary=True, ending=lambda: (shmstage.attach("run").close(), ending()))
    shmstage.gc()
    assert not segments()


@pytest.mark.parametrize("ending", [lambda: 1 / 0, die])
def test_a_new_run_does_not_go_on_behind_one_that_broke_off_unless_it_is_told_to(kind, ending):
    break_off(kind, ending)
    with pytest.raises(AlreadyExistsError, match=r'if_exists="attach".*"replace"'):
        produce(kind)
    produce(kind, if_exists="attach")
    assert sorted(consume(kind)) == [1, 2, 9]
    break_off(kind, ending)
    produce(kind, if_exists="replace")
    assert consume(kind) == [1, 2]


def begin_producing(container):
    with container.producing():
        pass


@pytest.mark.parametrize("method", START_METHODS)
def test_no_producer_of_a_new_run_goes_on_because_another_has_attached_first(method):
    break_off()
    first, second = opened().container, opened().container
    for container in (first, second):
        with pytest.raises(AlreadyExistsError):
            Child(begin_producing, container, method=method).result()


@pytest.mark.parametrize("open_it", [lambda: shmstage.attach("run"), lambda: opened(on_peer_lost="wait").container])
def test_attach_and_a_patient_handle_go_on_behind_a_broken_run(open_it):
    break_off()
    begin_producing(open_it())
    assert consume() == [9]


@pytest.mark.parametrize("forked", [False, True])
def test_a_producer_is_replaced_while_a_process_of_its_run_is_attached(forked):
    box, gate = opened(), shmstage.Queue()
    if forked:
        reader = Child(gate.get)
        box.container.detach()
    break_off()
    produce()
    assert consume() == [9, 1, 2]
    if forked:
        gate.put(None), reader.result()


def test_a_reader_drains_a_broken_run_and_a_new_one_may_then_begin():
    break_off()
    box = opened()
    assert box.get() == 9
    with pytest.raises(PeerLostError):
        box.get()
    begin_producing(box.container)
    assert list(box) == []


def readme_program(name, count):
    code = re.search(rf"```python\n# {name}.py\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert name == "consumer" or "range(60)" in code
    return start_script(code.replace("range(60)", f"range({count})").replace("sleep(0.05)", "sleep(0)"))


@pytest.mark.parametrize("count", [3, 60])
@pytest.mark.parametrize("first", ["producer", "consumer"])
def test_the_readmes_programs_deliver_everything_in_either_order_twice_and_leave_nothing(first, count):
    def is_as_far_as_it_gets():
        return producer.poll() is not None or any(
            peer.waits for info in shmstage.list_containers() for peer in info.peers
        )

    for _ in range(2):
        consumer = readme_program("consumer", count) if first == "consumer" else None
        producer = readme_program("producer", count)
        if not consumer:
            wait_until(is_as_far_as_it_gets)
            consumer = readme_program("consumer", count)
        finish(producer)
        assert [int(line.split()[0]) for line in finish(consumer).splitlines()] == list(range(count))
        assert not segments()
