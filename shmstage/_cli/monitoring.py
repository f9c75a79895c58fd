"""`shmstage health` and `shmstage metrics`: for probes and dashboards. Neither takes a container's lock."""

import signal
import sys
from collections.abc import Iterator

import click

from shmstage._base.arguments import printable
from shmstage._base.errors import DataLossError, NotFoundError
from shmstage._broker import listing
from shmstage._broker.names import Address
from shmstage._cli import diagnosis
from shmstage._cli.options import Seconds, address_of, all_option, filter_option
from shmstage._cli.terminal import printable_lines

LOOPBACK = "127.0.0.1"


def _problems(address: Address, max_lease_age: float | None, max_stall: float | None) -> Iterator[str]:
    if damage := listing.check(address, may_lock=False):
        yield f"it is damaged: {damage}"
        return
    if (info := listing.look(address)) is None:
        raise listing.not_found(address)
    yield from map(diagnosis.describe_loss, info.lost)
    for peer in info.peers:
        if max_lease_age is not None and peer.oldest_lease_seconds > max_lease_age:
            yield f"pid {peer.pid} has held a lease for {peer.oldest_lease_seconds:.1f} s (--max-lease-age)"
    if max_stall is not None and info.stalled_seconds > max_stall:
        unread = info.size or info.leased
        what = f"none of its {unread} elements has been read" if unread else "its producers have put nothing"
        yield f"{what} for {info.stalled_seconds:.1f} s (--max-stall)"


@click.command()
@click.argument("chosen", metavar="[NAME]...", nargs=-1)
@filter_option
@all_option
@click.option("--max-lease-age", type=Seconds(0), help="Fail if a live process has held a lease for longer.")
@click.option("--max-stall", type=Seconds(0), help="Fail if elements lie unread, or producers are silent, for longer.")
def health(chosen: tuple[str, ...], container: str | None, every: bool, **bounds: float | None) -> None:
    """Exit with 1 and say why, if a container is missing, lost, damaged or past a bound.

    Without a NAME, it looks at all of your containers.
    """
    found, unreadable = ([], []) if chosen else listing.survey(None if every else container)
    addresses = [address_of(name, container or "") for name in chosen]
    addresses += [Address.exactly(info.container, info.shared_name) for info in found]
    problems = list(map(str, unreadable))
    for address in addresses:
        try:
            problems += [f"{address.label}: {problem}." for problem in _problems(address, **bounds)]
        except DataLossError as error:
            problems.append(str(error))
        except NotFoundError as error:
            problems += [str(error)] * bool(chosen)
    click.echo("\n".join(map(printable, problems)) or f"ok: {len(addresses)} container{'s' * (len(addresses) != 1)}")
    if problems:
        raise SystemExit(1)


@click.command()
@filter_option
@all_option
@click.option("--port", type=click.IntRange(0, 65535), help="Serve them until Ctrl-C. 0 is any port.")
@click.option(
    "--host", default=LOOPBACK, show_default=True, help="The address to serve them at. Anyone there can read them."
)
def metrics(container: str | None, every: bool, port: int | None, host: str) -> None:
    """Print your containers' metrics in Prometheus's text format."""
    try:
        from shmstage.metrics import Collector
    except ImportError as error:
        raise click.ClickException(str(error)) from None
    import prometheus_client

    registry = prometheus_client.CollectorRegistry(auto_describe=True)
    registry.register(Collector(None if every else container))
    text = prometheus_client.generate_latest(registry)  # before serving too, so that bad settings fail at once
    if port is None:
        click.echo(printable_lines(text.decode()) if sys.stdout.isatty() else text, nl=False)
        return
    try:
        server, _ = prometheus_client.start_http_server(port, host, registry)
    except (OSError, UnicodeError) as error:
        raise click.ClickException(f"port {port} cannot be served at {host!r}: {error}. Choose another.") from None
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit())
    click.echo(f"Serving http://{host}:{server.server_port}/metrics")
    while True:
        signal.pause()
