"""The data loader. Each `iter()` makes one pass over the data:

    Loader, DataLoader --Plan--> Core --Pass--> iterator --> the training loop
                                  |               |  ^
                               Position     tasks |  | batches
                              (order/)            v  |
                                                  Pool ==queues==> worker processes (batch/)
                                                     ^==a map, in shared memory==/

With no workers the iterator loads each batch itself. `resume/` saves the Position, and `integrations/` says what the
calling framework is doing.
"""
