"""Loader: sampling, workers, collation and resuming, on top of the public containers."""
