"""The chart of the headline cases: each peer's speed as a multiple of the fastest plain JAX."""

import pathlib
from collections.abc import Sequence

from matplotlib.figure import Figure

from benchmarks import results
from benchmarks.results import Record

_LEVELS = {"step": "Training step", "layer": "Layer", "loss": "Loss head"}
_PEERS = {
    "torch": ("torch.compile", "#e69f00"),
    "liger": ("Liger Kernel", "#cc79a7"),
    "coda": ("coda-jax", "#0072b2"),
    "bare": ("bare GEMMs (the ceiling)", "#bbbbbb"),
}
_BAR = 0.21


def _speed_ups(record: Record) -> dict[str, float]:
    """Ours is the candidate with default options. A peer gets its best."""
    candidates = record["candidates"].items()
    kept = {name: each for name, each in candidates if each["peer"] != "coda" or name == "coda"}
    plain = results.fastest(record, "jax", "jax-triton")
    times = {peer: results.fastest({"candidates": kept}, peer) for peer in _PEERS}
    return {peer: plain / ms for peer, ms in times.items() if plain and ms}


def save(records: Sequence[Record], path: pathlib.Path) -> None:
    """Writes the chart in the format that the suffix of `path` names."""
    shown = [
        record
        for level in _LEVELS
        for record in records
        if record["level"] == level and record["name"] != "without gradients" and _speed_ups(record)
    ]
    if not shown:
        raise ValueError(f"a chart needs a timed case of one of {list(_LEVELS)}")
    figure = Figure(figsize=(max(7, 1.6 * len(shown)), 3.4), layout="constrained")
    axes = figure.subplots()
    legend = {"fastest plain JAX": axes.axhline(1, color="black", linewidth=0.8, zorder=0)}
    for index, record in enumerate(shown):
        speed_ups = _speed_ups(record)
        for slot, (peer, speed_up) in enumerate(speed_ups.items()):
            label, colour = _PEERS[peer]
            position = index + (slot - (len(speed_ups) - 1) / 2) * _BAR
            bars = axes.bar(position, speed_up, 0.92 * _BAR, color=colour)
            backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.3}
            axes.bar_label(bars, fmt="%.2f", fontsize=7.5, padding=2, bbox=backing)
            legend[label] = bars  # type: ignore[assignment]

    labels = [f"{_LEVELS[record['level']]}\n{record['name']}" for record in shown]
    axes.set_xticks(range(len(shown)), labels, fontsize=8.5)
    axes.set_ylabel("Speed over plain JAX")
    axes.set_title(", ".join(sorted({record["card"] for record in shown})), fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(y=0.1)
    figure.legend(
        legend.values(), legend, loc="outside lower center", ncols=5, fontsize=8.5, frameon=False
    )
    figure.savefig(path, dpi=150, bbox_inches="tight")
