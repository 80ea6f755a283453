"""The chart of the convergence runs: each one's held-out loss, and its distance from bfloat16's."""

import pathlib
from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks import results
from benchmarks.results import Record

_COLOURS = ("#555555", "#0072b2", "#d55e00", "#009e73")


def save(records: Sequence[Record], path: pathlib.Path) -> None:
    """Writes the chart in the format that the suffix of `path` names."""
    shown = [record for record in records if record["level"] == results.CONVERGENCE]
    if not shown:
        raise ValueError("curves need the results of `python -m benchmarks.convergence`")
    shown.sort(key=lambda record: (not record["name"].startswith("from scratch"), record["name"]))
    figure = Figure(figsize=(1 + 2.5 * len(shown), 4.2), layout="constrained")
    grid = figure.subplots(2, len(shown), sharex="col", squeeze=False, height_ratios=(3, 2))
    for record, above, below in zip(shown, *grid, strict=True):
        runs = {name: results.held_out(entry) for name, entry in record["candidates"].items()}
        baseline = next(iter(runs.values()))
        below.axhspan(-0.01, 0.01, color="#eeeeee")
        for (name, losses), colour in zip(runs.items(), _COLOURS, strict=False):
            above.plot(list(losses), list(losses.values()), color=colour, label=name, linewidth=1.2)
            gaps = [loss / baseline[step] - 1 for step, loss in losses.items()]
            below.plot(list(losses), gaps, color=colour, linewidth=1.2)
        above.set_title(f"{record['name']}\n{record['card']}", fontsize=9)
        below.yaxis.set_major_formatter(PercentFormatter(1, decimals=1))
        below.set_xlabel("Step")
    grid[0, 0].set_ylabel("Held-out loss, in bf16")
    grid[1, 0].set_ylabel("Over bf16's")
    grid[0, 0].legend(frameon=False)
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=8)
    figure.savefig(path, dpi=150)
