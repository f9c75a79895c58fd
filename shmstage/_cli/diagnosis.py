"""What one look at a container says of why its pipeline may be stuck."""

from collections.abc import Iterator

from shmstage._broker.info import ContainerInfo, LostPeer, PeerInfo


def state(info: ContainerInfo) -> str:
    words = ["lost"] * bool(info.lost) + ["closed"] * info.closed or ["open"]
    return ", ".join(words + ["temporary"] * bool(info.temporary) + ["waits for its first reader"] * info.awaits_reader)


def _waits(info: ContainerInfo, side: str) -> list[PeerInfo]:
    return [peer for peer in info.peers if any(wait.side == side for wait in peer.waits)]


def _pids(peers: list[PeerInfo]) -> str:
    return "pid " + ", ".join(dict.fromkeys(str(peer.pid) for peer in peers))


def missing_keys(info: ContainerInfo) -> list[int]:
    """Those that readers wait for while the writers wait for room. A put of such a key would not have to."""
    keys = (wait.key for peer in info.peers for wait in peer.waits if wait.key is not None)
    return sorted(set(keys)) if _waits(info, "producer") else []


def _fate(lost: LostPeer) -> str:
    who = "a producer" if lost.side == "producer" else "its last consumer"
    what = "failed with " + lost.traceback.strip().rpartition("\n")[2] if lost.traceback else "died"
    return f"{who} (pid {lost.pid}) {what}"


def findings(info: ContainerInfo) -> Iterator[str]:
    yield from map(_fate, info.lost)
    if keys := missing_keys(info):
        readers, writers = _pids(_waits(info, "consumer")), _pids(_waits(info, "producer"))
        yield (
            f"{readers} waits for key {', '.join(map(str, keys))}, and the map is full of other keys, so {writers} "
            "cannot go on. Put that key first, read others, or raise the limit"
        )
    for peer in info.peers:
        if held := [f"{count} {what}" for count, what in ((peer.leased, "leased"), (peer.views, "viewed")) if count]:
            yield f"pid {peer.pid} holds elements: {', '.join(held)}"
    if orphaned := max(info.leased - sum(peer.leased for peer in info.peers), 0):
        yield f"{orphaned} leased elements have lost their reader, and come back with the next read"
    if (slowest := max(info.peers, key=lambda peer: peer.unread, default=None)) and slowest.unread:
        yield f"the slowest subscriber is pid {slowest.pid}, with {slowest.unread} unread"
    if info.subscribers and _waits(info, "producer") and not info.size and info.subscriptions < info.subscribers:
        yield f"inserts wait for {info.subscribers} subscribers"
