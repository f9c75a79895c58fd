"""Kills, stops and interrupts producers and consumers at random, and accounts for every element."""

import sys
from typing import Any

import click
from pool import PoolRun
from rich.console import Console
from rich.table import Table
from service import ServiceRun
from supervisor import SAMPLE_SECONDS, Run, Settings
from workers import KINDS


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option(
    "--kind", "kinds", type=click.Choice([*KINDS, "Pool"]), multiple=True, help="By default, all containers that apply."
)
@click.option("--leases", is_flag=True, help="Consumers lease, so that no loss is excused.")
@click.option("--fast-path", is_flag=True, help="Nearly all calls are plain, and most must go through the fast path.")
@click.option("--drop-oldest", is_flag=True, help="Inserts never wait, and what they drop must be counted.")
@click.option("--processes", type=click.IntRange(4, 1024), default=6, help="Half produce, and half consume.")
@click.option("--threads", type=click.IntRange(1, 64), default=2, help="In each process.")
@click.option(
    "--size",
    "sizes",
    type=click.IntRange(0, 1 << 30),
    multiple=True,
    default=[64, 64, 4096, 20_000, 600_000],
    help="Each element has up to one of these many bytes.",
)
@click.option("--seconds", type=click.FloatRange(5 * SAMPLE_SECONDS), default=10.0, help="At least, for each kind.")
@click.option("--kills", type=click.IntRange(0), default=0, help="At least, for each kind.")
@click.option("--interval", type=click.FloatRange(0, 0.1), default=0.004, help="Mean seconds between signals.")
@click.option("--seed", type=click.IntRange(0), default=0)
@click.option("--spare-readers", is_flag=True, help="Kill and interrupt only producers, so that no loss is excused.")
@click.option("--max-stall", type=float, default=1.0, help="Seconds without a delivery that count as a failure.")
def main(kinds: tuple[str, ...], max_stall: float, **settings: Any) -> None:
    left_out = ["Broadcast", "Service", "Pool"] * (
        settings["leases"] or settings["fast_path"] or settings["drop_oldest"]
    )
    left_out += ["MapStagingArea"] * (settings["fast_path"] or settings["drop_oldest"])
    if unfit := [kind for kind in kinds if kind in left_out]:
        raise click.BadParameter(f"{unfit[0]} does not go with these options", param_hint="--kind")
    kinds = kinds or tuple(kind for kind in KINDS if kind not in left_out)
    columns, failed = [], False
    for kind in kinds:
        run = {"Service": ServiceRun, "Pool": PoolRun}.get(kind, Run)(kind, Settings(**settings))
        facts, faults = run.report()
        failed |= any(faults.values()) or run.longest_stall > max_stall
        columns.append(facts | faults)
    table = Table("", *kinds, box=None)
    for name in dict.fromkeys(name for column in columns for name in column):
        table.add_row(name, *(str(column.get(name, "")) for column in columns))
    Console().print(table, "FAILED" if failed else "passed")
    sys.exit(failed)


if __name__ == "__main__":
    main()
