"""Datasets that keep their data once, in shared memory, for all the processes that read them."""
