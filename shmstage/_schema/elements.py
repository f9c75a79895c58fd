"""Whole elements, checked against a schema and put in the form that the core reads."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmstage._base.arguments import INT64_MAX, integer, refuse
from shmstage._base.errors import InvalidArgumentError, OtherElement, ResourceExhaustedError, with_reason
from shmstage._schema import dtypes, nesting, strings
from shmstage._schema.schema import Schema, Shape, parse_shape, require_component_count, require_rank, shape_fits
from shmstage._schema.values import outer_shape, to_array

Expected = tuple[tuple[bytes, bytes | None], ...]
"""For each component: the text of its dtype, and its dimensions as packed int64, or None for any."""
WORTH_A_LOOK = 10_000  # items


class Converted(NamedTuple):
    sources: list[Any]  # for each component an array, or for strings (dtype, shape, the payload of each row)
    indices: tuple[int, ...] | None  # of those components, if they are not all
    single: bool  # it was a bare array


def parse_indices(schema: Schema, indices: Any) -> tuple[int, ...]:
    """The positions of the entries that `indices` names, in the order given.

    Names may come in any order, and numbers must increase.
    """
    if isinstance(indices, np.ndarray) and indices.ndim == 1:
        indices = indices.tolist()
    if not isinstance(indices, list | tuple | range) or not indices:
        raise refuse("indices", indices, "a list of at least one component")
    if schema.names and all(isinstance(name, str) for name in indices):
        positions = tuple(schema.names.index(name) for name in indices if name in schema.names)
        if len(set(positions)) != len(positions) or len(positions) != len(indices):
            raise refuse("indices", indices, f"different names out of {list(schema.names)}")
        return positions
    positions = tuple(integer("an index", index, most=len(schema.entries) - 1) for index in indices)
    if not positions or positions != tuple(sorted(set(positions))):
        raise refuse("indices", indices, "strictly increasing numbers")
    return positions


def _select(schema: Schema, values: Any, indices: Any) -> tuple[tuple[int, ...], list[Any]]:
    positions = parse_indices(schema, indices)
    if schema.names and isinstance(values, Mapping):
        names = [schema.names[position] for position in positions]
        if values.keys() != set(names):
            raise InvalidArgumentError(f"values has keys {list(values)}, but indices names {names}")
        items = [values[name] for name in names]
    else:
        items = list(values) if isinstance(values, list | tuple) else [values]
    if len(items) != len(positions):
        raise InvalidArgumentError(f"there are {len(items)} values for {len(positions)} indices")
    if not schema.branches:
        return positions, items
    leaves: list[Any] = []
    for position, item in zip(positions, items, strict=True):
        nesting.flatten(
            schema.entries[position],
            item,
            f"component {(schema.names[position] if schema.names else position)!r}",
            leaves,
        )
    return schema.components_of(positions), leaves


def selection(schema: Schema, positions: tuple[int, ...], arrays: Sequence[Any]) -> Any:
    """What a read of some entries returns. `arrays` are their components, in order."""
    leaves, ordered = iter(arrays), sorted(positions)
    values = tuple(nesting.build(schema.entries[position], leaves) for position in ordered)
    return dict(zip((schema.names[position] for position in ordered), values, strict=True)) if schema.names else values


def _require_outer_shape(outer: Shape, declared: Shape | None, many: bool) -> None:
    """Refuses a Python sequence of the wrong outer shape before it is converted, which for a vast one is slow."""
    if math.prod(outer) > WORTH_A_LOOK and declared is not None and not shape_fits(outer, declared[: len(outer)]):
        raise InvalidArgumentError(f"has {'rows of ' * many}shape {outer}, expected {declared}")


def _source(schema: Schema, index: int, value: Any, many: bool) -> Any:
    typed = bool(schema.dtypes)
    if typed and not schema.dtypes[index].names:
        _require_outer_shape(outer_shape(value)[many:], schema.shapes[index], many)
    # A view, whose shape and dtype nobody else can change between these checks and the copy.
    array = to_array(value, schema.dtypes[index] if typed else None).view()
    dtype = schema.dtypes[index] if typed else dtypes.parse(array.dtype)
    if many and not array.ndim:
        raise InvalidArgumentError("is a scalar, but enqueue_many splits along axis 0")
    shape = array.shape[many:]
    require_rank(len(shape))
    if typed and not shape_fits(shape, schema.shapes[index]):
        raise InvalidArgumentError(f"has {'rows of ' * many}shape {shape}, expected {schema.shapes[index]}")
    dtypes.text_of(dtype)
    if dtypes.is_variable(dtype):
        rows = [array[row, ...] for row in range(len(array))] if many else [array]
        return dtype, shape, [strings.encode(row, dtype) for row in rows]
    if many or (not typed and array.dtype != dtype):
        # The rows of a tensor are copied, since it could be resized while the first of them wait.
        return np.array(array, dtype, order="C", copy=(many and hasattr(value, "resolve_conj")) or None)
    return array


def convert(schema: Schema, values: Any, indices: Any, many: bool) -> Converted:
    positions = None
    sequence = isinstance(values, list | tuple)
    if indices is not None:
        positions, items = _select(schema, values, indices)
    elif schema.structure == "any":
        if isinstance(values, Mapping):
            raise InvalidArgumentError("a dict needs a container with dtypes, given as a dict of the same keys")
        items = list(values) if sequence else [values]
        require_component_count(len(items))
    elif schema.structure == "tuple" and schema.entries == (None,) and not sequence:
        items = [values]
    else:
        items = schema.split("the element", values)
    sources = []
    for index, item in zip(positions or range(len(items)), items, strict=True):
        try:
            sources.append(_source(schema, index, item, many))
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{schema.label(index)} {error}") from error.__cause__
    if many and len(set(rows := [len(source[2] if type(source) is tuple else source) for source in sources])) > 1:
        raise InvalidArgumentError(f"the components have {rows} rows, and enqueue_many needs them equal")
    return Converted(sources, positions, not sequence)


def source_like(dtype: dtypes.DType, shape: Shape) -> tuple[dtypes.DType, Shape, None]:
    """What the core takes to reserve one component. `dtype` is native, and of fixed size."""
    dtypes.text_of(dtype)  # which makes it known to the core
    return dtype, shape, None


def reserved_sources(schema: Schema, shapes: Any) -> list[Any]:
    if not schema.dtypes or any(map(dtypes.is_variable, schema.dtypes)):
        raise InvalidArgumentError("reserve needs declared dtypes of fixed size. Use put, or declare them.")
    given = schema.split("shapes", shapes, is_sparse=True)
    sources = []
    for index, (dtype, declared) in enumerate(zip(schema.dtypes, schema.shapes, strict=True)):
        shape = declared if given[index] is None else parse_shape(given[index])
        if shape is None or -1 in shape:
            raise InvalidArgumentError(f"{schema.label(index)} has no full shape. Give one: reserve(shapes=...).")
        if not shape_fits(shape, declared):
            raise InvalidArgumentError(f"{schema.label(index)} has shape {shape}, expected {declared}")
        if dtype.itemsize * math.prod(dim or 1 for dim in shape) > INT64_MAX:
            raise ResourceExhaustedError(f"{schema.label(index)} of shape {shape} is larger than any memory")
        sources.append(source_like(dtype, shape))
    return sources


def require_list(values: Any) -> None:
    if not isinstance(values, list | tuple):
        raise refuse("values", type(values), "a list with one array per component")


def listed_schema(dtype_specs: Any, shapes: Any = None) -> Schema:
    """The schema of an op's arguments, which are always lists."""
    if not isinstance(dtype_specs, list | tuple):
        raise refuse("dtypes", dtype_specs, "a list with one dtype per component")
    schema = Schema.parse(dtype_specs)
    if schema.branches:
        raise refuse("dtypes", dtype_specs, "a flat list. Those of an op do not nest.")
    return schema if shapes is None else Schema.parse(dtype_specs, schema.split("shapes", shapes))


def _expectation(dtype_specs: Any, shapes: Any) -> Expected:
    schema = listed_schema(dtype_specs, shapes)
    return tuple(
        (dtypes.text_of(dtype), None if shape is None else np.array(shape, np.int64).tobytes())
        for dtype, shape in zip(schema.dtypes, schema.shapes, strict=True)
    )


_remembered_expectation = functools.lru_cache(maxsize=256)(_expectation)


def expectation(dtype_specs: Any, shapes: Any = None) -> Expected:
    """What a checked read compares an element with, before it removes anything."""
    try:
        key = (*dtype_specs,) if type(dtype_specs) is list else dtype_specs
        return _remembered_expectation(key, (*shapes,) if type(shapes) is list else shapes)
    except TypeError:  # unhashable
        return _expectation(dtype_specs, shapes)


def compare(arrays: Sequence[NDArray[Any]], expected: Expected) -> None:
    wanted = [
        (dtypes.BY_TEXT[text], None if dims is None else tuple(np.frombuffer(dims, np.int64).tolist()))
        for text, dims in expected
    ]
    found = [(array.dtype, array.shape) for array in arrays]
    if len(found) == len(wanted) and all(
        a[0] == b[0] and shape_fits(a[1], b[1]) for a, b in zip(found, wanted, strict=True)
    ):
        return
    shown = [
        ", ".join(dtypes.show(dtype) + ("" if shape is None else f" {shape}") for dtype, shape in components)
        for components in (found, wanted)
    ]
    error = InvalidArgumentError(f"the element is [{shown[0]}], but the read asks for [{shown[1]}]. It stays in place.")
    raise with_reason(error, OtherElement(tuple(array.dtype for array in arrays)))
