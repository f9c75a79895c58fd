"""Every private name of torch that we use. Nothing here imports torch before the program has."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

ITERATOR_FACTORY = "_get_iterator"  # the method by which a DataLoader makes its iterator


def is_loaded() -> bool:
    return "torch" in sys.modules


def _data() -> Any:
    return sys.modules["torch"].utils.data


def is_instance(value: Any, class_name: str) -> bool:
    """Whether the value is an instance of the class of that name in torch.utils.data."""
    return is_loaded() and isinstance(value, getattr(_data(), class_name))


def iterator_class() -> Any:
    """The base of torch's iterators, by which frameworks recognise them."""
    return _data().dataloader._BaseDataLoaderIter


def iterator_with_workers(loader: Any) -> Any:
    """torch's own iterator with workers for this loader, whether or not `enable()` has been called."""
    return _data().dataloader._MultiProcessingDataLoaderIter(loader)


def iterator_factory_of(loader: Any) -> Any:
    return getattr(type(loader), ITERATOR_FACTORY)


def drop_persistent_iterator(loader: Any, unless_of: type | tuple[type, ...]) -> None:
    if not isinstance(getattr(loader, "_iterator", None), unless_of):
        vars(loader)["_iterator"] = None


def make_iterable(loader: Any) -> None:
    """Has a new DataLoader treat its dataset as iterable, though that is no IterableDataset."""
    module = _data().dataloader
    vars(loader).update(_dataset_kind=module._DatasetKind.Iterable, sampler=module._InfiniteConstantSampler())
    if loader.batch_sampler is not None:
        loader.batch_sampler.sampler = loader.sampler


def is_iterable(loader: Any) -> bool:
    return bool(loader._dataset_kind == _data().dataloader._DatasetKind.Iterable)


def reported_length(loader: Any) -> int | None:
    """The length of an iterable dataset, if the program has asked the loader for it."""
    length: int | None = loader._IterableDataset_len_called
    return length


def is_profiling() -> bool:
    return bool(sys.modules["torch"].autograd._profiler_enabled())


def pin_memory(batch: Any) -> Any:
    return _data()._utils.pin_memory.pin_memory(batch)


def has_custom_collation(kind: type) -> bool:
    """Whether the program has registered its own function for this type in `default_collate_fn_map`."""
    module = _data()._utils.collate
    functions = module.default_collate_fn_map
    if not (found := functions.get(kind)) and issubclass(kind, tuple(functions)):
        found = next(found for key, found in functions.items() if issubclass(kind, key))
    return found is not None and getattr(found, "__module__", None) != module.__name__


def become_worker(*, number: int, num_workers: int, seed: int, dataset: Any) -> None:
    import torch

    module = torch.utils.data._utils.worker
    module._worker_info = module.WorkerInfo(id=number, num_workers=num_workers, seed=seed, dataset=dataset)
    torch.set_num_threads(1)
    # In a worker, torch's collation and the many copies of it allocate their batch in /dev/shm. We never need that.
    torch.UntypedStorage._new_shared = classmethod(lambda cls, size, *, device="cpu": cls(size, device=device))


def draw_pipe_seed(generator: Any, group: Any) -> int:
    """The seed of a DataPipe's shufflers: rank 0's draw, if there is a process group."""
    return int(_data().dataloader._share_dist_seed(generator, group))


def reduce_subclass(tensor: Any, reduce_plain: Callable[[Any], tuple[Any, ...]]) -> Any:
    """The pickle recipe of a tensor with a class or attributes of its own, whose data goes by `reduce_plain`.

    None if it is not pickled in torch's usual way, or its data is not an ordinary array on the CPU.
    """
    torch = sys.modules["torch"]
    recipe = tensor.__reduce_ex__(5)
    if recipe[0] is not torch._tensor._rebuild_from_type_v2 or len(recipe) != 2 or not tensor.is_cpu:
        return None
    function, kind, _, state = recipe[1]
    if function not in (torch._utils._rebuild_tensor_v2, torch._utils._rebuild_tensor_v3):
        return None
    with torch._C.DisableTorchFunctionSubclass():
        function, arguments = reduce_plain(tensor)
    return recipe[0], (function, kind, arguments, state)


def reduce_storage_with_a_name(storage: Any) -> tuple[Any, ...] | None:
    """The pickle recipe of a shared storage under torch's file_system strategy, or None under the other.

    Unlike torch's own, it can be unpickled any number of times, for as long as the sender keeps the storage.
    """
    if sys.modules["torch"].multiprocessing.get_sharing_strategy() != "file_system":
        return None
    return _storage_by_name, storage._share_filename_cpu_()


def _storage_by_name(*name: Any) -> Any:
    import torch

    return torch.UntypedStorage._new_shared_filename_cpu(*name)


def reduce_shared_storage(storage: Any) -> tuple[Any, ...]:
    """The same under either strategy. A descriptor is reached through /proc."""
    if recipe := reduce_storage_with_a_name(storage):
        return recipe
    fd, size = storage._share_fd_cpu_()
    return _storage_by_path, (f"/proc/{os.readlink('/proc/self')}/fd/{fd}", os.fstat(fd).st_ino, size)


def _storage_by_path(path: str, inode: int, size: int) -> Any:
    import torch

    if os.stat(path).st_ino != inode:
        raise FileNotFoundError("a shared tensor has been freed by its sender")
    with open(path, "r+b") as file:
        return torch.UntypedStorage._new_shared_fd_cpu(file.fileno(), size)


def wraps_other_tensors(tensor: Any) -> bool:
    """Whether the tensor is of a subclass that implements torch's operations itself, as DTensor does."""
    return type(tensor).__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__


def change_count(tensor: Any) -> int:
    """A tensor's version counter, which grows with each change in place."""
    return 0 if tensor.is_inference() else int(tensor._version)


def collate_fn_of(iterator: Any) -> Any:
    return getattr(iterator, "_collate_fn", None)


def settings_of_this_thread() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """A context that gives another thread the settings which torch keeps for each: of gradients, casts and devices."""
    if not (torch := sys.modules.get("torch")):
        return contextlib.nullcontext
    has_grad, is_inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    casts = {kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)}
    modes = torch.overrides._get_current_function_mode_stack()  # one of which is the default device
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    @contextlib.contextmanager
    def applied() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if stream:
                torch.cuda.set_stream(stream)  # and with it the device
            stack.enter_context(torch.inference_mode(is_inference))
            stack.enter_context(torch.set_grad_enabled(has_grad))
            for kind, dtype in casts.items():
                stack.enter_context(torch.autocast(kind, dtype))
            for mode in modes:
                torch._C._push_on_torch_function_stack(mode)
                stack.callback(torch._C._pop_torch_function_stack)
            yield

    return applied


@contextlib.contextmanager
def seeding_a_gpu_that_starts(seed: int) -> Iterator[None]:
    """If CUDA starts in this block, its generator has this seed until the block ends, and then the program's own."""
    cuda: Any = sys.modules.get("torch.cuda")
    if not cuda or cuda.is_initialized():
        yield
        return

    def seed_it() -> None:
        generator = cuda.default_generators[cuda.current_device()]
        undo.callback(generator.set_state, generator.get_state())
        generator.manual_seed(seed)

    # torch queues seeds until CUDA starts. The program's come first, then ours, and then any that the block sets.
    earlier = cuda._lazy_seed_tracker
    later = type(earlier)()
    later.get_calls = lambda: [*earlier.get_calls(), (seed_it, []), *later.call_order]
    with contextlib.ExitStack() as undo:
        undo.callback(setattr, cuda, "_lazy_seed_tracker", earlier)
        cuda._lazy_seed_tracker = later
        yield
