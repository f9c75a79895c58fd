"""A container's declared structure, dtypes, shapes and padding."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmstage import _core
from shmstage._base.arguments import integer, refuse
from shmstage._base.cached import cached_property
from shmstage._base.errors import InvalidArgumentError, ResourceExhaustedError
from shmstage._schema import dtypes as dtype_rules
from shmstage._schema import nesting, strings
from shmstage._schema.dtypes import DType
from shmstage._schema.values import to_padding

Shape = tuple[int, ...]
_STRUCTURES = {"array": _core.AS_ARRAY, "tuple": _core.AS_TUPLE, "dict": _core.AS_DICT, "any": _core.AS_GIVEN}


def require_component_count(count: int) -> None:
    if not count:
        raise InvalidArgumentError("an element needs at least one component")
    if count > _core.COMPONENT_LIMIT:
        raise ResourceExhaustedError(
            f"an element has {count} components, and the limit is {_core.COMPONENT_LIMIT}. Stack some of them."
        )


def require_rank(rank: int) -> None:
    if rank > _core.RANK_LIMIT:
        raise ResourceExhaustedError(f"rank {rank} is above the limit of {_core.RANK_LIMIT}. Merge some axes.")


def parse_shape(shape: Any) -> Shape | None:
    """Checks a shape, in which free dimensions become -1. None is any rank."""
    if shape is None:
        return None
    if not isinstance(shape, list | tuple) and not (isinstance(shape, np.ndarray) and shape.ndim == 1):
        raise refuse("a shape", shape, "a tuple of dimensions such as (224, 224, 3), or () for a scalar")
    require_rank(len(shape))
    return tuple(-1 if dim is None else integer("a dimension", dim, least=-1) for dim in shape)


def shape_fits(shape: Shape, declared: Shape | None) -> bool:
    return declared is None or (
        len(shape) == len(declared) and all(wanted in (-1, dim) for dim, wanted in zip(shape, declared, strict=True))
    )


@dataclasses.dataclass(frozen=True)
class Schema:
    """The structure, dtypes and shapes of an element.

    It has entries, which `indices` choose among. Each is one component, or if it nests, several.
    """

    structure: str = "any"
    names: tuple[str, ...] = ()  # of the entries of a dict
    dtypes: tuple[DType, ...] = ()
    shapes: tuple[Shape | None, ...] = ()
    padding: tuple[bytes | None, ...] = ()  # one item's payload; None is zero
    branches: tuple[nesting.Tree, ...] = ()  # the tree of each entry, if any of them nests

    @classmethod
    def parse(cls, dtypes: Any, shapes: Any = None, padding_values: Any = None) -> Schema:
        if dtypes is None:
            if shapes is not None:
                raise InvalidArgumentError("shapes were given without dtypes. Give both, or neither.")
            return cls()
        names: tuple[Any, ...] = ()
        structure, specs = "array", [dtypes]
        if isinstance(dtypes, Mapping):
            structure, names, specs = "dict", tuple(dtypes), list(dtypes.values())
            if not all(isinstance(name, str) for name in names):
                raise refuse("the list of component names", names, "strings")
        elif isinstance(dtypes, list | tuple) and not dtype_rules.is_one_outermost_dtype(dtypes):
            structure, specs = "tuple", list(dtypes)
        leaves: list[Any] = []
        branches = tuple(nesting.parse(spec, leaves, _core.COMPONENT_LIMIT) for spec in specs)
        require_component_count(len(leaves))
        unset = (None,) * len(leaves)
        schema = cls(structure, names, tuple(map(dtype_rules.parse, leaves)), unset, unset, branches * any(branches))
        if shapes is not None and not (structure != "array" and isinstance(shapes, list | tuple) and not shapes):
            schema = dataclasses.replace(schema, shapes=tuple(map(parse_shape, schema.split("shapes", shapes))))
        return schema if padding_values is None else schema._padded_with(padding_values)

    def _padded_with(self, values: Any) -> Schema:
        each = isinstance(values, Mapping | list | tuple)
        given = self.split("padding_values", values, is_sparse=True) if each else [values] * len(self.dtypes)
        padding = []
        for index, value in enumerate(given):
            dtype = self.dtypes[index]
            try:
                item = None if value is None else to_padding(value, dtype)
                if item is not None and item.ndim:
                    raise InvalidArgumentError(f"has shape {item.shape}, expected a scalar")
                padding.append(None if item is None else _payload_unless_zero(item, dtype))
            except InvalidArgumentError as error:
                raise InvalidArgumentError(f"the padding of {self.label(index)} {error}") from None
        return dataclasses.replace(self, padding=tuple(padding))

    @cached_property
    def entries(self) -> tuple[nesting.Tree, ...]:
        return self.branches or (None,) * len(self.dtypes)

    @cached_property
    def tree(self) -> nesting.Tree:
        if self.structure == "dict":
            return dict(zip(self.names, self.entries, strict=True))
        return None if self.structure == "array" else self.entries

    @cached_property
    def _paths(self) -> list[list[str]]:
        """For each entry, what to call its components."""
        keys: Sequence[Any] = self.names or range(len(self.entries))
        return [list(nesting.paths(tree, repr(key))) for key, tree in zip(keys, self.entries, strict=True)]

    def components_of(self, entries: tuple[int, ...]) -> tuple[int, ...]:
        if not self.branches:
            return entries
        starts = [0, *itertools.accumulate(map(len, self._paths))]
        return tuple(index for entry in entries for index in range(starts[entry], starts[entry + 1]))

    def split(self, what: str, nested: Any, *, is_sparse: bool = False) -> list[Any]:
        """One item per component, from something in the structure of the dtypes."""
        return nesting.flatten(self.tree, nested, what, [], is_sparse=is_sparse)

    def join(self, items: Sequence[Any]) -> Any:
        """Puts one item per component into the structure of the dtypes. It is the inverse of `split`."""
        if self.branches:
            return nesting.build(self.tree, iter(items))
        if self.structure == "dict":
            return dict(zip(self.names, items, strict=True))
        return items[0] if self.structure == "array" else tuple(items) or None

    def label(self, index: int) -> str:
        if self.structure == "array":
            return "the element"
        return f"component {[*itertools.chain(*self._paths)][index] if self.dtypes else index}"

    def declared_shapes(self) -> Any:
        return self.join(self.shapes) if any(shape is not None for shape in self.shapes) else None

    def padding_item(self, index: int) -> NDArray[Any]:
        """The padding of a variable-length component, as one item."""
        return strings.decode(np.empty((), self.dtypes[index]), self.padding[index] or bytes(8))

    def for_core(self) -> tuple[int, tuple[Any, ...]]:
        names = self.names if self.names and not self.branches else (None,) * len(self.dtypes)
        structure = _STRUCTURES[self.structure]
        components = tuple(zip(self.dtypes, names, self.shapes, self.padding, strict=True))
        return _core.AS_NESTED if self.branches else structure, components

    def to_json(self) -> dict[str, Any]:
        return {
            "structure": self.structure,
            "names": self.names,
            "dtypes": [dtype_rules.text_of(dtype).decode() for dtype in self.dtypes],
            "shapes": self.shapes,
            "padding": [item and item.hex() for item in self.padding],
        } | ({"branches": list(map(nesting.to_json, self.branches))} if self.branches else {})

    @classmethod
    def from_json(cls, stored: dict[str, Any], *, opaque_ml_dtypes: bool = False) -> Schema:
        """Reads a stored schema.

        It raises ValueError, TypeError, LookupError or AttributeError if that is malformed.
        """
        texts = stored["dtypes"]
        schema = cls(
            stored["structure"],
            tuple(stored["names"]),
            tuple(_stored_dtype(text, opaque_ml_dtypes) for text in texts),
            tuple(map(parse_shape, stored["shapes"])),
            tuple(None if item is None else bytes.fromhex(item) for item in stored["padding"]),
            tuple(map(nesting.from_json, stored.get("branches", ()))),
        )
        least, most = {"any": (0, 0), "array": (1, 1)}.get(schema.structure, (1, _core.COMPONENT_LIMIT))
        names = len(schema.entries) if schema.structure == "dict" else 0
        sound = least <= len(texts) <= most and len(set(schema.names)) == len(schema.names) == names
        sound &= all(isinstance(name, str) for name in schema.names)
        if schema.branches:
            sound &= schema.structure in ("dict", "tuple") and sum(map(len, schema._paths)) == len(texts)
        for dtype, _, _, item in schema.for_core()[1]:
            if item is not None and isinstance(dtype, np.dtype) and not dtype_rules.is_variable(dtype):
                sound &= len(item) == dtype.itemsize
        if not sound:
            raise ValueError("its parts disagree")
        return schema


def _stored_dtype(text: str, opaque_ml_dtypes: bool) -> Any:
    try:
        return dtype_rules.BY_TEXT[text.encode()]
    except InvalidArgumentError:
        if opaque_ml_dtypes:
            return text
        raise


def _payload_unless_zero(item: NDArray[Any], dtype: DType) -> bytes | None:
    payload = strings.encode(item, dtype) if dtype_rules.is_variable(dtype) else item.astype(dtype).tobytes()
    return payload if any(payload) else None
