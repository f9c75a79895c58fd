"""The commands that look at containers and remove them."""

import dataclasses
import itertools
import json
import shlex
import time
from collections.abc import Iterable
from typing import Any

import click
import psutil
from rich.console import Group
from rich.live import Live
from rich.text import Text

from shmstage._base.arguments import printable, show_bytes
from shmstage._base.errors import DataLossError
from shmstage._broker import abandoned, listing, names
from shmstage._broker.info import ContainerInfo, PeerInfo
from shmstage._broker.names import Address
from shmstage._cli import diagnosis
from shmstage._cli.terminal import console, printable_lines, table
from shmstage._device import feeds
from shmstage._schema import dtypes

name_argument = click.argument("name")
container_option = click.option("--container", "-c", default="", help="The namespace. [default: $SHMSTAGE_CONTAINER]")
filter_option = click.option(
    "--container", "-c", envvar="SHMSTAGE_CONTAINER", help="Only this namespace. [default: $SHMSTAGE_CONTAINER, or all]"
)
all_option = click.option("--all", "-a", "every", is_flag=True, help="Every namespace, whatever the environment says.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
NOTICEABLE_SHARE = 0.05
Key = tuple[str, str]
Times = tuple[int, int] | None


def _fields(info: ContainerInfo) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(json.dumps(dataclasses.asdict(info), default=dtypes.show))
    return fields


def _depth(info: ContainerInfo) -> list[str]:
    return [
        str(info.size) + (f"/{info.capacity}" if info.capacity else ""),
        show_bytes(info.nbytes) + (f"/{show_bytes(info.memory_limit)}" if info.memory_limit else ""),
    ]


def _busy_share(times: Times, earlier: Times = None) -> float | None:
    """Since the earlier look if the device has shown more by now, and otherwise since its figures began."""
    if times is None:
        return None
    busy, idle = times
    if earlier and times != earlier and busy >= earlier[0] and idle >= earlier[1]:
        busy, idle = busy - earlier[0], idle - earlier[1]
    return busy / (busy + idle or 1)


def _findings(infos: Iterable[ContainerInfo], times: dict[Key, Times]) -> Text:
    """A line for each. `times` has those of the devices at the last look, and is brought up to date."""
    lines = []
    for info in infos:
        key = info.container, info.shared_name
        notes, earlier, times[key] = list(diagnosis.findings(info)), times.get(key), feeds.times_shown(info)
        if (share := _busy_share(times[key], earlier)) is not None:
            notes.append(f"its device is {share:.0%} busy")
        lines += [f"\n{printable(names.label(*key))}: {printable(note)}." for note in notes]
    return Text("".join(lines) + "\n" * bool(lines))


@click.command()
@filter_option
@all_option
@json_option
def ls(container: str | None, every: bool, as_json: bool) -> None:
    """List your named containers."""
    found, unreadable = listing.survey(None if every else container)
    for error in unreadable:
        click.echo(printable(error), err=True)
    if as_json:
        click.echo(json.dumps([_fields(info) for info in found], indent=2))
        return
    rows = [
        [
            *(info.container, info.shared_name, info.kind, *_depth(info)),
            *(show_bytes(info.committed_bytes), len(info.peers)),
            diagnosis.state(info),
        ]
        for info in found
    ]
    console().print(table(["container", "name", "kind", "size", "bytes", "committed", "peers", "state"], rows))
    console().print(_findings(found, {}), end="")


def _rates(before: ContainerInfo, now: ContainerInfo, seconds: float) -> list[str]:
    """The side that waits less is the bottleneck."""
    producers = now.producer_blocked_seconds - before.producer_blocked_seconds
    consumers = now.consumer_blocked_seconds - before.consumer_blocked_seconds
    if now.subscriptions:  # only the slowest counts, and the others may wait for as long as it holds the producers up
        consumers = (consumers - (now.subscriptions - 1) * producers) / now.subscriptions
    slower = "consumers" if producers > consumers else "producers"
    if max(producers, consumers) < NOTICEABLE_SHARE * seconds:
        slower = "consumers" if now.size > before.size else "-"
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


@click.command()
@filter_option
@all_option
@click.option(
    "--interval", default=1.0, show_default=True, type=click.FloatRange(0.01, 3600), help="Seconds between looks."
)
@click.option("--count", "-n", type=click.IntRange(1), help="Stop after this many.")
def top(container: str | None, every: bool, interval: float, count: int | None) -> None:
    """Watch depth, rates, and which side is the bottleneck."""

    def look() -> tuple[float, dict[Key, ContainerInfo]]:
        found = listing.list_containers(None if every else container)
        return time.monotonic(), {(info.container, info.shared_name): info for info in found}

    headings = ["container", "name", "size", "bytes", "in/s", "out/s", "bytes/s", "bottleneck"]
    then, before = look()
    times = {key: feeds.times_shown(info) for key, info in before.items()}
    with Live(console=console(), auto_refresh=False) as live:
        for _ in itertools.islice(itertools.count(), count):
            time.sleep(interval)
            moment, seen = look()
            rows = []
            for key, info in seen.items():
                earlier = before[key] if key in before and before[key].total_in <= info.total_in else info
                rows.append([*key, *_depth(info), *_rates(earlier, info, moment - then)])
            notes = _findings(seen.values(), times)
            live.update(Group(table(headings, rows), *[notes] * bool(notes)), refresh=True)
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
    notes += [f"{peer.views} viewed"] * bool(peer.views)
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
    fields["state"] = diagnosis.state(info)
    if (share := _busy_share(feeds.times_shown(info))) is not None:
        fields["utilisation"] = round(share, 3)
    for shown, peer in zip(fields["peers"], info.peers, strict=True):
        shown["command_line"] = _command_line(peer)
    if as_json:
        click.echo(json.dumps(fields, indent=2))
        return
    commands = [shown["command_line"] or "?" for shown in fields.pop("peers")]
    peers = [[peer.pid, _doing(peer), command] for peer, command in zip(info.peers, commands, strict=True)]
    del fields["lost"]
    console().print(table(["", ""], fields.items()), "", table(["pid", "doing", "command"], peers))
    console().print(_findings([info], {}), end="")
    for lost in info.lost:
        if lost.traceback:
            click.echo(f"\npid {lost.pid}: {printable_lines(lost.traceback)}", nl=False)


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
@click.argument("chosen", metavar="NAMES...", nargs=-1, required=True)
@container_option
def rm(chosen: tuple[str, ...], container: str) -> None:
    """Destroy containers, and wake whoever is blocked in them."""
    for name in chosen:
        listing.unlink(name, container)


@click.command()
@filter_option
@all_option
def gc(container: str | None, every: bool) -> None:
    """Remove the temporary and the finished containers whose processes have all died."""
    namespace = None if every or container is None else names.resolve_container(container)
    click.echo(f"Removed {abandoned.remove_all(namespace)} abandoned containers.")
