"""The code keeps to the layers that docs/design.md describes. import-linter checks those of the Python."""

import ast
import graphlib
import re

import pytest

from tests.helpers import ROOT

PACKAGE = ROOT / "shmstage"
C_LAYERS = ["engine/base", "engine/heap", "engine/storage", "engine/delivery", "engine", "binding"]


def python_imports():
    """For each module, those of ours that it imports anywhere, functions and type-checking blocks included."""
    paths = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    known = {*paths, "shmstage._core"}
    graph = {}
    for module, path in paths.items():
        statements = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        named = {
            name for node in statements for alias in node.names for name in (node.module, f"{node.module}.{alias.name}")
        }
        graph[module] = named & known
    return graph


def c_uses():
    """For each C file, the others whose functions or objects it names."""
    core = PACKAGE / "_core"
    texts = {str(path.relative_to(core)): re.sub(r"(?s)/\*.*?\*/", "", path.read_text()) for path in core.rglob("*.c")}
    owners = {}
    for file, text in texts.items():
        definitions = re.findall(r"(?m)^(?!static|typedef|enum)\w[\w *]*?[ *](\w+)(?:\(| =|;)", text)
        methods = re.findall(r"(?m)^METHOD\((\w+)\)", text)
        owners |= dict.fromkeys([*definitions, *(f"handle_{name}" for name in methods)], file)
    expanded = {file: re.sub(r"FAST\((\w+)", r"handle_\1", text) for file, text in texts.items()}
    words = {file: re.findall(r"(?<![\w.>])\w+", re.sub(r'"[^"\n]*"', "", text)) for file, text in expanded.items()}
    return {file: {owners[word] for word in words[file] if word in owners} - {file} for file in texts}


@pytest.mark.parametrize("graph", [python_imports, c_uses])
def test_there_are_no_circles(graph):
    found = graph()
    assert sum(map(len, found.values())) > 50
    graphlib.TopologicalSorter(found).prepare()


def test_c_calls_point_down():
    for file, used in c_uses().items():
        for other in used:
            assert C_LAYERS.index(file.rpartition("/")[0]) >= C_LAYERS.index(other.rpartition("/")[0]), (file, other)


def test_what_is_built_on_containers_reaches_into_them_only_through_internals():
    for path in [*PACKAGE.rglob("*.py"), *(ROOT / "tools").rglob("*.py")]:
        if path.parent.name not in ("_broker", "_containers", "_pool", "_service"):
            assert not re.findall(r"(?<!shmstage)\._(?:core|handle|callbacks)\b", path.read_text()), path
