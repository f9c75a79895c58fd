"""Dtypes that nest. An element is stored as its leaves, in order, and a tree says how they go together.

A tree is None for a leaf, or a dict, list or tuple of trees.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from shmstage._base.arguments import refuse
from shmstage._base.errors import InvalidArgumentError
from shmstage._schema import dtypes

Tree = dict[str, "Tree"] | list["Tree"] | tuple["Tree", ...] | None
DEPTH_LIMIT = 32


def items(branch: Any) -> list[tuple[Any, Any]]:
    return list(branch.items() if isinstance(branch, Mapping) else enumerate(branch))


def like(branch: Any, children: list[Any]) -> Any:
    if isinstance(branch, Mapping):
        return dict(zip(branch, children, strict=True))
    return children if isinstance(branch, list) else tuple(children)


def parse(spec: Any, leaves: list[Any], most_leaves: int, depth: int = 1) -> Tree:
    """The tree of one entry of `dtypes`. It adds its dtypes to `leaves`, and stops once there are too many."""
    if not isinstance(spec, Mapping | list | tuple) or len(leaves) > most_leaves or dtypes.is_one_dtype(spec):
        leaves.append(spec)
        return None
    if not spec or depth == DEPTH_LIMIT:
        raise refuse("a part of dtypes", spec, f"at least one dtype, nested at most {DEPTH_LIMIT} deep")
    if isinstance(spec, Mapping) and not all(isinstance(name, str) for name in spec):
        raise refuse("the list of component names", tuple(spec), "strings")
    tree: Tree = like(spec, [parse(child, leaves, most_leaves, depth + 1) for _, child in items(spec)])
    return tree


def paths(tree: Tree, path: str) -> Iterator[str]:
    """The path of each leaf, such as `'obs'[0]`."""
    if tree is None:
        yield path
    for key, child in items(tree or ()):
        yield from paths(child, f"{path}[{key!r}]")


def _children(branch: Any, given: Any, what: str) -> list[Any]:
    """The children of `given`, in the order of the branch's. A list and a tuple may stand for each other."""
    if isinstance(branch, dict):
        if not isinstance(given, Mapping) or given.keys() != branch.keys():
            found = f"keys {list(given)}" if isinstance(given, Mapping) else f"type {type(given).__name__}"
            raise InvalidArgumentError(f"{what} has {found}, expected a dict with keys {list(branch)}")
        return [given[name] for name in branch]
    children = list(given) if isinstance(given, list | tuple) else None
    if children is None or len(children) != len(branch):
        found = f"type {type(given).__name__}" if children is None else f"length {len(children)}"
        raise InvalidArgumentError(f"{what} has {found}, expected a tuple of {len(branch)}, one per dtype")
    return children


def flatten(tree: Tree, given: Any, what: str, leaves: list[Any], *, is_sparse: bool = False) -> list[Any]:
    """Adds the leaves of `given` to `leaves`. If it is sparse, what stands for a whole branch goes to each of its
    leaves, and a key that is left out is None."""
    if tree is None:
        leaves.append(given)
        return leaves
    if is_sparse and not isinstance(given, Mapping | list | tuple):
        given = like(tree, [given] * len(tree))
    elif is_sparse and isinstance(tree, dict) and isinstance(given, Mapping):
        given = dict.fromkeys(tree) | dict(given)
    children = _children(tree, given, what)
    if not any(tree.values() if isinstance(tree, dict) else tree):
        leaves += children
        return leaves
    for (key, branch), child in zip(items(tree), children, strict=True):
        flatten(branch, child, f"{what}[{key!r}]", leaves, is_sparse=is_sparse)
    return leaves


def build(tree: Tree, leaves: Iterator[Any]) -> Any:
    if tree is None:
        return next(leaves)
    if isinstance(tree, dict):
        return {name: build(child, leaves) for name, child in tree.items()}
    return type(tree)([build(child, leaves) for child in tree])


def to_json(tree: Tree) -> Any:
    """The tree as JSON can hold it. JSON has no tuples, so a sequence begins with the name of its type."""
    if isinstance(tree, dict):
        return {name: to_json(child) for name, child in tree.items()}
    return tree and [type(tree).__name__, *map(to_json, tree)]


def from_json(stored: Any) -> Tree:
    if isinstance(stored, dict):
        return {name: from_json(child) for name, child in stored.items()}
    tree: Tree = None if stored is None else {"list": list, "tuple": tuple}[stored[0]](map(from_json, stored[1:]))
    return tree
