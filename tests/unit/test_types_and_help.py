"""help() and a type checker are enough to use the library."""

import dataclasses
import inspect
import pydoc
import re
import sys

import numpy as np
import pytest

import shmstage
from shmstage._broker.info import LostPeer, WaitInfo
from shmstage._cache.store import CacheStats
from shmstage._containers.options import Options
from shmstage._loader.options import OptionKeywords
from tests.helpers import ROOT, start

CLASSES = [each for name in shmstage.__all__ if inspect.isclass(each := getattr(shmstage, name))]
USED = [each for each in CLASSES if not issubclass(each, Exception)]

PROGRAM = """
import shmstage

numbers = shmstage.Queue[int](4, shared_name="numbers", if_exists="replace")
numbers.put(1)
numbers.put("one")  # arg-type
total: int = numbers.get() + sum(numbers)
text: str = numbers.get()  # assignment
with numbers.lease() as leased:
    leased.upper()  # attr-defined
anything = shmstage.Queue()
anything.put(object())

area = shmstage.attach("batches", kind=shmstage.StagingArea)
area.put(1, timeout=1)
area.enqueue(1)  # attr-defined
area.get(timout=1)  # call-arg
shmstage.attach("batches").whatever()
shmstage.StagingArea("int8", shared_nmae="a")  # call-arg
shmstage.FIFOQueue(1, "int8", if_exists="overwrite")  # arg-type
shmstage.Broadcast("int8", on_peer_lost="skip")  # arg-type
shmstage.StaginArea()  # attr-defined
shmstage.SharedList(["a"])[0] + 1  # operator
shmstage.ops.unstage(["int8"], name="a")  # call-arg


def report(container: shmstage.Container, loader: shmstage.LoaderStats, device: shmstage.DeviceStats) -> float:
    peer: shmstage.PeerInfo = container.stats().peers[0]
    return peer.views + loader.waited_seconds + device.utilization  # attr-defined


async def serve(lease: shmstage.Lease[int], room: shmstage.Reservation, frames: shmstage.Subscription) -> None:
    await numbers.aio.put(lease.element)
    await numbers.aio.put(None)  # arg-type
    await frames.aio.get(timeout="1")  # arg-type
    room.commit()  # attr-defined
"""


def test_mypy_finds_just_the_mistakes_of_a_users_program(tmp_path):
    pytest.importorskip("mypy")
    (path := tmp_path / "program.py").write_text(PROGRAM)
    out, _ = start(
        sys.executable, "-m", "mypy", "--cache-dir", tmp_path, "--disable-error-code=no-any-return", path, cwd=ROOT
    ).communicate()
    found = {int(line): code for line, code in re.findall(r"(?m)^\S*program.py:(\d+): error: .*\[(\S+)\]$", out)}
    marked = {number: line.split("# ")[1] for number, line in enumerate(PROGRAM.split("\n"), 1) if "# " in line}
    assert found == marked, out


@pytest.mark.parametrize("kind", [*USED, CacheStats, WaitInfo, LostPeer])
def test_help_explains_every_argument_field_and_method(kind):
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
    elif kind in (shmstage.Container, shmstage.Lease, shmstage.Reservation, shmstage.Subscription):
        names = ["Raises"]  # users do not construct these
    else:
        names = [*inspect.signature(kind).parameters, "Raises"]
    if kind is shmstage.Loader:
        names = [*(name for name in names if name != "options"), *OptionKeywords.__annotations__]
    if issubclass(kind, shmstage.Container):
        names += [*Options.__annotations__, "Lifetime"]
    assert [name for name in names if name[0] != "_" and not re.search(rf"\b{name}:", kind.__doc__)] == []
    members = inspect.getmembers(kind, lambda each: inspect.isroutine(each) or isinstance(each, property))
    inherited = {"Process", *(dir(np.ndarray) if kind is shmstage.SharedArray else ())}  # from Pool and from NumPy
    members = [(name, member) for name, member in members if name not in inherited]
    assert [name for name, member in members if not name.startswith("_") and not inspect.getdoc(member)] == []


def test_attach_checks_the_kind():
    with shmstage.PaddingFIFOQueue(1, "int8", shared_name="queue", temporary=True) as queue:
        for kind in (shmstage.Container, shmstage.FIFOQueue, shmstage.PaddingFIFOQueue):
            assert type(shmstage.attach("queue", kind=kind)) is shmstage.PaddingFIFOQueue
        for kind, text in ((shmstage.Queue[int], "is a PaddingFIFOQueue. kind asks for a Queue"), ("Queue", "kind is")):
            with pytest.raises(shmstage.InvalidArgumentError, match=text):
                shmstage.attach("queue", kind=kind)
        assert len(queue.stats().peers) == 1


def test_help_shows_each_option_of_the_loaders_and_the_ops_with_its_default():
    assert "max_restarts=3" in str(inspect.signature(shmstage.Loader))
    assert "seed=None" in pydoc.render_doc(shmstage.Loader)
    for name in shmstage.ops.__all__:
        assert "**" not in str(inspect.signature(getattr(shmstage.ops, name)))
