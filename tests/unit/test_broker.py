import os
import pickle

import pytest

import shmstage
from shmstage import AlreadyExistsError, InvalidArgumentError, NotFoundError, StagingArea
from tests.helpers import in_thread, path_of, segments


def test_any_text_is_a_name_and_none_collide():
    names = ["a", "A", "x" * 300, "x" * 299 + "y", "../../etc", "a/b", "..", " ", "é" * 512, "\0\n", "\udc80", "_a"]
    for number, name in enumerate(names):
        StagingArea(shared_name=name).put(number)
        StagingArea(shared_name="a", container=name).put(-number)
    assert len(segments()) == 2 * len(names)
    for number, name in enumerate(names):
        assert (shmstage.attach(name).get(), shmstage.attach("a", name).get()) == (number, -number)


def test_the_default_directory_is_dev_shm(monkeypatch):
    monkeypatch.delenv("SHMSTAGE_DIR")
    area = StagingArea(shared_name=(name := os.urandom(8).hex()), temporary=True)
    shmstage.attach(name).put(1)
    assert (str(path_of(area).parent), area.get()) == ("/dev/shm", 1)
    area.detach()
    assert not path_of(area).exists()


def test_the_environment_gives_the_default_container(monkeypatch):
    monkeypatch.setenv("SHMSTAGE_CONTAINER", "job")
    StagingArea(shared_name="a")
    monkeypatch.delenv("SHMSTAGE_CONTAINER")
    assert shmstage.attach("a", "job").size() == 0
    with pytest.raises(NotFoundError):
        shmstage.attach("a")


def test_attach_waits_for_the_creator_and_needs_no_schema():
    waiting = in_thread(shmstage.attach, "a", timeout=None)
    shmstage.PaddingFIFOQueue(3, {"x": "float32"}, {"x": (-1,)}, shared_name="a")
    info = waiting.result().stats()
    assert (info.kind, info.dtypes, info.shapes) == ("PaddingFIFOQueue", {"x": "float32"}, {"x": (-1,)})


def test_if_exists():
    first = StagingArea("int64", capacity=2, shared_name="a")
    first.put(1)
    assert StagingArea(shared_name="a").stats().capacity == 2
    with pytest.raises(AlreadyExistsError):
        StagingArea(shared_name="a", if_exists="error")
    with pytest.raises(InvalidArgumentError, match=r"kind StagingArea \(asked for FIFOQueue\).*int64.*int8"):
        shmstage.FIFOQueue(2, "int8", shared_name="a")
    assert StagingArea("int8", shared_name="a", if_exists="replace").size() == 0
    with pytest.raises(shmstage.CancelledError):
        first.get()


def test_a_handle_never_removes_or_reaches_a_successor():
    old = StagingArea(shared_name="a", temporary=True)
    pickled = pickle.dumps(old)
    StagingArea(shared_name="a", if_exists="replace").put(1)
    old.unlink()
    with pytest.raises(NotFoundError):
        pickle.loads(pickled)
    assert shmstage.attach("a").get() == 1


def test_a_temporary_container_goes_with_its_last_handle():
    with StagingArea(shared_name="a", temporary=True):
        second = shmstage.attach("a")
    assert segments()
    second.detach()
    assert not segments()


def test_a_private_container_uses_no_file():
    area = StagingArea()
    area.put(1)
    assert (segments(), shmstage.list_containers(), area.stats().temporary) == ([], [], True)


def test_reset_unlinks_one_namespace():
    for container, name in ("xa", "xb", "ya"):
        StagingArea(shared_name=name, container=container)
    shmstage.reset("x")
    assert [(info.container, info.shared_name) for info in shmstage.list_containers()] == [("y", "a")]
    with pytest.raises(NotFoundError):
        shmstage.unlink("a", "x")


def test_a_missing_directory_is_named(monkeypatch):
    monkeypatch.setenv("SHMSTAGE_DIR", "/no/such/folder")
    with pytest.raises(InvalidArgumentError, match="SHMSTAGE_DIR"):
        StagingArea(shared_name="a")
