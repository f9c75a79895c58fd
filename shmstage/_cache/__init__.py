"""Caches: results by the digest of all that decides them, in shared memory and on disk.

    run.py, dataset.py, memoize.py    the three ways to ask for one
    store.py                          looks in memory, then on disk, and lets one process compute while others wait
    disk.py                           the tier on disk; that in memory is _containers/cache_memory.py

The user's code is skipped only by `memoize` and `freeze=True`. Otherwise the entries are those of `_adapters`.
"""
