"""What one look at a container says of why its pipeline may be stuck."""

from collections.abc import Iterable, Iterator

from rich.text import Text

from shmstage._base.arguments import printable, show_bytes
from shmstage._broker import kinds, names
from shmstage._broker.info import ContainerInfo, LostPeer, PeerInfo
from shmstage._device import feeds

Key = tuple[str, str]  # a container's namespace and name
Times = tuple[int, int] | None  # a device's busy and idle nanoseconds


def state(info: ContainerInfo) -> str:
    words = ["lost"] * bool(info.lost) + ["closed"] * info.closed or ["open"]
    words += ["drops the oldest"] * (info.on_full == "drop_oldest")
    return ", ".join(words + ["temporary"] * bool(info.temporary) + ["waits for its first reader"] * info.awaits_reader)


def _waits(info: ContainerInfo, side: str) -> list[PeerInfo]:
    return [peer for peer in info.peers if any(wait.side == side for wait in peer.waits)]


def _pids(peers: list[PeerInfo]) -> str:
    return "pid " + ", ".join(dict.fromkeys(str(peer.pid) for peer in peers))


def missing_keys(info: ContainerInfo) -> list[int]:
    """The keys that readers wait for while the writers wait for room. A put of such a key would not have to wait."""
    keys = (wait.key for peer in info.peers for wait in peer.waits if wait.key is not None)
    return sorted(set(keys)) if _waits(info, "producer") else []


def describe_loss(lost: LostPeer) -> str:
    who = "a producer" if lost.side == "producer" else "its last consumer"
    what = "failed with " + lost.traceback.strip().rpartition("\n")[2] if lost.traceback else "died"
    return f"{who} (pid {lost.pid}) {what}"


def findings(info: ContainerInfo) -> Iterator[str]:
    yield from map(describe_loss, info.lost)
    if keys := missing_keys(info):
        readers, writers = _pids(_waits(info, "consumer")), _pids(_waits(info, "producer"))
        yield (
            f"{readers} waits for key {', '.join(map(str, keys))}, and the map is full of other keys, so {writers} "
            "cannot go on. Put that key first, read others, or raise the limit"
        )
    for peer in info.peers:
        if held := [f"{count} {what}" for count, what in ((peer.leased, "leased"), (peer.views, "viewed")) if count]:
            age = f". Its oldest lease is {peer.oldest_lease_seconds:.1f} s old" * bool(peer.leased)
            yield f"pid {peer.pid} holds elements: {', '.join(held)}{age}"
    if orphaned := max(info.leased - sum(peer.leased for peer in info.peers), 0):
        yield f"{orphaned} leased elements have lost their reader, and come back with the next read"
    if (slowest := max(info.peers, key=lambda peer: peer.unread, default=None)) and slowest.unread:
        yield f"the slowest subscriber is pid {slowest.pid}, with {slowest.unread} unread"
    if info.dropped:
        yield f"inserts have dropped {info.dropped:,} of its {info.total_in:,} elements"
    if info.subscribers and _waits(info, "producer") and not info.size and info.subscriptions < info.subscribers:
        yield f"inserts wait for {info.subscribers} subscribers"


def depth(info: ContainerInfo) -> list[str]:
    if info.kind == kinds.SHARED_ARRAY.name:
        return ["x".join(map(str, info.shapes)) or "1", show_bytes(info.nbytes)]
    return [
        str(info.size) + (f"/{info.capacity}" if info.capacity else ""),
        show_bytes(info.nbytes) + (f"/{show_bytes(info.memory_limit)}" if info.memory_limit else ""),
    ]


def busy_share(times: Times, earlier: Times = None) -> float | None:
    """The share of time that a device was busy: since the earlier look, or else since its figures began."""
    if times is None:
        return None
    busy, idle = times
    if earlier and times != earlier and busy >= earlier[0] and idle >= earlier[1]:
        busy, idle = busy - earlier[0], idle - earlier[1]
    return busy / (busy + idle or 1)


def notes(infos: Iterable[ContainerInfo], times: dict[Key, Times]) -> Text:
    """A line for each finding. `times` has the devices' times at the last look, and is brought up to date."""
    lines = []
    for info in infos:
        key = info.container, info.shared_name
        found, earlier, times[key] = list(findings(info)), times.get(key), feeds.times_shown(info)
        if (share := busy_share(times[key], earlier)) is not None:
            found.append(f"its device is {share:.0%} busy")
        lines += [f"\n{printable(names.label(*key))}: {printable(note)}." for note in found]
    return Text("".join(lines) + "\n" * bool(lines))
