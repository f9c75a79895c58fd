"""What someone on call sees: `health`, the metrics, and the jobs in `top`."""

import importlib.metadata
import os
import re
import signal
import socket
import sys
import time
import urllib.request

import prometheus_client
import pytest
from prometheus_client.parser import text_string_to_metric_families

import shmstage
from shmstage._workers import activity
from tests.helpers import (
    Child,
    Uniform,
    blocked,
    die,
    finish,
    open_fast_path,
    path_of,
    run_script,
    shmstage_command,
    start,
    start_script,
    stopped_lock_holder,
    unshared,
    wait_until,
)


def command(*arguments):
    process = shmstage_command(*arguments)
    text = "".join(process.communicate(timeout=60))
    assert "Traceback" not in text
    return process.returncode, text


def lose_a_producer(container):
    def produce():
        with container.producing():
            die()

    child = Child(produce)
    child.wait()
    return child.pid


def damage(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * 8)


def test_the_version_is_the_distributions():
    assert command("--version") == (0, f"shmstage {shmstage.__version__}\n")
    assert shmstage.__version__ == importlib.metadata.version("shmstage")


def test_health_passes_what_is_sound_and_fails_what_is_missing():
    shmstage.Queue(shared_name="jobs").put(1)
    assert command("health", "--max-stall=1000", "--max-lease-age=1000") == (0, "ok: 1 container\n")
    code, text = command("health", "jobs", "jbos")
    assert code == 1 and text.startswith("'jbos' does not exist")


@pytest.mark.parametrize("arguments", [["health"], ["health", "jobs"], ["ls"]])
def test_a_lost_producer_is_a_failure(arguments):
    pid = lose_a_producer(shmstage.Queue(shared_name="jobs"))
    code, text = command(*arguments)
    assert code == 1 and f"'jobs': a producer (pid {pid}) died" in text


def test_health_finds_damage_in_a_container_that_nobody_uses():
    with shmstage.Queue(shared_name="jobs") as jobs:
        jobs.put(1)
        path = path_of(jobs)
    damage(path, 256)
    code, text = command("health")
    assert code == 1 and "'jobs': it is damaged" in text
    shmstage.unlink("jobs")


def test_the_path_that_an_error_names_can_be_removed():
    with shmstage.Queue(shared_name="jobs") as jobs:
        path = path_of(jobs)
    damage(path, 16)
    assert command("ls")[0] == 1
    code, text = command("health")
    assert code == 1 and str(path) in text
    assert command("rm", path) == (0, "")
    assert command("health") == (0, "ok: 0 containers\n")


def test_rm_leaves_other_files_alone(tmp_path):
    (tmp_path / "notes").touch()
    assert command("rm", tmp_path / "notes")[0] == 1 and (tmp_path / "notes").exists()


@pytest.mark.parametrize("arguments", [["top", "--interval"], ["health", "--max-stall"], ["health", "--max-lease-age"]])
def test_nan_is_no_number_of_seconds(arguments):
    code, text = command(*arguments, "nan")
    assert code == 2 and "not a number of seconds" in text


def test_probes_work_while_a_stopped_process_has_the_lock():
    u = Uniform("StagingArea", shared_name="stuck")
    stopped_lock_holder(u)
    assert command("health")[0] == command("metrics")[0] == 0


@pytest.mark.parametrize("on_fast_path", [False, True])
def test_the_age_of_a_lease_is_shown_and_bounded(on_fast_path):
    u = Uniform("StagingArea", shared_name="jobs")
    if on_fast_path:
        open_fast_path(u)
    u.put(0), u.put(1)
    first = u.container.lease()
    wait_until(lambda: u.container.stats().oldest_lease_seconds > 0.2)
    code, text = command("health", "--max-lease-age=0.1")
    assert code == 1 and f"pid {os.getpid()} has held a lease for" in text
    assert "Its oldest lease is" in command("ls")[1]
    first.ack()
    began = time.monotonic()
    with u.container.lease():
        assert 0 < u.container.stats().oldest_lease_seconds <= time.monotonic() - began + 0.02  # its clock is coarse
    assert u.container.stats().oldest_lease_seconds == 0


def test_a_stall_begins_with_the_last_read_however_long_the_container_was_idle():
    jobs = shmstage.Queue(shared_name="jobs")
    jobs.put(0)
    wait_until(lambda: jobs.stats().stalled_seconds > 0.6)
    jobs.put(1)
    code, text = command("health", "--max-stall=0.5")
    assert code == 1 and "none of its 2 elements has been read" in text
    began = time.monotonic()
    jobs.get()
    assert shmstage.list_containers()[0].stalled_seconds <= time.monotonic() - began + 0.15
    jobs.get()
    assert command("health", "--max-stall=0")[0] == 0
    began = time.monotonic()
    jobs.put(2)
    assert shmstage.list_containers()[0].stalled_seconds <= time.monotonic() - began + 0.15


@pytest.mark.parametrize("ending", ["abort", "clear"])
def test_a_long_lease_or_a_cleared_backlog_leaves_no_stall(ending):
    jobs = shmstage.Queue(shared_name="jobs")
    jobs.put(0)
    lease = jobs.lease() if ending == "abort" else None
    wait_until(lambda: max((info := shmstage.list_containers()[0]).oldest_lease_seconds, info.stalled_seconds) > 0.5)
    began = time.monotonic()
    lease.abort() if lease else (jobs.clear(), jobs.put(1))
    assert shmstage.list_containers()[0].stalled_seconds <= time.monotonic() - began


def test_an_idle_emulator_is_no_stall():
    with shmstage.DeviceEmulator():
        assert command("health", "--max-stall=0")[0] == 0


def test_an_element_that_keeps_coming_back_is_a_stall_until_it_is_acknowledged():
    jobs = shmstage.Queue(shared_name="jobs")
    for number in range(3):
        jobs.put(number)
    wait_until(lambda: jobs.lease().abort() or jobs.stats().stalled_seconds > 0.5)
    lease = jobs.lease()
    wait_until(lambda: shmstage.list_containers()[0].oldest_lease_seconds > 0.3)
    began = time.monotonic()
    lease.ack()
    assert shmstage.list_containers()[0].stalled_seconds <= time.monotonic() - began


def test_a_silent_producer_is_a_stall_once_a_reader_waits():
    jobs = shmstage.Queue(shared_name="jobs", producers=1)
    with jobs.producing():
        assert command("health", "--max-stall=0")[0] == 0
        reader = blocked(jobs, jobs.get)
        wait_until(lambda: jobs.stats().stalled_seconds > 0.1)
        code, text = command("health", "--max-stall=0.1")
        jobs.put(1)
    assert reader.result() == 1
    assert code == 1 and "its producers have put nothing" in text


def test_the_lease_of_a_dead_reader_is_a_stall():
    jobs = shmstage.Queue(shared_name="jobs")
    jobs.put(0)
    Child(lambda: die(jobs.lease())).wait()
    wait_until(lambda: shmstage.list_containers()[0].stalled_seconds > 0.1)


def test_a_store_never_stalls():
    items = shmstage.SharedList([1, 2], shared_name="items")
    assert command("health", "--max-stall=0") == (0, "ok: 1 container\n") and len(items) == 2


def test_only_deaths_count_as_deaths():
    jobs = shmstage.Queue(shared_name="jobs")
    Child(jobs.put, 1).wait()
    Child(die).wait()  # which has never used the handle that it inherited
    run_script("import shmstage; jobs = shmstage.attach('jobs'); jobs.put(2)")
    assert jobs.stats().peers_died == 0
    Child(lambda: die(jobs.put(3))).wait()
    assert shmstage.list_containers()[0].peers_died == 1  # before any peer has noticed
    start_script("import os, shmstage; jobs = shmstage.attach('jobs'); jobs.put(4); os.abort()").wait()
    assert jobs.stats().peers_died == 2
    assert re.search(r"peers_died +2", command("inspect", "jobs")[1])


def samples(text, name):
    found = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    assert all(sample.name.startswith("shmstage_") for sample in found)
    return {each.name.removeprefix("shmstage_"): each.value for each in found if each.labels.get("name") == name}


def test_the_metrics_parse_and_have_the_containers_figures():
    area = shmstage.StagingArea("int64", (), capacity=5, shared_name="area")
    for number in range(4):
        area.put(number)
    area.get(), area.lease().abort()
    Child(lambda: die(area.peek(0))).wait()
    with area.lease():
        code, text = command("metrics")
    found = samples(text, "area")
    expected = {"elements": 2, "capacity_elements": 5, "leased_elements": 1, "peers": 1, "peers_died_total": 1}
    expected |= {"put_elements_total": 4, "delivered_elements_total": 3, "redelivered_elements_total": 1}
    assert code == 0 and found.items() >= expected.items()
    assert found["oldest_lease_seconds"] > 0 and "memory_limit_bytes" not in found


@pytest.mark.parametrize("name", ['a"} 1\nshmstage_closed{name="b', "\\n\\", "\x1b[2J\r\u2028é", "\udcff"])
def test_a_name_stays_text_in_a_label(name):
    shmstage.Queue(shared_name=name, container=name).put(1)
    registry = prometheus_client.CollectorRegistry()
    registry.register(shmstage.metrics.Collector())
    text = prometheus_client.generate_latest(registry).decode()
    assert samples(text, name.replace("\udcff", "\\udcff"))["elements"] == 1


def test_a_counter_starts_anew_only_with_a_new_container():
    registry = prometheus_client.CollectorRegistry()
    registry.register(shmstage.metrics.Collector("job"))
    labels = {"shmstage_container": "job", "name": "jobs", "kind": "Queue"}
    for count in (3, 1):
        jobs = shmstage.Queue(shared_name="jobs", container="job", if_exists="replace")
        for number in range(count):
            jobs.put(number), jobs.get()
        assert registry.get_sample_value("shmstage_delivered_elements_total", labels) == count


def test_metrics_are_served_on_loopback_and_are_fresh():
    jobs, server = shmstage.Queue(shared_name="jobs"), shmstage_command("metrics", "--port", 0)
    url = server.stdout.readline().split()[-1]
    assert url.startswith("http://127.0.0.1:")
    for count in (1, 2):
        jobs.put(count)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as answer:
            assert samples(answer.read().decode(), "jobs")["elements"] == count
    server.send_signal(signal.SIGTERM)
    finish(server)


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, text = command("metrics", "--port", taken.getsockname()[1])
    assert code == 1 and "Address already in use" in text


def test_metrics_without_their_extra_name_it():
    code = "import sys; sys.modules['prometheus_client'] = None; from shmstage._cli import main; main(['metrics'])"
    assert "shmstage[metrics]" in start_script(code).communicate(timeout=60)[1]


def jobs_of(pid):
    return [job for job in activity.running_jobs() if job.pid == pid]


@pytest.mark.parametrize("workers", [0, 2])
def test_top_shows_a_loader_that_waits_for_its_data(workers, forking):
    code = f"""
        import shmstage, time
        class Stuck:
            def __len__(self): return 9
            def __getitem__(self, index): return index if index < 3 else time.sleep(1000)
        for _ in shmstage.Loader(Stuck(), num_workers={workers}): pass
    """
    pid = start_script(code).pid
    wait_until(lambda: [job.done for job in jobs_of(pid) if job.waited > 0.1] == [3])
    (row,) = [line for line in command("top", "-n1", "--interval=0.5")[1].splitlines() if line.startswith(f"{pid} ")]
    assert re.match(rf"{pid} +loader of Stuck +{workers} +3 +0.0 +[\d.]+ s +\d+% +\S*python", row)


def test_top_shows_an_executor_until_it_ends():
    earlier = jobs_of(os.getpid())

    def ours():
        return [job for job in jobs_of(os.getpid()) if job not in earlier and job.title == "executor"]

    with shmstage.ProcessPoolExecutor(2) as executor:
        assert list(executor.map(abs, range(5))) == list(range(5))
        wait_until(lambda: [(job.workers, job.done) for job in ours() if job.waited > 0.1] == [(2, 5)])
    assert not ours()


def test_any_number_of_loaders_take_one_descriptor_and_leave_top_when_they_end():
    code = """
        import os, shmstage
        from shmstage._workers.activity import ROWS, running_jobs
        count = lambda: sum(job.pid == os.getpid() for job in running_jobs())
        before = len(os.listdir("/proc/self/fd"))
        passes = [iter(shmstage.Loader(range(2))) for _ in range(2 * ROWS)]
        assert (len(os.listdir("/proc/self/fd")), count()) == (before + 1, ROWS)
        assert {len(list(each)) for each in passes[1:]} == {2} and count() == 1
        del passes
        assert count() == 0
    """
    run_script(code)


def test_a_lone_element_that_keeps_coming_back_is_a_stall_while_it_is_leased_too():
    (queue := shmstage.Queue()).put(0)
    queue.lease().abort()
    with queue.lease():
        wait_until(lambda: queue.stats().stalled_seconds > 0.2)
    assert not queue.stats().stalled_seconds


def test_a_new_container_with_as_many_puts_has_its_own_counters():
    collector = shmstage.metrics.Collector()
    for failures in (7, 2):
        (queue := shmstage.Queue(shared_name="jobs", if_exists="replace")).put(0)
        [queue.lease().abort() for _ in range(failures)]
        families = {family.name: family for family in collector.collect()}
        assert families["shmstage_redelivered_elements"].samples[0].value == failures


def test_metrics_are_served_at_the_address_and_by_the_name_that_is_asked_for():
    url = shmstage_command("metrics", "--port=0", "--host=localhost").stdout.readline().split()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"{url}?name[]=shmstage_damaged_containers") as answer:
        assert "//localhost:" in url and b"shmstage_damaged_containers" in answer.read()


def test_health_fails_where_it_cannot_open_the_containers():
    shmstage.Queue(shared_name="jobs")
    remount = 'd=$SHMSTAGE_DIR; mount --bind $d $d && mount -o remount,ro,bind $d && exec "$@"'
    health = start(*unshared("-m"), "sh", "-c", remount, "sh", sys.executable, "-m", "shmstage", "health")
    assert "read-only mount" in health.communicate()[0] and health.returncode == 1
