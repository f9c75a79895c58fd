"""What each rank runs under torchrun."""

import itertools
import multiprocessing
import os

import torch.distributed as dist
from torch.utils.data import DistributedSampler

from shmstage.torch import DataLoader

multiprocessing.set_start_method("fork")  # this script has no main guard
dist.init_process_group("gloo")
dataset = list(range(23))


def of_each_rank(batches):
    gathered = [None, None]
    dist.all_gather_object(gathered, [batch.tolist() for batch in batches])
    return gathered


def self_sharded():
    return DataLoader(dataset, 2, shuffle=True, num_workers=2, shard=True)


def by_sampler():
    return DataLoader(dataset, 2, sampler=DistributedSampler(dataset, drop_last=True), num_workers=2)


for build in (self_sharded, by_sampler):
    loader, orders = build(), []
    for epoch in (0, 1, 0, 1):
        loader.set_epoch(epoch)
        first, second = shards = of_each_rank(loader)
        assert len(first) == len(second) == len(loader) == 6
        assert len({index for batch in first + second for index in batch}) == 22
        orders.append(shards)
    assert orders[0] == orders[2] != orders[1] == orders[3]

    loader.set_epoch(1)
    begun = list(itertools.islice(loader, 2))
    state = [loader.state_dict()]
    dist.broadcast_object_list(state)  # a checkpoint usually holds rank 0's alone
    resumed = build()
    resumed.load_state_dict(state[0])
    assert of_each_rank([*begun, *resumed]) == orders[1]
print("agreed", flush=True)
os._exit(0)  # torch 2.6 can deadlock in tearing gloo down: it joins a thread that is waiting for the GIL
