"""A kill at each line of the Python that creates a container."""

import itertools
import sys

import shmstage
from tests.helpers import Child, die, segments


def test_a_creator_killed_at_any_line_leaves_the_name_usable():
    def create(fatal_line):
        lines = itertools.count()

        def trace(frame, event, argument):
            if frame.f_code.co_filename.endswith(
                ("creation.py", "identity.py", "shm.py", "files.py", "handle.py", "abandoned.py")
            ):
                return die() if next(lines) == fatal_line else trace

        sys.settrace(trace)
        shmstage.StagingArea("int8", shared_name="contested", if_exists="replace")

    for fatal_line in itertools.count():
        shmstage.StagingArea("int8", shared_name="contested").detach()
        survived = Child(create, fatal_line).wait() == 0
        assert [(info.dtypes, info.size) for info in shmstage.list_containers()] in ([], [("int8", 0)])
        shmstage.gc()
        assert len(segments()) == len(shmstage.list_containers())
        area = shmstage.StagingArea("float32", shared_name="contested", if_exists="replace")
        area.put(1.5)
        assert shmstage.attach("contested").get() == 1.5
        area.unlink()
        if survived:
            break
    assert fatal_line > 50
