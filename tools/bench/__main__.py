"""shmstage beside its peers, in one run. The peers come with `pip install '.[bench]'`."""

import dataclasses
import json
from functools import partial
from pathlib import Path
from typing import Any

import click
import cliffs
import costs
import devices
import history
import images
import inputs
import loaders
import nodes
import programs
import release
import services
import sharing
import state
import streams
import sweep
import training
from harness import Case, isolated, measure
from rich.console import Console
from rich.table import Table
from rich.text import Text

CASES = (
    streams.CASES
    | sharing.CASES
    | cliffs.CASES
    | sweep.CASES
    | inputs.CASES
    | costs.CASES
    | history.CASES
    | devices.CASES
    | loaders.CASES
    | images.CASES
    | training.CASES
    | services.CASES
    | programs.CASES
    | state.CASES
    | nodes.CASES
)
RELEASED = "(released)"
Results = dict[str, dict[str, Any]]


def ratios(case: Case, results: Results) -> dict[str, float]:
    """How many times better the first contender is than each other one."""
    ours, *_ = results.values()
    others = {name: result["median"] for name, result in list(results.items())[1:] if "median" in result}
    power = -1 if case.lower_is_better else 1
    return {name: (ours["median"] / median) ** power for name, median in others.items() if "median" in ours}


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table(case: Case, results: Results) -> Table:
    shown, compared = Table(case.title, "median", "range", "ratio", "also", box=None), ratios(case, results)
    for name, result in results.items():
        if "failed" in result:
            shown.add_row(name, "failed", "", "", Text(result["failed"]))
            continue
        first, *rest = (f"{number(value)} {unit}" for unit, value in result["figures"].items())
        rest += [
            f"{place}: {number(result[place]['median'])} over {result[place]['trials']}"
            for place in ("near", "far")
            if place in result
        ]
        spread = f"{number(result['least'])} to {number(result['most'])}"
        shown.add_row(name, first, spread, f"{number(compared[name])}x" if name in compared else "", "; ".join(rest))
    return shown


def draw(path: Path, measured: dict[str, Results]) -> None:
    """One bar for each of our contenders that has peers: the ratio to the best of them."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    bars = {}
    for key, results in measured.items():
        ours = [name for name in results if name.startswith("shmstage") and key not in nodes.CASES]
        peers = {name: result for name, result in results.items() if not name.startswith(("(", "shmstage"))}
        for name in ours:
            if compared := ratios(CASES[key], {name: results[name]} | peers):
                best = min(compared, key=compared.__getitem__)
                title = CASES[key].title + name.removeprefix("shmstage") * (len(ours) > 1)
                bars[title] = compared[best], f"{compared[best]:.1f}x {best}"
    figure = Figure(figsize=(8, 0.8 + 0.3 * len(bars)), layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh(list(bars), [ratio for ratio, _ in bars.values()], color="#3572a5", log=True)
    axes.bar_label(drawn, [label for _, label in bars.values()], padding=4)
    axes.axvline(1, color="lightgrey", zorder=0)
    axes.set(xlabel="times as fast as the best peer", xlim=(0.2, 25 * max(ratio for ratio, _ in bars.values())))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


@click.command(help=f"{__doc__}\n\nEach of NAMES picks the cases that start with it: {', '.join(CASES)}.")
@click.argument("names", nargs=-1)
@click.option("--repeats", type=click.IntRange(1), default=5, show_default=True)
@click.option("--json", "json_path", type=click.Path(dir_okay=False, path_type=Path), help="Also save every figure.")
@click.option("--chart", type=click.Path(dir_okay=False, path_type=Path), help="Also draw the ratios.")
@click.option("--release", "revision", metavar="COMMIT", help="Also measure this commit of shmstage.")
@click.option("--release-for", multiple=True, metavar="NAME", help="Measure that commit only in these cases.")
@click.option("--no-peers", is_flag=True, help="Leave out all but the first contender, and the release.")
@click.option("--one-trial", is_flag=True, hidden=True)
def main(
    names: tuple[str, ...],
    repeats: int,
    json_path: Path | None,
    chart: Path | None,
    revision: str | None,
    release_for: tuple[str, ...],
    no_peers: bool,
    one_trial: bool,
) -> None:
    if one_trial:
        click.echo(json.dumps(isolated(next(iter(CASES[names[0]].contenders.values())))))
        return
    if unknown := [name for name in names if not any(key.startswith(name) for key in CASES)]:
        raise click.BadParameter(f"no case starts with {unknown[0]!r}. --help lists them.")
    console, measured, released = Console(), {}, revision and release.built(revision)
    for key, case in CASES.items():
        if key.startswith(names or ""):
            if no_peers:
                case = dataclasses.replace(case, contenders=dict(list(case.contenders.items())[:1]))
            if released and key.startswith(release_for or ""):
                # Both start afresh, since one layout of memory may be faster than another.
                folders = {next(iter(case.contenders)): None, RELEASED: released}
                both = {name: partial(release.trial, folder, key) for name, folder in folders.items()}
                case = dataclasses.replace(case, contenders=case.contenders | both)
            measured[key] = measure(case, repeats * case.rounds)
            console.print(table(case, measured[key]), "")
            if json_path:  # after each case, so that a run that is cut short keeps what it has
                json_path.write_text(json.dumps(measured, indent=1))
    if chart:
        draw(chart, measured)


if __name__ == "__main__":
    main()
