"""The commands that look at containers and remove them."""

import dataclasses
import itertools
import json
import shlex
import time
from typing import Any

import click
import psutil
from rich.live import Live

from shmstage._arguments import show_bytes
from shmstage._broker import listing
from shmstage._broker.info import ContainerInfo, PeerInfo
from shmstage._broker.names import Address
from shmstage._cli.terminal import console, printable, table
from shmstage._errors import DataLossError
from shmstage._schema import dtypes

name_argument = click.argument("name")
container_option = click.option("--container", "-c", default="", help="The namespace.")
filter_option = click.option("--container", "-c", default=None, help="Only this namespace.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
NOTICEABLE_SHARE = 0.05


def _fields(info: ContainerInfo) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(json.dumps(dataclasses.asdict(info), default=dtypes.show))
    return fields


def _depth(info: ContainerInfo) -> list[str]:
    return [
        str(info.size) + (f"/{info.capacity}" if info.capacity else ""),
        show_bytes(info.nbytes) + (f"/{show_bytes(info.memory_limit)}" if info.memory_limit else ""),
    ]


@click.command()
@filter_option
@json_option
def ls(container: str | None, as_json: bool) -> None:
    """List your named containers."""
    found, unreadable = listing.survey(container)
    for error in unreadable:
        click.echo(printable(error), err=True)
    if as_json:
        click.echo(json.dumps([_fields(info) for info in found], indent=2))
        return
    rows = [
        [
            *(info.container, info.shared_name, info.kind, *_depth(info)),
            *(show_bytes(info.committed_bytes), len(info.peers)),
            ("closed" if info.closed else "open") + ", temporary" * info.temporary,
        ]
        for info in found
    ]
    console().print(table(["container", "name", "kind", "size", "bytes", "committed", "peers", "state"], rows))


def _rates(before: ContainerInfo, now: ContainerInfo, seconds: float) -> list[str]:
    """The side that waits less is the bottleneck."""
    producers = now.producer_blocked_seconds - before.producer_blocked_seconds
    consumers = now.consumer_blocked_seconds - before.consumer_blocked_seconds
    slower = "consumers" if producers > consumers else "producers"
    if max(producers, consumers) < NOTICEABLE_SHARE * seconds:
        slower = "consumers" if now.size > before.size else "-"
    return [
        f"{(now.total_in - before.total_in) / seconds:,.0f}",
        f"{max(now.total_out - before.total_out, 0) / seconds:,.0f}",  # a lease that is returned lowers both
        show_bytes(max(now.bytes_out - before.bytes_out, 0) / seconds),
        slower,
    ]


@click.command()
@filter_option
@click.option("--interval", default=1.0, type=click.FloatRange(0.01, 3600), help="Seconds between looks.")
@click.option("--count", "-n", type=click.IntRange(1), help="Stop after this many.")
def top(container: str | None, interval: float, count: int | None) -> None:
    """Watch depth, rates, and which side is the bottleneck."""

    def look() -> tuple[float, dict[tuple[str, str], ContainerInfo]]:
        return time.monotonic(), {(i.container, i.shared_name): i for i in listing.list_containers(container)}

    headings = ["container", "name", "size", "bytes", "in/s", "out/s", "bytes/s", "bottleneck"]
    then, before = look()
    with Live(console=console(), auto_refresh=False) as live:
        for _ in itertools.islice(itertools.count(), count):
            time.sleep(interval)
            moment, seen = look()
            rows = []
            for key, info in seen.items():
                earlier = before[key] if key in before and before[key].total_in <= info.total_in else info
                rows.append([*key, *_depth(info), *_rates(earlier, info, moment - then)])
            live.update(table(headings, rows), refresh=True)
            then, before = moment, seen


def _command_line(peer: PeerInfo) -> str | None:
    try:
        return shlex.join(psutil.Process(peer.pid).cmdline()) if peer.same_pid_namespace else None
    except psutil.Error:
        return None


def _doing(peer: PeerInfo) -> str:
    notes = [f"has waited {wait.seconds:.1f} s for {wait.waits_for}" for wait in peer.waits]
    notes += ["producing"] * peer.producing + ["holds the lock"] * peer.holds_lock
    notes += ["consuming"] * peer.consuming + [f"{peer.leased} leased"] * bool(peer.leased)
    notes += [f"{peer.subscriptions} subscriptions with {peer.unread} unread"] * bool(peer.subscriptions)
    notes += [f"{peer.reservations} reservations"] * bool(peer.reservations)
    return ", ".join(notes + ["in another PID namespace"] * (not peer.same_pid_namespace)) or "-"


@click.command()
@name_argument
@container_option
@json_option
def inspect(name: str, container: str, as_json: bool) -> None:
    """Show a container's schema, its peers, and who waits for what."""
    address = Address.of(container, name)
    if (info := listing.look(address)) is None:
        raise listing.not_found(address)
    fields = _fields(info)
    for shown, peer in zip(fields["peers"], info.peers, strict=True):
        shown["command_line"] = _command_line(peer)
    if as_json:
        click.echo(json.dumps(fields, indent=2))
        return
    commands = [shown["command_line"] or "?" for shown in fields.pop("peers")]
    peers = [[peer.pid, _doing(peer), command] for peer, command in zip(info.peers, commands, strict=True)]
    console().print(table(["", ""], fields.items()), "", table(["pid", "doing", "command"], peers))


@click.command()
@name_argument
@container_option
@json_option
def check(name: str, container: str, as_json: bool) -> None:
    """Check a container's heap, ring, index, ledger, holders and waiters. Exits with 1 if it is damaged."""
    address = Address.of(container, name)
    try:
        problem = listing.check(address)
    except DataLossError as error:
        problem = str(error)
    text = f"{address.label} is " + (f"damaged: {problem}" if problem else "ok")
    click.echo(json.dumps({"ok": not problem, "problem": problem}) if as_json else printable(text))
    raise SystemExit(bool(problem) and 1)


@click.command()
@click.argument("names", nargs=-1, required=True)
@container_option
def rm(names: tuple[str, ...], container: str) -> None:
    """Destroy containers, and wake whoever is blocked in them."""
    for name in names:
        listing.unlink(name, container)


@click.command()
def gc() -> None:
    """Remove the temporary containers whose processes have all died."""
    click.echo(f"Removed {listing.gc()} abandoned containers.")
