"""What everyday inputs cost: a put and a get of each in one process, beside those of a plain array."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from costs import each
from harness import FORK, Case, Figures

import shmstage
from shmstage import ops

FLOATS = np.zeros(16, np.float32)


def through(dtypes: Any, value: Callable[[], Any], timeout: int | None = None) -> Figures:
    area, element = shmstage.StagingArea(dtypes), value()
    if timeout is None:
        return each(lambda _: (area.put(element), area.get()))
    return each(lambda _: (area.put(element, timeout=timeout), area.get(timeout=timeout)))


def tensor() -> Any:
    import torch

    return torch.zeros(16)


def through_ops() -> Figures:
    name = f"bench-{os.getpid()}"
    try:
        return each(lambda _: (ops.stage([FLOATS], shared_name=name), ops.unstage(["float32"], shared_name=name)))
    finally:
        shmstage.attach(name).unlink()


def polling(make: Callable[[], Any]) -> Figures:
    queue = make()

    def poll(_: int) -> None:
        try:
            queue.get(timeout=0)
        except Exception:
            return
        raise ValueError("it was not empty")

    return each(poll, 50_000)


def _alone(title: str, trial: Callable[[], Figures]) -> Case:
    return Case(title, {"shmstage": trial}, lower_is_better=True)


CASES = {
    "input-one-array": _alone("16 floats", partial(through, "float32", lambda: FLOATS)),
    "input-timeout": _alone("16 floats, timeout=5", partial(through, "float32", lambda: FLOATS, 5)),
    "input-tensor": _alone("a tensor of 16 floats", partial(through, "float32", tensor)),
    "input-ops": _alone("ops.stage and unstage", through_ops),
    "input-two-arrays": _alone(
        "16 floats and an int32 array", partial(through, ["float32", "int32"], lambda: (FLOATS, np.array(7, np.int32)))
    ),
    "input-int": _alone("16 floats and a Python int", partial(through, ["float32", "int32"], lambda: (FLOATS, 7))),
    "input-str": _alone("16 floats and a str", partial(through, ["float32", str], lambda: (FLOATS, "n01440764"))),
    "input-empty": Case(
        "an empty get(timeout=0)",
        {
            "shmstage": partial(polling, partial(shmstage.StagingArea, "float32")),
            "shmstage.Queue": partial(polling, shmstage.Queue),
            "multiprocessing.Queue": partial(polling, FORK.Queue),
        },
        lower_is_better=True,
    ),
}
