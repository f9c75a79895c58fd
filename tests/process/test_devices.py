import itertools
import os
import subprocess
import threading
import time

import numpy as np
import pytest

import shmstage
from shmstage import DeviceEmulator, InvalidArgumentError, PeerLostError, ops
from shmstage._device import host
from tests.helpers import Child, die, in_thread, is_gone, kill, run_script, segments, wait_for_waiters, wait_until

both_modes = pytest.mark.parametrize("processes", [False, True])


def feed(number, ordinal=0, **options):
    ops.infeed_enqueue(np.int64(number), ordinal, **options)


def result(ordinal=0, **options):
    return int(ops.outfeed_dequeue("int64", (), ordinal, **options))


def area_of(side, ordinal=0):
    return shmstage.attach(f"shmstage.{side}.{ordinal}")


def moody():
    """Doubles its input, but hangs on -1, raises on -2 and dies on -3."""
    number = ops.infeed_dequeue("int64", ())
    if number == -1:
        threading.Event().wait()
    if number == -2:
        raise ZeroDivisionError("bad batch")
    if number == -3:
        die()
    ops.outfeed_enqueue(2 * number)


@both_modes
def test_a_closure_keeps_state_per_device_and_leaving_leaves_nothing(processes):
    steps = iter(range(10))

    def step():
        a, b = ops.infeed_dequeue_tuple(["float32", "int32"], [(-1,), ()])
        ops.outfeed_enqueue_tuple([a * b, np.array([shmstage.current_ordinal(), next(steps), os.getpid()])])

    def feed_from_elsewhere():
        for ordinal in (0, 2, 2):
            ops.infeed_enqueue_tuple([np.ones(2, "f4"), np.int32(3)], ordinal, container="job")

    with DeviceEmulator(step, 3, container="job", processes=processes) as emulator:
        Child(feed_from_elsewhere).result()
        read = [ops.outfeed_dequeue_tuple(["float64", "int64"], [(2,), (3,)], n, container="job") for n in (2, 2, 0)]
    assert [(a.tolist(), *b[:2]) for a, b in read] == [([3, 3], 2, 0), ([3, 3], 2, 1), ([3, 3], 0, 0)]
    pids = {int(b[2]) for _, b in read}
    assert (len(pids), emulator.pid in pids) == (1 + processes, not processes)
    assert all(map(is_gone, [emulator.pid, *pids])) and not segments()


def test_a_program_may_be_defined_interactively():
    run_script("""
        from shmstage import ops
        offset = 5
        def step(): ops.outfeed_enqueue(ops.infeed_dequeue("int64", ()) + offset)
        with shmstage.DeviceEmulator(step):
            ops.infeed_enqueue(1, 0)
            assert ops.outfeed_dequeue("int64", (), 0) == 6
    """)


def test_tuples_are_atomic_with_many_readers():
    def read():
        return [tuple(map(int, ops.outfeed_dequeue_tuple(["int64"] * 2, [(), ()], 0))) for _ in range(100)]

    with DeviceEmulator():
        readers = [Child(read) for _ in range(3)]
        for number in range(300):
            ops.infeed_enqueue_tuple([number, -number], 0)
        assert sorted(pair for reader in readers for pair in reader.result()) == [(n, -n) for n in range(300)]


def test_a_stuck_device_is_named_and_holds_up_no_other():
    with pytest.warns(RuntimeWarning, match="discards 3 unfinished infeed"):  # noqa: SIM117
        with DeviceEmulator(moody, 4, capacity=2, shutdown_timeout=0.1) as emulator:
            for number in (-1, 1, 1):
                feed(number, 2)
            with pytest.raises(TimeoutError, match=rf"device 2 \(pid {emulator.pid}\) last took an input .* s ago"):
                feed(1, 2, timeout=0.05)
            for number, ordinal in itertools.product(range(20), (0, 1, 3)):
                feed(number, ordinal)
                assert result(ordinal) == 2 * number
            assert (emulator.stats()[2].state, emulator.stats()[2].steps) == ("busy", 0)


def test_rings_are_bounded_in_bytes():
    with DeviceEmulator(memory_limit=100), pytest.raises(shmstage.ResourceExhaustedError, match="101 bytes"):
        ops.infeed_enqueue(np.zeros(101, "u1"), 0)


def test_ordinals_are_checked_on_both_sides():
    def step():
        ops.infeed_dequeue("int64", ())
        ops.infeed_enqueue(1, 0)

    with pytest.warns(RuntimeWarning, match="1 unfinished"), DeviceEmulator(step, 2):
        for ordinal, cause in ((-1, "0 or more on the host"), (-2, "0 or more"), (2, "has 0 to 1"), (1.0, "integer")):
            for attempt in (lambda n: feed(1, n), result):
                with pytest.raises(InvalidArgumentError, match=cause):
                    attempt(ordinal)
        for attempt in (shmstage.current_ordinal, lambda: ops.outfeed_enqueue(1), lambda: ops.infeed_dequeue("i8", ())):
            with pytest.raises(InvalidArgumentError, match="only inside a device program"):
                attempt()
        feed(1)
        with pytest.raises(PeerLostError, match="-1 only inside a device program"):
            result()


def test_a_wrong_read_shows_both_sides_and_leaves_the_element():
    with DeviceEmulator():
        feed(5)
        for dtype, shape in (("int32", ()), ("int64", (1,))):
            with pytest.raises(InvalidArgumentError, match=rf"is \[int64 \(\)\], but the read asks for \[{dtype} "):
                ops.outfeed_dequeue(dtype, shape, 0)
        assert result() == 5


def test_a_wrong_shape_sent_to_a_device_comes_back_as_an_error():
    with pytest.warns(RuntimeWarning, match="discards 1"), DeviceEmulator(moody):
        ops.infeed_enqueue(np.zeros(3, "i8"), 0)
        with pytest.raises(PeerLostError, match=r"is \[int64 \(3,\)\], but the read asks for \[int64 \(\)\]"):
            result()


def test_a_batch_is_sharded_and_gathered_along_any_axis():
    def step():
        ops.outfeed_enqueue_tuple([x + shmstage.current_ordinal() for x in ops.infeed_dequeue_tuple(["i8"] * 2, None)])

    rows, columns = np.zeros((6, 2), "i8"), np.zeros((2, 3), "i8")
    with DeviceEmulator(step, 3):
        with pytest.raises(InvalidArgumentError, match=r"component 1 .* size 2 does not divide among 3 devices"):
            ops.infeed_enqueue_sharded([rows, columns])
        ops.infeed_enqueue_sharded([rows, columns], [0, -1])
        a, b = ops.outfeed_dequeue_sharded(["i8"] * 2, [(6, 2), (2, 3)], [0, 1])
        assert (a[:, 0].tolist(), b.tolist()) == ([0, 0, 1, 1, 2, 2], [[0, 1, 2]] * 2)


def test_each_device_gets_a_scalar_and_sends_its_own():
    def step():
        rows, rate = ops.infeed_dequeue_tuple(["i8", "f8"], [(2,), ()])
        ops.outfeed_enqueue(rate * rows.sum())

    with DeviceEmulator(step, 2):
        ops.infeed_enqueue_sharded([np.arange(4), 0.5])
        assert ops.outfeed_dequeue_sharded(["f8"], [()])[0].tolist() == [0.5, 2.5]


def test_a_sharded_timeout_keeps_the_devices_in_step():
    with DeviceEmulator(num_devices=2, capacity=1):
        for number in range(3):
            feed(number, 1)
        with pytest.raises(TimeoutError):
            ops.infeed_enqueue_sharded(np.arange(2), timeout=0.01)
        with pytest.raises(TimeoutError):
            ops.outfeed_dequeue_sharded(["i8"], [(2,)], timeout=0.01)
        assert area_of("infeed", 0).stats().total_in == 0 and [result(1) for _ in range(3)] == [0, 1, 2]


@both_modes
def test_a_programs_exception_follows_what_it_had_sent(processes):
    with pytest.warns(RuntimeWarning, match="1 unfinished"), DeviceEmulator(moody, 2, processes=processes):
        feed(1), feed(-2)
        assert result() == 2
        for attempt in (result, result, lambda: [feed(1) or area_of("infeed").clear() for _ in itertools.count()]):
            with pytest.raises(PeerLostError, match=r"(?s)device 0.*in moody.*ZeroDivisionError: bad batch"):
                attempt()
        feed(4, 1)
        assert result(1) == 8


@both_modes
def test_blocked_hosts_learn_of_a_kill_and_a_resume_keeps_results_in_their_places(processes):
    with pytest.warns(RuntimeWarning, match="SIGKILL.*resume=True"):  # noqa: SIM117
        with DeviceEmulator(moody, 2, capacity=2, processes=processes) as emulator:
            for number in (1, -1, 2, 3):
                feed(number)
            waiting = [in_thread(feed, 4), in_thread(result, 1)]
            wait_for_waiters(area_of("infeed")), wait_for_waiters(area_of("outfeed", 1))
            kill(emulator.pid)
            assert [type(call.exception(10)) for call in waiting] == [PeerLostError] * 2
    with pytest.raises(shmstage.AlreadyExistsError, match=r"4 elements unread.*resume=True"), DeviceEmulator(moody, 2):
        pass
    with DeviceEmulator(moody, 2, capacity=2, resume=True, processes=processes):
        assert result() == 2
        with pytest.raises(PeerLostError, match="interrupted"):
            result()
        assert [result(), result()] == [4, 6]
    assert not segments()


@pytest.mark.filterwarnings("ignore:.*resume=True")
def test_random_kills_never_pair_a_result_with_the_wrong_input():
    count, read = 3000, []
    for attempt in itertools.count():
        with DeviceEmulator(moody, capacity=0, resume=True, step_time=0.0001) as emulator:
            for number in range(count * (attempt == 0)):
                feed(number)
            for _ in range(count - len(read) if attempt == 6 else 20):
                try:
                    read.append(result())
                except PeerLostError:
                    read.append(None)
            if attempt == 6:
                break
            kill(emulator.pid)
    assert read.count(None) <= 6 and all(value in (None, 2 * number) for number, value in enumerate(read))


def test_one_devices_process_may_die_alone():
    with pytest.warns(RuntimeWarning, match="1 unfinished"), DeviceEmulator(moody, 2, processes=True) as emulator:
        feed(-3), feed(1, 1)
        with pytest.raises(PeerLostError, match=f"pid {emulator.stats()[0].pid}.*has died"):
            result()
        assert result(1) == 2


def test_a_container_has_one_live_emulator():
    with DeviceEmulator():
        with pytest.raises(shmstage.AlreadyExistsError, match="is running"), DeviceEmulator(resume=True):
            pass
        feed(1)
        assert result() == 1


@both_modes
def test_an_emulator_ends_with_its_owner(processes):
    pids = shmstage.Queue()

    def own():
        with DeviceEmulator(processes=processes) as emulator:
            pids.put([emulator.pid, emulator.stats()[0].pid])
            die()

    Child(own)
    started = pids.get(timeout=60)
    wait_until(lambda: all(map(is_gone, started)))
    assert not segments()


def test_leaving_finishes_what_was_fed_for_a_reader_elsewhere():
    with DeviceEmulator(moody, step_time=0.01):
        reader = Child(lambda: [result() for _ in range(8)])
        wait_for_waiters(area_of("outfeed"))
        for number in range(8):
            feed(number)
    assert reader.result() == list(range(0, 16, 2))


def test_a_host_that_waits_too_long_is_told_what_to_do(monkeypatch, recwarn):
    def warned(text):
        return wait_until(lambda: any(text in str(warning.message) for warning in recwarn))

    monkeypatch.setattr(host, "WARNING_SECONDS", 0.1)
    feeding = in_thread(lambda: [feed(number) for number in range(5)])
    warned("no emulator is running")
    with DeviceEmulator(capacity=1):
        warned("full outfeed that nobody reads")
        assert recwarn[-1].filename == __file__
        assert [result() for _ in range(4)] == [0, 1, 2, 3]
        feeding.result(10)
    warned("1 unread outfeed")


@both_modes
def test_the_figures_start_at_the_first_infeed_and_again_at_a_reset(processes):
    def counted(device):
        return device.busy_seconds + device.starved_seconds + device.blocked_seconds + device.transfer_seconds

    with DeviceEmulator(num_devices=2, step_time=0.01, processes=processes) as emulator:
        for begin, steps in ((lambda: None, 1), (emulator.reset_stats, 2)):
            wait_until(lambda: min(device.state_seconds for device in emulator.stats()) > 0.2)
            start = time.monotonic()
            begin()
            for number in range(steps):
                feed(number), result()
            wait_until(lambda: emulator.stats()[0].state == "starved")
            used, idle = emulator.stats()
            assert max(counted(used), counted(idle)) <= time.monotonic() - start
            assert (used.steps, used.bytes_in, idle.steps) == (steps, 8 * steps, 0)
            assert min(used.busy_seconds, idle.starved_seconds) >= 0.009


def test_the_report_says_where_the_time_went():
    with DeviceEmulator(num_devices=2, capacity=1, step_time=0.02, bandwidth=800) as emulator:
        feed(1), feed(2)
        wait_until(lambda: (now := emulator.stats()[0]).steps and now.state == "blocked" and now.state_seconds > 0.01)
        assert [result(), result()] == [1, 2]
    used, idle = emulator.stats()
    assert (used.steps, used.bytes_in, used.bytes_out, idle.steps) == (2, 16, 16, 0)
    assert used.busy_seconds >= 0.04 and used.transfer_seconds >= 0.04 and used.blocked_seconds >= 0.01
    assert idle.starved_seconds >= 0.08 and idle.utilisation < used.utilisation


@pytest.mark.parametrize(
    "options",
    [{"program": 3}, {"program": threading.Lock().acquire}, {"num_devices": 0}, {"capacity": -1}, {"bandwidth": 0}],
)
def test_bad_options_start_nothing(options):
    with pytest.raises(InvalidArgumentError):
        DeviceEmulator(**options)


def test_sharded_batches_stay_whole_among_several_feeders_and_readers():
    def feed_batches(first):
        for number in range(first, first + 150):
            ops.infeed_enqueue_sharded(np.full(2, number), timeout=30)

    def read_batches():
        return [ops.outfeed_dequeue_sharded(["int64"], [(2,)], timeout=30)[0].tolist() for _ in range(150)]

    with DeviceEmulator(num_devices=2, capacity=1):
        feeders = [Child(feed_batches, first) for first in (0, 150)]
        readers = [in_thread(read_batches) for _ in range(2)]
        assert sorted(batch for reader in readers for batch in reader.result()) == [[n, n] for n in range(300)]
        assert [feeder.result() for feeder in feeders] == [None, None]


@pytest.mark.filterwarnings("ignore:.*resume=True")
def test_a_first_step_that_had_answered_is_not_reported_as_interrupted():
    def lingering():
        moody()
        threading.Event().wait()

    with DeviceEmulator(lingering) as emulator:
        feed(1), feed(2)
        assert result() == 2
        kill(emulator.pid)
    with DeviceEmulator(moody, resume=True):
        assert result() == 4


def test_leaving_tells_of_a_failure_that_no_call_met():
    def step():
        moody()
        raise OSError("the checkpoint failed")

    with pytest.warns(RuntimeWarning, match="OSError: the checkpoint failed"), DeviceEmulator(step):
        feed(1)
        assert result() == 2


def test_processes_that_a_program_starts_end_with_the_emulator():
    def step():
        ops.infeed_dequeue("int64", ())
        ops.outfeed_enqueue(subprocess.Popen(["sleep", "100"]).pid)

    with DeviceEmulator(step):
        feed(1)
        pid = result()
    wait_until(lambda: is_gone(pid))


def test_a_plain_feeder_cannot_take_the_room_of_a_sharded_batch():
    """It waits for device 0's only place, which the sharded op has reserved while that waits for device 1."""
    with DeviceEmulator(num_devices=2, capacity=1) as emulator:
        for number in range(3):
            feed(number, 1)
        sharded = in_thread(ops.infeed_enqueue_sharded, np.array([10, 11]), timeout=30)
        wait_for_waiters(area_of("infeed", 1))
        plain = in_thread(lambda: [feed(number) for number in range(20, 23)])
        wait_until(lambda: any(wait.side == "producer" for p in area_of("infeed").stats().peers for wait in p.waits))
        assert result(1) == 0
        sharded.result(30)
        assert ops.outfeed_dequeue("int64", (1,), 0) == 10
        assert [result() for _ in range(3)] == [20, 21, 22] and plain.result(30)
        assert [result(1), result(1), ops.outfeed_dequeue("int64", (1,), 1)] == [1, 2, 11]
        assert emulator.stats()[0].bytes_in == 32


def test_a_program_that_exits_has_failed_whatever_its_code():
    def leaving():
        ops.infeed_dequeue("int64", ())
        raise SystemExit(0)

    with pytest.warns(RuntimeWarning, match="sys.exit"), DeviceEmulator(leaving):
        feed(1)
        with pytest.raises(PeerLostError, match=r"sys\.exit"):
            result(timeout=30)


@pytest.mark.parametrize("side", ["infeed", "outfeed"])
def test_after_a_kill_in_the_middle_of_a_sharded_op_the_next_one_refuses_to_mix_batches(side):
    def call():
        if side == "infeed":
            return ops.infeed_enqueue_sharded(np.arange(2))
        return ops.outfeed_dequeue_sharded(["int64"], [(2,)])

    def die_after_one_device():
        name = "publish" if side == "infeed" else "read"
        real = getattr(host.Feed, name)
        setattr(host.Feed, name, lambda *args, **peek: [real(*args, **peek), peek or die()][0])
        call()

    with pytest.warns(RuntimeWarning, match="discard"), DeviceEmulator(num_devices=2, shutdown_timeout=0):
        ops.infeed_enqueue_sharded(np.arange(2))
        Child(die_after_one_device).wait()
        with pytest.raises(PeerLostError, match="batches would mix"):
            call()
