"""What the executor's tests run. Spawned workers import it, so it imports little."""

import multiprocessing
import os
import resource
import signal
import time
from pathlib import Path

state = []


def wait_for(path, result=None):
    Path(f"{path}.begun").touch()
    while not os.path.exists(path):
        time.sleep(0.002)
    return result


def fail(error):
    raise error


def remember(*values):
    state.extend(values)


def remembered():
    return state


def unpicklable():
    return lambda: None


def start_a_child():
    (child := multiprocessing.get_context("fork").Process(target=abs, args=(1,))).start()
    child.join()
    return child.exitcode


def die_if(condition, result=None):
    if condition:
        os.kill(os.getpid(), signal.SIGKILL)
    return result


def die_once(path):
    if not os.path.exists(path):
        Path(path).touch()
        die_if(True)
    return "again"


def set_limit(*arguments):
    resource.setrlimit(*arguments)


def allocate(nbytes):
    return len(bytes(nbytes))


def fork_and_exit(code):
    if not (pid := os.fork()):
        raise SystemExit(code)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


class SlowToPickle:
    def __init__(self, seconds):
        self.seconds = seconds

    def __reduce__(self):
        time.sleep(self.seconds)
        return int, ()


def meet(folder, count, _=None):
    """Returns once so many processes are in this function."""
    Path(folder, str(os.getpid())).touch()
    while len(os.listdir(folder)) < count:
        time.sleep(0.002)
