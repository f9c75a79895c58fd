"""Other users and PID namespaces, and files that are not what they should be."""

import contextlib
import json
import os
import random
import struct

import pytest

import shmstage
from shmstage import _core
from shmstage._broker import identity, shm
from shmstage._broker.names import Address
from tests.conformance.samples import JOURNAL_OFFSET
from tests.helpers import Child, Uniform, finish, path_of, start_script, unshared, wait_for_waiters, wait_until

NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as another user")


def as_nobody(function):
    os.chmod(os.environ["SHMSTAGE_DIR"], 0o1777)

    def run():
        os.setgid(NOBODY)
        os.setuid(NOBODY)
        return function()

    return Child(run).result()


def test_peers_with_equal_pids_in_different_namespaces_are_told_apart():
    area = shmstage.StagingArea("int64", shared_name="apart", producers=2)
    code = """
        with shmstage.attach("apart").producing() as area:
            area.put(os.getpid())
            sys.stdin.read()
            area.put(2)
    """
    doomed, other = (start_script(code, prefix=unshared("-pf", "--kill-child"), stdin=-1) for _ in range(2))
    assert [area.get(timeout=60), area.get(timeout=60)] == [1, 1]
    assert [peer.same_pid_namespace for peer in area.stats().peers] == [True, False, False]
    doomed.kill()
    wait_until(lambda: area.stats().producers_lost == 1)
    finish(other)
    assert area.get() == 2
    with pytest.raises(shmstage.PeerLostError):
        area.get()


@as_root
def test_another_user_is_refused_unless_the_mode_allows():
    shmstage.StagingArea("int64", shared_name="closed").put(1)
    shmstage.StagingArea("int64", shared_name="open", mode=0o666).put(2)
    with pytest.raises(shmstage.NotFoundError):
        as_nobody(lambda: shmstage.attach("open"))
    with pytest.raises(shmstage.InvalidArgumentError, match="mode="):
        as_nobody(lambda: shmstage.attach("closed", owner="root"))
    assert as_nobody(lambda: shmstage.attach("open", owner=0).get()) == 2
    with pytest.raises(shmstage.InvalidArgumentError, match="alone may unlink"):
        as_nobody(lambda: shmstage.attach("open", owner=0).unlink())
    assert not shmstage.attach("open").is_closed()


@as_root
@pytest.mark.parametrize("planted", ["segment", "symlink", "fifo"])
def test_what_another_user_planted_under_our_name_is_refused(planted):
    genuine = shmstage.Queue(shared_name="ours", mode=0o666)
    genuine.detach()
    path, content = path_of(genuine), path_of(genuine).read_bytes()
    elsewhere = path.rename(path.with_name("elsewhere"))
    plant = {"segment": lambda: path.write_bytes(content), "symlink": lambda: path.symlink_to(elsewhere)}
    as_nobody(plant.get(planted, lambda: os.mkfifo(path)))
    for attempt in (lambda: shmstage.attach("ours"), lambda: shmstage.Queue(shared_name="ours", if_exists="replace")):
        with pytest.raises(shmstage.DataLossError, match=f"belongs to user {NOBODY}"):
            attempt()
    assert shmstage.list_containers() == [] and elsewhere.read_bytes() == content


def with_word(content, offset, word):
    return content[:offset] + struct.pack("Q", word) + content[offset + 8 :]


def stored(kind):
    u = Uniform(kind, shared_name="stored")
    for number in range(5):
        u.put(number, 100 * number)
    u.container.detach()
    return path_of(u.container)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: b"", "not a shmstage segment"),
        (lambda content: bytes(len(content)), "not a shmstage segment"),
        (lambda content: content[:100], "truncated"),
        (lambda content: content[:-4096], "truncated"),
        (lambda content: with_word(content, 8, 3), "newer.*upgrade"),
        (lambda content: with_word(content, 8, 1), "header is damaged"),
        (lambda content: with_word(content, _core.HEADER_BYTES + 8, 1), "header is damaged"),
        (lambda content: with_word(content, _core.HEADER_BYTES + 4000, 1), "room that no feature uses"),
        (lambda content: content.replace(b'"stored"', b'"stoned"'), "header is damaged"),
        (lambda content: content[:256] + b"\xff" * 8 + content[264:], "damaged"),
    ],
)
def test_a_damaged_segment_is_refused_and_can_be_replaced(damage, cause):
    path = stored("StagingArea")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(shmstage.DataLossError, match=cause):
        shmstage.attach("stored")
    assert shmstage.StagingArea(shared_name="stored", if_exists="replace").size() == 0


@pytest.mark.parametrize(("entries", "offset"), [(1, 1 << 30), (1, 8), (1, 257), (256, 256)])
def test_a_dead_holders_damaged_journal_is_not_replayed(entries, offset):
    path = stored("StagingArea")
    content = with_word(path.read_bytes(), 128, _core.PEER_LIMIT)  # the lock is held, by nobody who lives
    path.write_bytes(with_word(with_word(content, JOURNAL_OFFSET, entries), JOURNAL_OFFSET + 16, offset))
    try:
        with pytest.raises(shmstage.DataLossError, match="journal"):
            Child(shmstage.attach, "stored").result()
    finally:
        path.unlink()


def test_a_segment_under_anothers_name_is_refused():
    stored("StagingArea").rename(Address.of("", "other").path)
    with pytest.raises(shmstage.DataLossError, match="its file holds 'stored'"):
        shmstage.attach("other")
    shmstage.unlink("other")


def use_if_possible():
    """Whether it was refused. Anything but an error of ours fails the test."""
    shmstage.list_containers()
    try:
        with shmstage.attach("stored") as container:
            container.stats()
            with contextlib.suppress(TimeoutError, shmstage.OutOfRangeError):
                (container.dequeue if hasattr(container, "dequeue") else container.get)(timeout=0)
            container.clear(timeout=0)
    except shmstage.Error:
        return True
    return False


def test_no_damage_to_the_header_crashes_a_reader(kind):
    path, chance = stored(kind), random.Random(0)
    content = path.read_bytes()

    def fuzz():
        refusals = 0
        for offset in [*range(0, 1024, 8), *range(1024, 9000, 40)]:
            for word in (1, 4096, len(content) - 64, 2**63, chance.getrandbits(64)):
                path.write_bytes(with_word(content, offset, word))
                refusals += use_if_possible()
        return refusals

    try:
        assert Child(fuzz).result() > 1000
    finally:
        path.write_bytes(content)


def mutations(value):
    yield from (None, True, -1, 2**70, 1.5, "", "x", "O", "V0", "(2,)f4", [], [[]], [-5] * 40, {}, {"a": 1})
    if isinstance(value, dict):
        for key in value:
            yield {other: item for other, item in value.items() if other != key}
            yield from (value | {key: changed} for changed in mutations(value[key]))
    elif isinstance(value, list):
        yield from (value[:-1], value * 2)
        for index, item in enumerate(value):
            yield from ([*value[:index], changed, *value[index + 1 :]] for changed in mutations(item))


def test_no_description_crashes_a_reader_even_with_a_valid_checksum():
    queue = shmstage.PaddingFIFOQueue(
        4, {"x": "float32", "s": bytes}, {"x": (-1,), "s": ()}, padding_values={"x": 1, "s": b"-"}, shared_name="stored"
    )
    path, good = path_of(queue), json.loads(queue._handle.description.encode())
    queue.unlink()

    def fuzz():
        refusals = 0
        for text in [b"", b"\xff", b"[" * 100_000, *(json.dumps(one).encode() for one in mutations(good))]:
            with path.open("w+b") as file:
                identity.format_segment(file.fileno(), text, address_range=1 << 24, capacity=4)
            refusals += use_if_possible()
            path.unlink(missing_ok=True)
        return refusals

    assert Child(fuzz).result() > 300


def reformatted(features=0, **fields):
    """A container as a later release might make it."""
    area = shmstage.StagingArea("int64", shared_name="later")
    description = json.loads(area._handle.description.encode()) | fields
    area.unlink()
    with path_of(area).open("w+b") as file:
        identity.format_segment(
            file.fileno(), json.dumps(description).encode(), address_range=1 << 24, features=features
        )
    return path_of(area)


def test_a_description_may_have_fields_that_we_do_not_know():
    reformatted(colour="green")
    shmstage.attach("later").put(1)
    assert shmstage.attach("later").get() == 1


@pytest.mark.parametrize(("features", "cause"), [(1 << 40, "newer.*upgrade"), (_core.FEATURE_WHOLE_KEYS, "damaged")])
def test_a_segment_with_a_feature_that_we_do_not_expect_is_refused_and_left_whole(features, cause):
    path = reformatted(features, temporary=True)
    content = path.read_bytes()
    for attempt in (shmstage.attach, lambda name: shmstage.StagingArea(shared_name=name)):
        with pytest.raises(shmstage.DataLossError, match=cause):
            attempt("later")
    assert (shmstage.gc(), shmstage.list_containers(), path.read_bytes()) == (0, [], content)


def test_a_waiter_in_another_namespace_is_woken():
    area = shmstage.StagingArea("int64", shared_name="apart")
    waiter = start_script("print(shmstage.attach('apart').get())", prefix=unshared("-pf", "--ipc", "--kill-child"))
    wait_for_waiters(area)
    area.put(4)
    assert finish(waiter) == "4\n"


@as_root
def test_gc_removes_a_scratch_file_that_a_strict_umask_has_closed_to_its_owner():
    def leave_one_and_collect():
        os.umask(0o277)
        os.close(shm.create(Address.of("", "any").scratch_path("id")))
        shmstage.gc()

    as_nobody(leave_one_and_collect)
    assert not os.listdir(os.environ["SHMSTAGE_DIR"])
