"""Rewrites the pages' tables and the charts from the result files in `docs/results`.

A page marks a table with `<!-- results: KIND PATTERN -->` and `<!-- end -->`. The pattern is a
regular expression, and chooses among the rows, whose names are `level/case/contender`.
With `results/FOLDER:` it reads that subfolder instead, so that two builds never share a median.
"""

import argparse
import functools
import pathlib
import re
import statistics
from collections.abc import Callable, Iterator, Sequence

from benchmarks import figures, results, tables
from benchmarks.figures import PLAIN, Figure, Race
from benchmarks.results import Record

ROOT = pathlib.Path(__file__).parents[1]

_BLOCK = re.compile(r"(<!-- (results(?:/[\w.]+)?): (\w+) (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)
_CHARTED = ("step", "lora")
_BUILDS = {
    "coda cold": figures.OURS,
    "coda cached": f"{figures.OURS}, from the persistent cache",
    "coda fp8 cold": f"{figures.OURS}, FP8",
    "jax cold": PLAIN,
}

type Row = dict[str, str]


def _text(figure: Figure | None, spec: str) -> str:
    return figure.text(spec) if figure else ""


def _gib(size: int | None) -> str:
    return "" if size is None else f"{size / 2**30:.1f}"


def _case(race: Race) -> str:
    return f"{race.name}, LoRA" if race.level == "lora" else race.name


def _headline(race: Race) -> Iterator[tuple[str, Row]]:
    """Each of ours, beside its best peer."""
    entries = race.entries()
    for label, entry in entries.items():
        if entry["peer"] == "coda" and (best := race.best_peer(label)):
            row = {
                "Case": _case(race),
                "": label,
                "Over plain JAX in bf16": _text(race.speed_up(label), ".2f"),
                "Best peer that ran": best[0],
                "Over it": best[1].text(".2f"),
                "Machines": str(best[1].machines),
            }
            yield label, row


def _times(race: Race) -> Iterator[tuple[str, Row]]:
    """Every contender."""
    shape = race.records[0]["shape"]
    for label, entry in race.entries().items():
        ms, is_lora = race.ms(label), race.level == "lora"
        assert ms
        rate = 1e3 * shape["batch"] * shape["length"] / ms.median if is_lora else None
        row = {
            "Case": race.name,
            "": label,
            "ms": ms.text(".1f"),
            "Speed-up": "1" if label == PLAIN else _text(race.speed_up(label), ".3f"),
            "Temporaries, GiB": _gib(entry.get("temporary_bytes")),
            "Peak, GiB": _gib(tables.peak_bytes(entry) if is_lora else None),
            "Tokens/s": f"{rate:,.0f}" if rate else "",
            "Machines": str(ms.machines),
        }
        yield label, row


def _speed_ups(race: Race) -> Iterator[tuple[str, Row]]:
    """One row for the case, with a column for each contender."""
    if plain := race.ms(PLAIN):
        others = [label for label in race.entries() if label != PLAIN]
        cells = {label: _text(race.speed_up(label), ".2f") for label in others}
        if cells.get(figures.OURS):
            yield "", {"Case": race.name, "Plain JAX, ms": plain.text(".3g")} | cells


def _profile(race: Race) -> Iterator[tuple[str, Row]]:
    """The latest profile of each contender, in milliseconds for each kind of kernel."""
    entries = {
        label: entry
        for record in race.records
        for label, entry in figures.contenders(record).items()
        if "breakdown" in entry
    }
    for label, entry in entries.items():
        kinds = tables.time_by_kind(entry["breakdown"]).items()
        yield label, {"Case": _case(race), "": label} | {k: f"{ms:.1f}" for k, ms in kinds}


def _losses(race: Race) -> Iterator[tuple[str, Row]]:
    """Each precision's last held-out loss over bfloat16's: the mean, with its standard error."""
    if race.level == results.CONVERGENCE:
        for name, runs in race.gaps().items():
            steps = max(runs[0])
            gaps = [run[steps] for run in runs]
            row = {
                "Case": f"{race.name}, {steps:,} steps",
                "": name,
                "Runs": str(len(gaps)),
                "Over bf16's": f"{statistics.mean(gaps):+z.2%}",
            }
            if len(gaps) > 1:
                row["Standard error"] = f"{statistics.stdev(gaps) / len(gaps) ** 0.5:.2%}"
                row["Range"] = f"{min(gaps):+z.2%} to {max(gaps):+z.2%}"
            yield name, row


def _builds(race: Race) -> Iterator[tuple[str, Row]]:
    """The latest times of the level `compile`."""
    if race.level == "compile":
        for name, entry in race.records[-1]["candidates"].items():
            row = {
                "Case": race.name,
                "": _BUILDS.get(name, name),
                "Tracing, s": f"{entry['trace_seconds']:.1f}",
                "Lowering, s": f"{entry['lower_seconds']:.1f}",
                "In all, s": f"{entry['compile_seconds']:.1f}",
            }
            yield name, row


_KINDS: dict[str, Callable[[Race], Iterator[tuple[str, Row]]]] = {
    "headline": _headline,
    "times": _times,
    "speedups": _speed_ups,
    "profile": _profile,
    "losses": _losses,
    "builds": _builds,
}


def table(kind: str, pattern: str, records: Sequence[Record]) -> str:
    """The first column names each case once, and is left out if there is only one."""
    rows = [
        row
        for race in figures.races(records)
        for label, row in _KINDS[kind](race)
        if re.search(pattern, f"{race.level}/{race.name}/{label}")
    ]
    if not rows:
        raise ValueError(f"no steady result matches {pattern!r}")
    found = tables.from_rows(rows)
    cases = [cells[0] for cells in found]
    for cells, before in zip(found[1:], cases, strict=False):
        cells[0] = "" if cells[0] == before else cells[0]
    return tables.markdown(found if len(set(cases[1:])) > 1 else [cells[1:] for cells in found])


def load(root: pathlib.Path, folder: str = "results") -> list[Record]:
    files = sorted((root / "docs" / folder).glob("*.json"))
    return [record for path in files for record in results.load(path).values()]


def pages(root: pathlib.Path) -> dict[pathlib.Path, str]:
    """The pages that are out of date, with the text that they should have."""
    records = functools.cache(functools.partial(load, root))

    def fill(block: re.Match[str]) -> str:
        start, folder, kind, pattern, end = block.groups()
        return f"{start}\n{table(kind, pattern, records(folder))}\n\n{end}"

    texts = {
        path: path.read_text("utf-8") for path in (root / "README.md", *root.glob("docs/*.md"))
    }
    filled = {path: _BLOCK.sub(fill, text) for path, text in texts.items()}
    return {path: text for path, text in filled.items() if text != texts[path]}


def main(argv: Sequence[str] | None = None, root: pathlib.Path = ROOT) -> None:
    from benchmarks import chart, curves

    parser = argparse.ArgumentParser("python -m benchmarks.publish", description=__doc__)
    parser.parse_args(argv)
    try:
        records = load(root)
        changed = pages(root)
        charted = [race for race in figures.races(records) if race.level in _CHARTED]
        chart.save(
            sorted(charted, key=lambda race: "llama" not in race.name), root / "docs/benchmark.svg"
        )
        curves.save(records, root / "docs/convergence.svg")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    for path, text in changed.items():
        path.write_text(text, "utf-8")
        print(f"rewrote {path.relative_to(root)}")


if __name__ == "__main__":
    main()
