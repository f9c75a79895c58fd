"""torchvision's steps from an image to a normalized tensor, as one look-up in a table.

Each of these steps works on one value at a time. So the program's own steps are run once on an image that has all 256
values, and what they give is the table. Only torchvision's exact classes count, with nothing added to them.
"""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shmstage import _pixels
from shmstage._adapters import pillow_images, work
from shmstage._adapters.hooks import Hook
from shmstage._adapters.reading import current
from shmstage._adapters.rows import Row
from shmstage._base import torch_internals
from shmstage._schema.tensors import tensor_bits

KNOWN_RELEASES = ("0.29",)
MOST_TABLES = 64
RAMP_SIZE = 256, 2
_FIRST = ("ToTensor", "PILToTensor", "ToImage")
_LATER = ("ConvertImageDtype", "ToDtype", "Normalize", "ToPureTensor")
_SETTINGS = ("dtype", "scale", "mean", "std", "inplace")
_FUNCTIONS = {  # that each step calls, of which v1 and v2 each have some
    "ToTensor": ("to_tensor",),
    "PILToTensor": ("pil_to_tensor",),
    "ToImage": ("to_image",),
    "ConvertImageDtype": ("convert_image_dtype", "to_dtype"),
    "ToDtype": ("to_dtype",),
    "Normalize": ("normalize",),
}
_INNER_FUNCTIONS = {  # that those call in turn, by their modules under torchvision.transforms
    "ToTensor": ("functional", "to_tensor"),
    "ToImage": ("v2.functional._type_conversion", "pil_to_tensor"),
    "ConvertImageDtype": ("_functional_tensor", "convert_image_dtype"),
    "Normalize": ("_functional_tensor", "normalize"),
}
_ADDITIONS = ("_forward_hooks", "_forward_pre_hooks", "_compiled_call_impl")
_DATASETS = ("ImageFolder", "DatasetFolder", "CIFAR10", "CIFAR100")  # which only return what their transform gives
_PRESETS = (lambda self, image: self.steps(image), lambda self, *inputs: self.steps(*inputs))
_LOOK_UPS = {"__getattr__", "__getattribute__"}
_PLAIN = {float, int, np.float32, np.float64}

_first: set[type] = set()
_later: set[type] = set()
_functions: dict[type, list[tuple[Any, str]]] = {}  # for each of those classes, where its code is looked up
_methods: dict[type, set[str]] = {}  # and the names that an instance must not have set


class Table(NamedTuple):
    values: Any  # float32, for each channel and byte
    kind: type  # of the tensor
    is_planar: bool  # if not, the channel changes fastest in memory


_tables: dict[Any, Table | None] = {}


def _is_torchvisions(function: Any) -> bool:
    return str(getattr(function, "__globals__", {}).get("__name__")).startswith(("torchvision.", "torch."))


def _value_of(setting: Any) -> Any:
    """A setting in a form that can be a key. It raises TypeError unless that has at most a number for each channel."""
    kind, torch = type(setting), sys.modules["torch"]
    if kind is np.ndarray or (kind is torch.Tensor and setting.is_cpu and not setting.requires_grad):
        return setting.dtype, _value_of(setting.tolist())
    if kind in (list, tuple) and _PLAIN.issuperset(map(type, setting)):
        return tuple(setting)
    if kind in _PLAIN or setting is None or kind in (bool, torch.dtype):
        return setting
    raise TypeError


def _key_of(step: Any) -> Any:
    """All that decides what a step does. It raises TypeError if the program has added code to it."""
    attributes = vars(step)
    if any(map(attributes.get, _ADDITIONS)) or not _methods[type(step)].isdisjoint(attributes):
        raise TypeError
    code = tuple([getattr(owner, name) for owner, name in _functions[type(step)]])
    return type(step), code, *[_value_of(attributes[name]) for name in _SETTINGS if name in attributes]


def _new_table(steps: list[Any], mode: str, keys: list[Any]) -> Table | None:
    torch, (width, height) = sys.modules["torch"], RAMP_SIZE
    if not all(_is_torchvisions(function) for key in keys for function in key[1]):
        return None
    image, channels = sys.modules["PIL.Image"], len(mode)
    noise = np.random.default_rng(0).integers(0, 256, (5, 7, channels), np.uint8)
    try:
        result = _in_turn(steps, image.frombytes("L", RAMP_SIZE, bytes(range(width)) * height).convert(mode))
        expected = _in_turn(steps, image.frombytes(mode, (7, 5), noise.tobytes()))
    except Exception:  # the image's own steps raise it again
        return None
    layouts = {(1, width * channels, channels): False, (width * height, width, 1): True}
    if result.dtype is not torch.float32 or result.shape != (channels, height, width) or result.stride() not in layouts:
        return None
    table = Table(tensor_bits(result.as_subclass(torch.Tensor))[:, 0].copy(), type(result), layouts[result.stride()])
    return table if _seen(_tensor(noise, table)) == _seen(expected) else None


def _seen(tensor: Any) -> tuple[Any, ...]:
    return type(tensor), tensor.stride(), tensor.detach().clone().numpy().tobytes()


def _table_of(steps: list[Any], mode: str) -> Table | None:
    torch = sys.modules["torch"]
    modules = torch.nn.modules.module
    try:
        if modules._global_forward_hooks or modules._global_forward_pre_hooks or torch._C._len_torch_function_stack():
            raise TypeError
        key = mode, torch.get_default_dtype(), *(keys := list(map(_key_of, steps)))
    except TypeError:
        work.leave_alone(f"{_name_of(steps)}, where a step has a hook or an unusual setting")
        return None
    if table := _tables.get(key):
        return table
    if key not in _tables:
        if len(_tables) >= MOST_TABLES:
            _tables.clear()
        _tables[key] = _new_table(steps, mode, keys)
    if not (table := _tables.get(key)):
        work.leave_alone(f"{_name_of(steps)}, which has been patched or does not give float32")
    return table


def _name_of(steps: list[Any]) -> str:
    return type(steps[0]).__name__ + (f" to {type(steps[-1]).__name__}" if len(steps) > 1 else "")


def _tensor(source: Any, table: Table) -> Any:
    torch, (height, width, _), channels = sys.modules["torch"], source.shape, len(table.values)
    strides = (height * width, width, 1) if table.is_planar else (1, width * channels, channels)
    tensor = torch.empty_strided((channels, height, width), strides, dtype=torch.float32)
    memory = tensor_bits(tensor)
    _pixels.look_up(memory if table.is_planar else memory.transpose(1, 2, 0), source, table.values, table.is_planar)
    return tensor if table.kind is torch.Tensor else tensor.as_subclass(table.kind)


def _in_turn(steps: list[Any], value: Any) -> Any:
    for step in steps:
        value = step(value)
    return value


def _looked_up(steps: list[Any], name: str, may_wait: bool, image: Any) -> Any:
    """What these steps make of an image. With `may_wait`, that may be a row which is written once its batch is."""
    is_image = isinstance(image, sys.modules["PIL.Image"].Image)
    if not is_image or image.mode not in ("RGB", "L") or min(image.size) < 2 or not pillow_images.is_known_release():
        return _in_turn(steps, image)
    if not (table := _table_of(steps, image.mode)) or not (view := pillow_images.view_of(image)):
        return _in_turn(steps, image)
    work.count(name)
    source, torch = view.pixels().array, sys.modules["torch"]
    row = Row(source, table.values, functools.partial(_tensor, source, table))
    if current.get().verify:
        expected = _seen(_in_turn(steps, image))
        row.write(written := np.empty(row.shape, np.float32))
        work.verify(_seen(row.tensor()) == expected and written.tobytes() == expected[2], name)
    return row if may_wait and table.kind is torch.Tensor else row.tensor()


def _steps(steps: Any, may_wait: bool, is_one_input: bool) -> Iterator[Any]:
    """A Compose's steps, with one in place of each run that a table can do. It charges each for its time."""
    at = 0
    while at < len(steps):
        step, end = steps[at], at + 1
        name = type(step).__name__
        if type(step) in _first and is_one_input:
            while end < len(steps) and type(steps[end]) in _later:
                end += 1
            if end > at + 1 or name == "ToTensor":  # the others alone give bytes
                name = _name_of(run := list(steps[at:end]))
                step = functools.partial(_looked_up, run, name, may_wait and end == len(steps))
        elif type(step) not in _functions and not _functions.keys().isdisjoint(type(step).__mro__):
            work.leave_alone(f"{name}, which is a subclass of torchvision's step")
        start, at = work.clock(), end
        yield step
        work.charge(getattr(step, "__name__", name) if type(step) is types.FunctionType else name, start)


@functools.lru_cache
def _only_calls_an_attribute(code: types.CodeType) -> bool:
    """Whether a method is just `return self.name(image)`, as those of torchvision's reference presets are."""
    return any(
        code.co_code == each.__code__.co_code and code.co_argcount == each.__code__.co_argcount for each in _PRESETS
    )


def _is_returned_as_a_sample(compose: Any) -> bool:
    """Whether this call of a Compose comes from a dataset of torchvision's, whose samples go straight into a batch."""
    kind = type(dataset := current.get().collated)
    if kind.__name__ not in _DATASETS or not kind.__module__.startswith("torchvision.datasets."):
        return False
    frame: Any = sys._getframe(2)
    while frame.f_code.co_name in ("_call_impl", "_wrapped_call_impl"):  # a module with hooks calls from `inner`
        frame = frame.f_back
    if (transform := vars(dataset).get("transform")) is not compose:
        code, preset = frame.f_code, type(transform)
        if id(code) != id(getattr(vars(preset).get("__call__"), "__code__", None)) or not _only_calls_an_attribute(
            code
        ):
            return False
        if preset.__bases__ != (object,) or not _LOOK_UPS.isdisjoint(vars(preset)) or code.co_names[0] in vars(preset):
            return False
        if getattr(transform, code.co_names[0]) is not compose:
            return False
        frame = frame.f_back
    if not _is_torchvisions(kind.__getitem__) or frame.f_code is not kind.__getitem__.__code__:
        return False
    while (caller := (frame := frame.f_back).f_globals.get("__name__")) == "torch.utils.data.dataset":  # Subset's
        pass
    is_default = not any(map(torch_internals.has_custom_collation, (tuple, sys.modules["torch"].Tensor)))
    return caller == "shmstage._loader.batch.fetch" and is_default


def _wrap(original: Any) -> Any:
    if not _is_torchvisions(original):
        return None
    release = sys.modules["torchvision"].version.__version__
    short_release = ".".join(release.split(".")[:2])

    @functools.wraps(original)
    def call(compose: Any, *inputs: Any, **named: Any) -> Any:
        if not current.get().fast_images or named or type(steps := compose.transforms) not in (list, tuple):
            return original(compose, *inputs, **named)
        if short_release not in KNOWN_RELEASES:
            work.leave_alone(f"torchvision {release}, which is not a tested release")
            return original(compose, *inputs)
        steps = _steps(steps, _is_returned_as_a_sample(compose), len(inputs) == 1)
        return original(types.SimpleNamespace(transforms=steps), *inputs)

    return call


def _learn(classes: Any, functional: Any) -> None:
    for known, names in ((_first, _FIRST), (_later, _LATER)):
        kinds = [kind for name in names if (kind := getattr(classes, name, None)) and _is_a_class_of(kind)]
        known.update(kinds)
        for kind in kinds:
            places = [(kind, name) for name in ("__call__", "forward", "transform")]
            places += [(functional, name) for name in _FUNCTIONS.get(kind.__name__, ())]
            if inner := _INNER_FUNCTIONS.get(kind.__name__):
                places.append((sys.modules.get(f"torchvision.transforms.{inner[0]}"), inner[1]))
            _methods[kind] = {name for name in dir(kind) if callable(getattr(kind, name, None))} | {
                "_transformed_types"
            }
            _functions[kind] = [place for place in places if hasattr(*place)]


def _is_a_class_of(kind: Any) -> bool:
    return isinstance(kind, type) and kind.__module__.startswith("torchvision.")


def hooks(module: Any) -> list[Hook]:
    _learn(module, module.F)
    return [Hook(module.Compose, "__call__", _wrap)]


def v2_hooks(module: Any) -> list[Hook]:
    _learn(module, module.functional)
    return [Hook(module.Compose, "forward", _wrap)]
