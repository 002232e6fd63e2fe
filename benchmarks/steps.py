"""Steps per second on 16 near-free envs, against AsyncVectorEnv: a table and a chart."""

import argparse
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from benchmarks import contenders as c
from benchmarks.envs import SIZES, NearFree
from benchmarks.timing import Contender, print_table, race, speedup

BASELINE = "AsyncVectorEnv (16)"
Times = dict[str, dict[str, list[float]]]  # by size, then contender


def field() -> dict[str, Callable[[c.Make], Contender]]:
    """Each name ends with its number of worker or client processes."""
    entries: dict[str, Callable[[c.Make], Contender]] = {
        BASELINE: partial(c.gymnasium_env, AsyncVectorEnv),
        "SubprocVecEnv (16)": c.subproc,
        "SyncVectorEnv (0)": partial(c.gymnasium_env, SyncVectorEnv),
    }
    for clients in (2, 16):
        entries[f"bare TCP socket ({clients})"] = partial(c.floor, clients=clients)
    for clients in (2, 16):
        entries[f"bare ZeroMQ ({clients})"] = partial(c.floor_zeromq, clients=clients)
    if pufferlib := c.import_pufferlib():
        entries["PufferLib, no copy (1)"] = partial(c.puffer, pufferlib, workers=1, copy=False)
        for count in (1, 2, 4, 8, 16):
            entries[f"PufferLib ({count})"] = partial(c.puffer, pufferlib, workers=count, copy=True)
    else:
        print("PufferLib cannot be imported, so it is left out.")
    for link, counts in (("shm", (1, 2, 16)), ("tcp", (2, 16)), ("ws", (2, 16))):
        for clients in counts:
            entries[f"stepwire {link} ({clients})"] = partial(c.bridge, link=link, clients=clients)
    for clients in (2, 16):
        entries[f"stepwire PlugRL ({clients})"] = partial(c.plugrl, clients=clients)
    entries["stepwire shm, SB3 adapter (2)"] = partial(c.bridge_sb3, clients=2)
    entries["stepwire shm, verify (2)"] = partial(c.bridge, link="shm", clients=2, verify=True)
    return entries


def draw(times: Times, output: Path) -> None:
    from matplotlib.figure import Figure

    names = list(next(iter(times.values())))
    figure = Figure(figsize=(4 + 2.6 * len(times), 1.2 + 0.26 * len(names)), layout="constrained")
    panels = figure.subplots(1, len(times), sharey=True, squeeze=False)[0]
    for axes, (size, each) in zip(panels, times.items(), strict=True):
        colours = ["tab:blue" if name.startswith("stepwire") else "darkgray" for name in names]
        bars = axes.barh(names, [speedup(each, name, BASELINE) for name in names], color=colours)
        axes.bar_label(bars, fmt="%.3g", padding=2, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.6)
        axes.set_title(size)
        axes.margins(x=0.15, y=0.01)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel(
        "Steps per second, relative to AsyncVectorEnv; in brackets, processes", size=10
    )
    output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output, dpi=110)
    print(f"Wrote {output}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--turn", type=float, default=0.05, help="seconds for each, each round")
    parser.add_argument("--only", default="", help="a pattern for the contenders' names")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--chart", type=Path, default=Path("runs/bench.png"))
    args = parser.parse_args()

    entries = {n: e for n, e in field().items() if n == BASELINE or re.search(args.only, n)}
    times: Times = {}
    for size in args.sizes:
        made = {name: enter(partial(NearFree, size)) for name, enter in entries.items()}
        times[size] = race(made, args.rounds, args.turn)

    def cell(each: dict[str, list[float]], name: str) -> str:
        return f"{speedup(each, name, BASELINE):.3g}x, {median(each[name]) * 1e6:,.0f} µs"

    rows = ([name, *(cell(each, name) for each in times.values())] for name in entries)
    print_table(["Contender (processes)", *times], rows)
    draw(times, args.chart)


if __name__ == "__main__":
    main()
