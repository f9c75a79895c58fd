"""What the loader must know of Accelerate, and so of the transformers Trainer, which they do not tell it."""

from shmstage._loader.integrations.call_stack import Framework, Sharder

ACCELERATE = Framework("Accelerate", ("accelerate",))
RANK, RANKS, SKIPPED_BATCHES = "process_index", "num_processes", "skip_batches"  # of its wrappers of batch samplers


def sharder() -> Sharder | None:
    for shard in ACCELERATE.running("data_loader.BatchSamplerShard"):
        if (ranks := getattr(shard, RANKS, 1)) > 1:  # it has none while it is being made
            ACCELERATE.read(shard, RANK)
            return Sharder("Accelerate", ranks, deals_batches=True)
    for dispatcher in ACCELERATE.running("data_loader.DataLoaderDispatcher"):
        if (ranks := ACCELERATE.read(dispatcher, f"state.{RANKS}")) > 1:
            return Sharder("Accelerate", ranks, deals_batches=False)
    return None
