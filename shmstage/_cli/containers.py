"""The commands that look at containers and remove them."""

import dataclasses
import json
from typing import Any

import click

from shmstage._base.arguments import printable, show_bytes
from shmstage._base.errors import DataLossError
from shmstage._broker import abandoned, handle, listing, names
from shmstage._broker.info import ContainerInfo, PeerInfo
from shmstage._cli import diagnosis
from shmstage._cli.options import address_of, all_option, container_option, filter_option, json_option, name_argument
from shmstage._cli.terminal import command_line, console, printable_lines, table
from shmstage._device import feeds
from shmstage._schema import dtypes


def _fields(info: ContainerInfo) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(json.dumps(dataclasses.asdict(info), default=dtypes.show))
    return fields


@click.command()
@filter_option
@all_option
@json_option
def ls(container: str | None, every: bool, as_json: bool) -> None:
    """List your named containers. Exits with 1 if one is lost or cannot be opened."""
    found, unreadable = listing.survey(None if every else container)
    for error in unreadable:
        click.echo(printable(error), err=True)
    if as_json:
        click.echo(json.dumps([_fields(info) for info in found], indent=2))
    else:
        _print_list(found)
    if unreadable or any(info.lost for info in found):
        raise SystemExit(1)


def _print_list(found: list[ContainerInfo]) -> None:
    rows = [
        [
            *(info.container, info.shared_name, info.kind, *diagnosis.depth(info)),
            *(show_bytes(info.committed_bytes), len(info.peers)),
            diagnosis.state(info),
        ]
        for info in found
    ]
    console().print(table(["container", "name", "kind", "size", "bytes", "committed", "peers", "state"], rows))
    console().print(diagnosis.notes(found, {}), end="")


def _doing(peer: PeerInfo) -> str:
    notes = [f"has waited {wait.seconds:.1f} s for {wait.waits_for}" for wait in peer.waits]
    notes += ["producing"] * peer.producing + ["holds the lock"] * peer.holds_lock
    notes += ["consuming"] * peer.consuming + [f"{peer.leased} leased for {peer.oldest_lease_seconds:.1f} s"] * bool(
        peer.leased
    )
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
    address = address_of(name, container)
    if (info := listing.look(address)) is None:
        raise listing.not_found(address)
    fields = _fields(info)
    fields["state"] = diagnosis.state(info)
    if (share := diagnosis.busy_share(feeds.times_shown(info))) is not None:
        fields["utilisation"] = round(share, 3)
    for shown, peer in zip(fields["peers"], info.peers, strict=True):
        shown["command_line"] = command_line(peer.pid) if peer.same_pid_namespace else None
    if as_json:
        click.echo(json.dumps(fields, indent=2))
        return
    commands = [shown["command_line"] or "?" for shown in fields.pop("peers")]
    peers = [[peer.pid, _doing(peer), command] for peer, command in zip(info.peers, commands, strict=True)]
    del fields["lost"]
    console().print(table(["", ""], fields.items()), "", table(["pid", "doing", "command"], peers))
    console().print(diagnosis.notes([info], {}), end="")
    for lost in info.lost:
        if lost.traceback:
            click.echo(f"\npid {lost.pid}: {printable_lines(lost.traceback)}", nl=False)


@click.command()
@name_argument
@container_option
@json_option
def check(name: str, container: str, as_json: bool) -> None:
    """Check a container's data structures. Exits with 1 if it is damaged."""
    address = address_of(name, container)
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
    """Destroy containers, and wake whoever is blocked in them. A damaged one may be given by its path."""
    for name in chosen:
        if not handle.unlink(address := address_of(name, container)):
            raise listing.not_found(address)


@click.command()
@filter_option
@all_option
def gc(container: str | None, every: bool) -> None:
    """Remove the temporary and the finished containers whose processes have all died."""
    namespace = None if every or container is None else names.resolve_container(container)
    click.echo(f"Removed {abandoned.remove_all(namespace)} abandoned containers.")
