"""Prometheus metrics of this user's named containers. It needs the `metrics` extra."""

from collections.abc import Callable, Iterator
from operator import attrgetter

from shmstage._broker import listing, names
from shmstage._broker.info import ContainerInfo

try:
    from prometheus_client import registry
    from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
except ImportError as error:
    raise ImportError(
        "metrics need the extra shmstage[metrics]. In the shmstage checkout, run: pip install '.[metrics]'"
    ) from error

__all__ = ["Collector"]

_Reading = Callable[[ContainerInfo], float | None]
_LABELS = "shmstage_container", "name", "kind"
_GAUGES: dict[str, tuple[str, _Reading]] = {
    "elements": ("Elements that can be read.", attrgetter("size")),
    "capacity_elements": ("The most elements, if there is a limit.", attrgetter("capacity")),
    "staged_bytes": ("Bytes of all that is staged and reserved.", attrgetter("nbytes")),
    "memory_limit_bytes": ("The most staged bytes, if there is a limit.", attrgetter("memory_limit")),
    "committed_bytes": ("The memory that the container really takes.", attrgetter("committed_bytes")),
    "leased_elements": ("Elements in open leases.", attrgetter("leased")),
    "oldest_lease_seconds": ("The age of the oldest lease of a live process.", attrgetter("oldest_lease_seconds")),
    "stalled_seconds": (
        "For how long elements have lain unread, or producers are silent.",
        attrgetter("stalled_seconds"),
    ),
    "peers": ("Handles that are attached.", lambda info: len(info.peers)),
    "lost_peers": ("Producers or consumers that have failed, and are not replaced.", lambda info: len(info.lost)),
    "closed": ("1 if the container takes no more inserts.", attrgetter("closed")),
}
_COUNTERS: dict[str, tuple[str, _Reading]] = {
    "put_elements": ("Elements that have been put.", attrgetter("total_in")),
    "put_bytes": ("Bytes that have been put.", attrgetter("bytes_in")),
    "delivered_elements": ("Elements that have been read or leased.", lambda info: info.total_out + info.redelivered),
    "redelivered_elements": ("Elements that leases have given back.", attrgetter("redelivered")),
    "dropped_elements": ("Elements that inserts have dropped, to make room.", attrgetter("dropped")),
    "producer_blocked_seconds": ("Time that calls have waited for room.", attrgetter("producer_blocked_seconds")),
    "consumer_blocked_seconds": ("Time that calls have waited for elements.", attrgetter("consumer_blocked_seconds")),
    "peers_died": ("Handles whose process ended without its exit handlers.", attrgetter("peers_died")),
}


def _labels(info: ContainerInfo) -> tuple[str, ...]:
    """The values of a container's labels. UTF-8 cannot hold a lone surrogate, so that is escaped."""
    return tuple(
        text.encode(errors="backslashreplace").decode() for text in (info.container, info.shared_name, info.kind)
    )


class Collector(registry.Collector):
    """The metrics of `shmstage metrics`, for a program's own registry. Collecting takes no container's lock.

    Register it with `prometheus_client.REGISTRY.register(shmstage.metrics.Collector())`.

    Args:
        container: Only the containers in this namespace. None is all.
    """

    def __init__(self, container: str | None = None) -> None:
        self._container = None if container is None else names.checked_name("container", container)
        self._highest: dict[str, dict[str, float]] = {}

    def collect(self) -> Iterator[Metric]:
        """Look at each container once, and yield the metric families."""
        found, unreadable = listing.survey(self._container)
        counts = self._highest = {info.id: self._counts(info) for info in found}
        for name, (text, read) in _GAUGES.items():
            gauge = GaugeMetricFamily(f"shmstage_{name}", text, labels=_LABELS)
            for info in found:
                if (value := read(info)) is not None:
                    gauge.add_metric(_labels(info), value)
            yield gauge
        for name, (text, _) in _COUNTERS.items():
            counter = CounterMetricFamily(f"shmstage_{name}", text, labels=_LABELS)
            for info in found:
                counter.add_metric(_labels(info), counts[info.id][name])
            yield counter
        yield GaugeMetricFamily("shmstage_damaged_containers", "Containers that cannot be opened.", len(unreadable))

    def _counts(self, info: ContainerInfo) -> dict[str, float]:
        """A container's counters. A look without the lock may err low, which Prometheus would take for a restart."""
        earlier = self._highest.get(info.id, {})
        return {name: max(read(info) or 0, earlier.get(name, 0)) for name, (_, read) in _COUNTERS.items()}
