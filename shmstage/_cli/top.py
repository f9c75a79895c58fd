"""`shmstage top`: the rates of containers, loaders and executors."""

import itertools
import time
from typing import NamedTuple

import click
from rich.console import Group, RenderableType
from rich.live import Live

from shmstage._base.arguments import show_bytes
from shmstage._broker import listing
from shmstage._broker.info import ContainerInfo
from shmstage._cli import diagnosis
from shmstage._cli.options import Seconds, all_option, filter_option
from shmstage._cli.terminal import command_line, console, table
from shmstage._device import feeds
from shmstage._workers.activity import Job, running_jobs

NOTICEABLE_SHARE = 0.05
COMMAND_WIDTH = 60


class Look(NamedTuple):
    containers: dict[diagnosis.Key, ContainerInfo]
    jobs: dict[tuple[int, float], Job]
    time: float

    @classmethod
    def at(cls, namespace: str | None) -> "Look":
        containers = {(info.container, info.shared_name): info for info in listing.list_containers(namespace)}
        return cls(containers, {(job.pid, job.began): job for job in running_jobs()}, time.monotonic())


def _rates(before: ContainerInfo, now: ContainerInfo, seconds: float) -> list[str]:
    """Elements in and out, bytes out, and the bottleneck, which is the side that waits less."""
    producers = now.producer_blocked_seconds - before.producer_blocked_seconds
    consumers = now.consumer_blocked_seconds - before.consumer_blocked_seconds
    if now.subscriptions:  # only the slowest counts, and the others may wait for as long as it holds the producers up
        consumers = (consumers - (now.subscriptions - 1) * producers) / now.subscriptions
    slower = "consumers" if producers > consumers else "producers"
    if max(producers, consumers) < NOTICEABLE_SHARE * seconds:
        slower = "consumers" if now.size > before.size else "-"
    if now.dropped > before.dropped:
        slower = "consumers"
    if now.lost:
        slower = f"lost {now.lost[0].side}"
    elif diagnosis.missing_keys(now) and now.total_out == before.total_out:
        slower = "missing key"
    return [
        f"{(now.total_in - before.total_in) / seconds:,.0f}",
        f"{max(now.total_out - before.total_out, 0) / seconds:,.0f}",  # a lease that is returned lowers both
        show_bytes(max(now.bytes_out - before.bytes_out, 0) / seconds),
        slower,
    ]


def _containers(before: Look, now: Look) -> RenderableType:
    rows = []
    for key, info in now.containers.items():
        earlier = before.containers.get(key, info)
        rates = _rates(earlier if earlier.id == info.id else info, info, now.time - before.time)
        rows.append([*key, *diagnosis.depth(info), *rates])
    return table(["container", "name", "size", "bytes", "in/s", "out/s", "bytes/s", "bottleneck"], rows)


def _jobs(before: Look, now: Look) -> RenderableType:
    rows = []
    for key, job in now.jobs.items():
        earlier = before.jobs.get(key, job._replace(done=0, waited=0))
        seconds = max(now.time - (before.time if key in before.jobs else job.began), 1e-3)
        rate, share = max(job.done - earlier.done, 0) / seconds, min(max(job.waited - earlier.waited, 0) / seconds, 1)
        figures = f"{job.done:,}", f"{rate:,.1f}", f"{job.waited:.1f} s", f"{share:.0%}"
        rows.append([job.pid, job.title, job.workers, *figures, (command_line(job.pid) or "?")[:COMMAND_WIDTH]])
    return table(["pid", "job", "workers", "done", "done/s", "waited", "waiting", "command"], rows)


@click.command()
@filter_option
@all_option
@click.option("--interval", default=1.0, show_default=True, type=Seconds(0.01, 3600), help="Between looks.")
@click.option("--count", "-n", type=click.IntRange(1), help="Stop after this many.")
def top(container: str | None, every: bool, interval: float, count: int | None) -> None:
    """Watch containers' rates and bottlenecks, and how long your loaders and executors wait for data."""
    namespace = None if every else container
    before = Look.at(namespace)
    times = {key: feeds.times_shown(info) for key, info in before.containers.items()}
    with Live(console=console(), auto_refresh=False) as live:
        for _ in itertools.islice(itertools.count(), count):
            time.sleep(interval)
            now = Look.at(namespace)
            parts = [_containers(before, now)] if now.containers or not now.jobs else []
            if notes := diagnosis.notes(now.containers.values(), times):
                parts.append(notes)
            if now.jobs:
                parts += [""] * (len(parts) == 1) + [_jobs(before, now)]
            live.update(Group(*parts), refresh=True)
            before = now
