"""What the loader must know of Lightning's Trainer and of Fabric, which they do not tell it."""

from typing import Any

from shmstage._loader.integrations.call_stack import Caller, Framework, Sharder

TRAINER = Framework("Lightning", ("lightning.pytorch", "pytorch_lightning"))
FABRIC = Framework("Lightning Fabric", ("lightning.fabric", "lightning_fabric"))


def _fit_loop(loader: Any) -> Any:
    """The Trainer's loop, if it is calling and trains on this loader."""
    for loop in TRAINER.running("loops.fit_loop._FitLoop"):
        combined = TRAINER.read(loop, "_combined_loader")
        if combined is not None and any(loader is trained for trained in TRAINER.read(combined, "flattened")):
            return loop
    return None


def caller(loader: Any) -> Caller:
    wrappers = FABRIC.running("wrappers._FabricDataLoader", "__iter__")
    counts_passes = any(FABRIC.read(wrapper, "_dataloader") is loader for wrapper in wrappers)
    cycles = TRAINER.running("utilities.combined_loader._MaxSizeCycle", "__next__")
    is_cycling = any(loader is each for cycle in cycles for each in TRAINER.read(cycle, "iterables"))
    if (loop := _fit_loop(loader)) is None:
        return Caller(is_cycling=is_cycling, counts_passes=counts_passes)
    return Caller(
        epoch=int(TRAINER.read(loop, "epoch_progress.current.processed")),
        epoch_is_over=bool(TRAINER.read(loop, "epoch_loop._num_ready_batches_reached")()),
        is_cycling=is_cycling,
    )


def reads_ahead() -> bool:
    """Whether the caller of next() keeps one batch in hand, as the Trainer does where it knows no length."""
    fetchers = TRAINER.running("loops.fetchers._PrefetchDataFetcher")
    return any(TRAINER.read(one, "prefetch_batches") and TRAINER.read(one, "length") is None for one in fetchers)


def sharder() -> Sharder | None:
    for wrapper in FABRIC.running("utilities.distributed.DistributedSamplerWrapper"):
        if (ranks := getattr(wrapper, "num_replicas", 1)) > 1:  # it has none while it is being made
            return Sharder("Lightning", ranks, deals_batches=False)
    return None


def is_reading() -> bool:
    """Whether Lightning is iterating over the calling sampler's loader, or asking for its length."""
    modules = {f"{package}.utilities.{name}" for package in TRAINER.packages for name in ("combined_loader", "data")}
    modules |= {f"{package}.wrappers" for package in FABRIC.packages}
    return any(frame.f_globals["__name__"] in modules for _, frame in (*TRAINER.frames(), *FABRIC.frames()))


def wrapped_sampler(outer: Any) -> Any:
    """The sampler inside the wrapper by which Lightning shards it, or None if this is no such wrapper."""
    packages = (f"{package}." for package in (*TRAINER.packages, *FABRIC.packages))
    is_lightnings = any(kind.__module__.startswith(package) for package in packages for kind in type(outer).__mro__)
    is_wrapper = is_lightnings and type(outer).__name__.endswith("DistributedSamplerWrapper")
    return FABRIC.read(outer, "dataset._sampler") if is_wrapper else None
