"""Steps per second on 16 envs of each kind, against SyncVectorEnv: a table and a chart."""

import argparse
import re
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from benchmarks import contenders as c
from benchmarks.envs import ENVS, SIZES
from benchmarks.timing import Contender, print_table, race, speedup

BASELINE = "SyncVectorEnv (0)"
Times = dict[str, dict[str, list[float]]]  # by env, then contender
Entries = dict[str, Callable[[c.Make], Contender]]


def recording(bridge: Callable[..., Contender], make: c.Make) -> Contender:
    """The file is in the working folder, as a run's would be, since /tmp may be memory."""
    folder = tempfile.TemporaryDirectory(prefix="recording-", dir=".")
    inner = bridge(make, recording=Path(folder.name, "run.rec"))
    return Contender(inner.step, lambda: (inner.close(), folder.cleanup()))


def field() -> Entries:
    """Each name ends with its number of worker or client processes."""
    entries: Entries = {
        BASELINE: partial(c.gymnasium_env, SyncVectorEnv),
        "AsyncVectorEnv (16)": partial(c.gymnasium_env, AsyncVectorEnv),
    }
    if pufferlib := c.import_pufferlib():
        for count in (1, 2):
            entries[f"PufferLib ({count})"] = partial(c.puffer, pufferlib, workers=count)
    else:
        print("PufferLib cannot be imported, so it is left out.")
    for link, clients in (("shm", 1), ("shm", 2), ("shm", 16), ("tcp", 2), ("ws", 2)):
        entries[f"stepwire {link} ({clients})"] = partial(c.bridge, link=link, clients=clients)
    usual = partial(c.bridge, link="shm", clients=2)
    return entries | {
        "stepwire shm, verify (2)": partial(usual, verify=True),
        "stepwire shm, replay (2)": partial(usual, on_client_lost="replay"),
        "stepwire shm, recording (2)": partial(recording, usual),
        "DummyVecEnv (0)": c.dummy,
        "SubprocVecEnv (16)": c.subproc,
        "stepwire shm, SB3 adapter (2)": partial(c.bridge_sb3, clients=2),
    }


# These move only actions and observations, so they run only the envs that give nothing else.
BARE: Entries = {
    "stepwire PlugRL (2)": partial(c.plugrl, clients=2),
    "bare TCP socket (2)": partial(c.floor, clients=2),
    "bare ZeroMQ (2)": partial(c.floor_zeromq, clients=2),
}


def draw(times: Times, output: Path) -> None:
    from matplotlib.figure import Figure

    names = [name for name in next(iter(times.values())) if name not in BARE]
    figure = Figure(figsize=(3 + 1.6 * len(times), 1.2 + 0.26 * len(names)), layout="constrained")
    panels = figure.subplots(1, len(times), sharey=True, squeeze=False)[0]
    for axes, (size, each) in zip(panels, times.items(), strict=True):
        colours = ["tab:blue" if name.startswith("stepwire") else "darkgray" for name in names]
        bars = axes.barh(names, [speedup(each, name, BASELINE) for name in names], color=colours)
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.6)
        axes.set_title(size)
        axes.margins(x=0.3, y=0.01)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel("Steps per second, relative to SyncVectorEnv; in brackets, processes", size=10)
    output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output, dpi=110)
    print(f"Wrote {output}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--turn", type=float, default=0.05, help="seconds for each, each round")
    parser.add_argument("--only", default="", help="a pattern for the contenders' names")
    parser.add_argument("--envs", nargs="+", choices=ENVS, default=list(ENVS))
    parser.add_argument("--chart", type=Path, default=Path("runs/bench.png"))
    args = parser.parse_args()

    entries = {
        n: e for n, e in (field() | BARE).items() if n == BASELINE or re.search(args.only, n)
    }
    times: Times = {}
    for env in args.envs:
        racing = [name for name in entries if env in SIZES or name not in BARE]
        times[env] = race(
            {name: entries[name](ENVS[env]) for name in racing}, args.rounds, args.turn
        )

    def cell(each: dict[str, list[float]], name: str) -> str:
        if name == BASELINE:
            return f"1 ({median(each[name]) * 1e6:,.0f} µs)"
        return f"{speedup(each, name, BASELINE):.3g}" if name in each else ""

    rows = ([name, *(cell(each, name) for each in times.values())] for name in entries)
    print_table(["Contender (processes)", *times], rows)
    draw(times, args.chart)


if __name__ == "__main__":
    main()
