"""The data loader. Each `iter()` makes one pass over the data:

    Loader, DataLoader --Plan--> Core --Pass--> iterator --> the training loop
                                  |               |  ^
                               Position     tasks |  | batches
                              (order/)            v  |
                                                  Pool ==queues==> worker processes (batch/)
                                                     ^==a map, in shared memory==/

To follow one epoch, read `core.py`, which begins it; `indexed.py` or `streamed.py`, which has all that depends on the
kind of dataset; and `iterators.py`. Each piece of state has one writer:

    which pass it is, and its cursor     order/position.py
    its seeds                            order/draws.py
    how to draw its order again          its schedule, in order/schedule.py, which asks order/draws.py
    the tasks that workers have          workers/pool.py

`resume/` saves a Pass, and `integrations/` says what the calling framework is doing.
"""
