"""Traces recorded on TensorFlow 2.22.0: every outcome here is TensorFlow's own."""

import json

import numpy as np
import pytest

import shmstage
from tests.helpers import DATA, assert_same, assert_sound

TRACES = json.loads((DATA / "tf-traces.json").read_text())["traces"]


def tensor(dtype, shape, data):
    if dtype == "string":
        return np.fromiter(map(bytes.fromhex, data), object).reshape(shape)
    if dtype.startswith("complex"):
        data = [complex(*pair) for pair in data]
    return np.array(data, dtype).reshape(shape)


def build(kind, config):
    if "Queue" in kind:
        return getattr(shmstage, kind)(config["capacity"], config["dtypes"], config["shapes"])
    return getattr(shmstage, kind)(**config)


def perform(container, op):
    name, arguments = op["op"], {key: value for key, value in op.items() if key not in ("op", "out")}
    if "values" in arguments:
        arguments["values"] = [tensor(*value) for value in op["values"]]
    if name in ("size", "incomplete_size", "is_closed"):
        return {"value": getattr(container, name)()}
    result = getattr(container, name.removesuffix("_no_key"))(**arguments, timeout=0)
    if result is None:
        return "ok"
    if name == "get_no_key":
        return {"key": result[0], "values": list(result[1])}
    return {"values": list(result[1] if name == "get" and "key" in op else result)}


@pytest.mark.parametrize("trace", TRACES, ids=lambda trace: f"{trace['kind']}-{trace['seed']}")
def test_behaves_as_tensorflow_did(trace):
    container = build(trace["kind"], trace["config"])
    for op in trace["ops"]:
        try:
            found = perform(container, op)
        except shmstage.DeadlineExceededError:
            found = "blocks"
        except shmstage.Error as error:
            found = {
                "error": next(kind for kind in type(error).__mro__ if kind is not shmstage.DuplicateKeyError).__name__
            }
        expected = op["out"]
        if "values" in expected:
            assert_same(found.pop("values"), [tensor(*value) for value in expected["values"]])
            expected = {key: value for key, value in expected.items() if key != "values"}
        assert found == expected, op
    assert_sound(container)
