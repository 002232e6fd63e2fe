"""Draw the learning curves of episode logs."""

import argparse
import io
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepwire._errors import BridgeError
from stepwire._records.log_reader import read_log
from stepwire._wording import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

logger = logging.getLogger("stepwire")

_FORMATS = ("png", "svg", "pdf")
_WINDOW = 100  # episodes; a short log gets a tenth of its own
_MOST_DOTS = 20_000  # per log; more only hide each other
_LARGEST = 1e300  # beyond this, sums and axis limits overflow


class _Curve(NamedTuple):
    steps: NDArray[np.float64]
    returns: NDArray[np.float64]
    means: NDArray[np.float64]
    window: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logs", nargs="+", type=Path, metavar="LOG", help="an episode log (CSV)")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="a .png, .svg or .pdf file (default: a PNG beside the first log)",
    )


def run(args: argparse.Namespace) -> int:
    print(f"Wrote {printable(draw(args.logs, args.output))}")
    return 0


def draw(logs: Sequence[Path], output: Path | None = None) -> Path:
    """Draw all the logs in one picture, and return its path."""
    try:
        import matplotlib.style
    except ImportError as error:
        raise BridgeError(
            f"Plotting needs matplotlib ({error}). Install stepwire with its plot extra, "
            "or run: pip install matplotlib"
        ) from None
    curves = {log: curve for log in logs if (curve := _read_curve(log))}
    if not curves:
        raise BridgeError("There is nothing to plot yet. Try again when an episode has finished.")
    output = output or logs[0].with_suffix(".png")
    kind = output.suffix[1:].lower()
    if kind not in _FORMATS:
        raise BridgeError(f"--output {printable(output)} must end in .png, .svg or .pdf.")
    picture = io.BytesIO()
    # A user's matplotlibrc could turn on TeX, which would run file names as markup.
    with matplotlib.style.context(["default", {"text.parse_math": False}]):
        _figure(curves).savefig(picture, format=kind, dpi=150)
    try:
        if output.exists() and any(output.samefile(log) for log in logs):
            raise OSError("it is one of the logs")
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_bytes(picture.getvalue())
    except OSError as error:
        raise BridgeError(
            f"Cannot write {printable(output)}: {error.strerror or error}. "
            "Name another file with --output."
        ) from None
    return output


def _read_curve(path: Path) -> _Curve | None:
    log, name = read_log(path), printable(path)
    if log.torn:
        logger.warning("%s: left out the last line, which may be incomplete.", name)
    # Sorted, because a spreadsheet may have ordered the rows by another column.
    step, _, _, returns, length = log.table[np.lexsort(log.table.T[::-1])].T
    # Episodes that end on the same step share one x, whatever their order in the file.
    steps = np.cumsum(length)[np.searchsorted(step, step, side="right") - 1]
    usable = np.abs(returns) < _LARGEST
    if not usable.all():
        count = np.count_nonzero(~usable)
        logger.warning("%s: left out %d episode(s) with a nan or infinite return.", name, count)
    if not usable.any():
        logger.warning("%s has no finished episode to plot.", name)
        return None
    steps, returns = steps[usable], returns[usable]
    window = min(_WINDOW, max(1, len(returns) // 10))
    # Not a running sum, in which one huge return would swamp all that follow it.
    sums = np.convolve(returns, np.ones(window))[: len(returns)]
    return _Curve(steps, returns, sums / np.arange(1, len(sums) + 1).clip(max=window), window)


def _labels(logs: Sequence[Path]) -> list[str]:
    """The shortest ends of the paths that tell them apart, in characters that the font has."""
    from matplotlib.font_manager import findfont, get_font

    paths = [Path(os.path.abspath(log)).parts for log in logs]
    depth = 1
    while len({parts[-depth:] for parts in paths}) < len(set(paths)):
        depth += 1
    glyphs = get_font(findfont("DejaVu Sans")).get_charmap()
    names = (printable(Path(*parts[-depth:]), 1000) for parts in paths)
    return [
        printable("".join(c if ord(c) in glyphs else ascii(c)[1:-1] for c in name), 70)
        for name in names
    ]


def _figure(curves: dict[Path, _Curve]) -> "Figure":
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    # The legend is below the axes, where it covers no curve, and the picture grows with it.
    figure = Figure(figsize=(8, 4.2 + 0.22 * len(curves)), layout="constrained")
    axes = figure.add_subplot()
    lines = []
    for i, curve in enumerate(curves.values()):
        color, style = f"C{i % 10}", ("-", "--", ":", "-.")[i // 10 % 4]
        dots = np.linspace(0, len(curve.steps) - 1, min(len(curve.steps), _MOST_DOTS)).astype(int)
        axes.scatter(
            curve.steps[dots],
            curve.returns[dots],
            s=9,
            color=color,
            alpha=float(np.clip(6 / len(dots) ** 0.5, 0.05, 0.6)),
            linewidths=0,
            rasterized=True,
        )
        last = np.append(np.diff(curve.steps) != 0, True)  # one mean for each x
        marker = "o" if last.sum() == 1 else ""
        lines += axes.plot(
            curve.steps[last], curve.means[last], color=color, ls=style, marker=marker, lw=2
        )
    axes.set(xlabel="env steps in finished episodes", ylabel="episode return", xlim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    legend = figure.legend(lines, ["log"] * len(lines), loc="outside lower center", frameon=False)
    # Set afterwards, because older matplotlibs drop a label that starts with an underscore.
    for text, label, curve in zip(legend.texts, _labels([*curves]), curves.values(), strict=True):
        text.set_text(f"{label} (mean of last {curve.window})")
    return figure
