"""The figures that are published: ratios within one run, and their median over machines.

Candidates that failed their check are left out, and so are ratios whose times drifted.
"""

import collections
import dataclasses
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from benchmarks import results
from benchmarks.results import Entry, Record

OURS, PLAIN = "coda-jax", "Plain JAX"

_OURS = {
    "coda": OURS,
    "coda lean": "coda-jax, lean",
    "coda chunked": "coda-jax, in chunks",
    "coda frozen": "coda-jax, with no adapter",
    "coda with none ignored": "coda-jax, with no row ignored",
    "coda fp8": "coda-jax, FP8",
    "coda fp8 remat": "coda-jax, FP8 with remat",
    "coda fp8 head": "coda-jax, FP8 with the head",
    "coda xla": "coda-jax, without the kernel",
    "coda xla fp8": "coda-jax, FP8 without the kernel",
    "coda command": "coda-jax train",
    "coda command fp8": "coda-jax train, FP8",
    "coda fuse": "Plain JAX under fuse",
    "coda fuse fp8": "Plain JAX under fuse, FP8",
    "coda fuse fp8 head": "Plain JAX under fuse, FP8 with the head",
}
_PEERS = {
    "jax": PLAIN,
    "jax-triton": PLAIN,
    "jax-fp8": "Plain JAX, FP8",
    "torch": "torch.compile",
    "torch-fp8": "torch.compile, torchao FP8",
    "liger": "Liger Kernel",
    "bare": "Bare GEMMs",
}


class MachineMedian(NamedTuple):
    """The median of a figure over several machines, with its range."""

    median: float
    low: float
    high: float
    machines: int

    def text(self, spec: str) -> str:
        median, low, high = (format(value, spec) for value in self[:3])
        return median if low == high else f"{median} ({low}–{high})"


type Run = dict[str, Entry]
"""The contenders of one run by label: each of our variants, and each peer's fastest."""


def _label_of(name: str, entry: Entry) -> str | None:
    """What the pages call a candidate, or None if they leave it out."""
    return _OURS.get(name) if entry["peer"] == "coda" else _PEERS[entry["peer"]]


def contenders(record: Record) -> Run:
    found: Run = {}
    for name, entry in record["candidates"].items():
        if entry["status"] == "ok" and "ms" in entry and (label := _label_of(name, entry)):
            found[label] = min(found.get(label, entry), entry, key=lambda each: each["ms"])
    return found


def _case_of(record: Record) -> str:
    """The record's name, without a convergence run's order of the data."""
    return record["name"].partition(", order ")[0]


@dataclasses.dataclass(frozen=True)
class CaseRuns:
    """All the runs of one case on one kind of GPU. Times that drift over `most_drift` are left out.

    A convergence case has no times, so it holds the runs of every GPU.
    """

    records: Sequence[Record]
    most_drift: float

    @property
    def level(self) -> str:
        return self.records[0]["level"]

    @property
    def name(self) -> str:
        return _case_of(self.records[0])

    @property
    def card(self) -> str:
        return self.records[0]["card"]

    def entries(self) -> Run:
        """Each contender that has a steady time, with its latest entry. Ours come first."""
        pairs = [pair for record in self.records for pair in contenders(record).items()]
        found = {label: entry for label, entry in pairs if self._is_steady(entry)}
        order = (*_OURS.values(), *_PEERS.values())
        return {label: found[label] for label in order if label in found}

    def ms(self, label: str) -> MachineMedian | None:
        return self._over_machines(lambda entry: entry["ms"], label)

    def speed_up(self, label: str, over: str = PLAIN) -> MachineMedian | None:
        return self._over_machines(lambda entry, other: other["ms"] / entry["ms"], label, over)

    def best_peer(self, label: str) -> tuple[str, MachineMedian] | None:
        """The fastest peer, and the speed-up over it. FP8 peers count only against FP8."""
        entries = self.entries()
        precisions = (None, entries[label].get("precision"))
        gains = {
            peer: gain
            for peer, entry in entries.items()
            if entry["peer"] not in ("coda", "bare") and entry.get("precision") in precisions
            if (gain := self.speed_up(label, peer))
        }
        return min(gains.items(), key=lambda pair: pair[1].median, default=None)

    def gaps(self) -> dict[str, list[dict[int, float]]]:
        """For each precision, each finished run's held-out loss over its baseline's, by step."""
        found = collections.defaultdict(list)
        for record in self.records:
            _, *others = record["candidates"].items()
            for name, entry in others:
                if entry["status"] == "ok":
                    found[name].append(results.gaps(record, entry))
        return found

    def _is_steady(self, entry: Entry) -> bool:
        return results.drift_of(entry["samples_ms"]) <= self.most_drift

    def _over_machines(self, value: Callable[..., float], *labels: str) -> MachineMedian | None:
        """The median of `value(*entries)`. Each machine counts once, however many runs it made."""
        by_machine = collections.defaultdict(list)
        for record in self.records:
            run = contenders(record)
            if all(label in run and self._is_steady(run[label]) for label in labels):
                by_machine[record.get("machine")].append(value(*(run[each] for each in labels)))
        values = [statistics.median(each) for each in by_machine.values()]
        if not values:
            return None
        return MachineMedian(statistics.median(values), min(values), max(values), len(values))


def by_case(
    records: Iterable[Record], most_drift: float = results.MOST_DRIFT
) -> Iterator[CaseRuns]:
    """Groups the records by GPU and case, oldest first."""
    groups = collections.defaultdict(list)
    for record in records:
        card = None if record["level"] == results.CONVERGENCE else record["card"]
        groups[card, record["level"], _case_of(record)].append(record)
    for group in groups.values():
        yield CaseRuns(sorted(group, key=lambda record: record["date"]), most_drift)
