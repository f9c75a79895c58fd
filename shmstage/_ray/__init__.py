"""Reaching a container from the other nodes of a Ray cluster."""
