"""The asyncio versions of shmstage's functions. Those of a container's methods are in its own `aio`."""

from shmstage._containers.waiting import wait_on_loop as wait

__all__ = ["wait"]
