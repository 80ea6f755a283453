"""Measures cases in this process, and saves each one's record as soon as it is known."""

import contextlib
import dataclasses
import pathlib
from collections.abc import Callable, Mapping, Sequence

import jax

from benchmarks import machine, results, tables
from benchmarks.case import Case
from benchmarks.programs import Shelf
from benchmarks.pytorch.client import Worker
from benchmarks.results import Entry, Record
from benchmarks.settings import WHOLE_STEPS, Settings
from benchmarks.trial import Trial

_PROFILED = ("layer", *WHOLE_STEPS)


@dataclasses.dataclass
class Known:
    """What other processes found out about a case: PyTorch's times, and who crashed."""

    entries: dict[str, Entry] = dataclasses.field(default_factory=dict)
    versions: dict[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Progress:
    """What is about to use the card: a candidate of a case, or with None the case's loading."""

    case: str
    candidate: str | None = None
    is_saved: bool = False


def start_pytorch(case: Case, settings: Settings) -> Worker:
    assert case.workload
    return Worker(settings.torch_python, case.workload, case.shape, case.pytorch_peers)


def measure(
    cases: Sequence[Case],
    settings: Settings,
    path: pathlib.Path,
    shelf: Shelf,
    known: Mapping[str, Known] | None = None,
    tell: Callable[[Progress], None] = lambda _: None,
) -> list[Record]:
    """Prints each case's table, and merges its record into `path`."""
    jax.device_put(0.0).block_until_ready()  # JAX takes its share before PyTorch can.
    with contextlib.ExitStack() as stack:
        workers = {
            case.key: stack.enter_context(contextlib.closing(start_pytorch(case, settings)))
            for case in cases
            if case.pytorch_peers and case.level not in WHOLE_STEPS
        }
        for worker in workers.values():
            worker.wait()
        # Profiled cases go last, since a profiler that has been attached may slow later launches.
        return [
            _measure_case(case, settings, path, shelf, found, workers.get(case.key), tell)
            for case in sorted(cases, key=lambda case: case.level in _PROFILED)
            for found in [(known or {}).get(case.key, Known())]
        ]


def _measure_case(
    case: Case,
    settings: Settings,
    path: pathlib.Path,
    shelf: Shelf,
    known: Known,
    worker: Worker | None,
    tell: Callable[[Progress], None],
) -> Record:
    tell(Progress(case.key))
    trial = Trial(case, settings, shelf, known.entries, lambda name: tell(Progress(case.key, name)))
    trial.measure(worker)
    measured_on = machine.describe()
    measured_on["versions"] |= worker.versions if worker else known.versions
    if worker:
        worker.close()
    record = {
        "level": case.level,
        "name": case.name,
        "shape": case.shape,
        "implementation": settings.implementation or "automatic",
        "rounds": settings.rounds,
        "seconds": settings.seconds,
        **measured_on,
        "candidates": trial.entries,
    }
    results.merge(path, record)
    tell(Progress(case.key, is_saved=True))
    if settings.profile or (settings.profile is None and case.level in _PROFILED):
        trial.profile()
        results.merge(path, record)
    print(tables.summary(record), flush=True)
    return record
