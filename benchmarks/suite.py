"""Runs levels in this process. Everything compiles before anything is timed."""

import contextlib
import pathlib
import re
import time
from collections.abc import Sequence

import jax

from benchmarks import levels, machine, results, tables
from benchmarks.case import Case
from benchmarks.results import Record
from benchmarks.settings import Settings
from benchmarks.trial import Trial

_PROFILED = ("layer", "step")


def run(names: Sequence[str], settings: Settings, path: pathlib.Path) -> list[Record]:
    """Measures the cases of these levels that `settings.only` matches."""
    cases = [case for name in names for case in levels.CASES[name](settings)]
    chosen = [case for case in cases if re.search(settings.only, f"{case.level}/{case.name}")]
    return measure(chosen, settings, path)


def measure(cases: Sequence[Case], settings: Settings, path: pathlib.Path) -> list[Record]:
    """Prints each case's table, and merges its record into `path`, as soon as it is known."""
    start = time.perf_counter()

    def say(news: str) -> None:
        print(f"[{time.perf_counter() - start:4.0f} s] {news}", flush=True)

    trials = [Trial(case, settings) for case in cases]
    steps = [trial for trial in trials if trial.case.level == "step"]
    with contextlib.ExitStack() as stack:
        for trial in trials:
            stack.callback(trial.close)
        for stage in (Trial.start_pytorch, Trial.wait_for_pytorch, Trial.measure_pytorch_alone):
            for trial in steps:
                stage(trial)

        say(f"compiling {len(trials)} cases")
        jax.device_put(0.0).block_until_ready()  # JAX takes its share before PyTorch can.
        for trial in trials:
            if trial not in steps:
                trial.start_pytorch()
        # The peers lower quickly, and then compile while our kernels are lowered.
        for ours in (False, True):
            for trial in trials:
                trial.lower(ours)
        say("lowered")
        for trial in trials:
            trial.wait()

        for trial in trials:
            say(f"timing {trial.case.level}/{trial.case.name}")
            trial.measure()
            print(tables.text(tables.candidates(_save(trial, settings, path))), flush=True)
    # Last, since a profiler that has been attached may slow later launches.
    for trial in trials:
        if settings.profile or (settings.profile is None and trial.case.level in _PROFILED):
            say(f"profiling {trial.case.level}/{trial.case.name}")
            trial.profile()
            print(tables.text(tables.groups(_save(trial, settings, path))), flush=True)
    say("done")
    return [_record(trial, settings) for trial in trials]


def _record(trial: Trial, settings: Settings) -> Record:
    measured_on = machine.describe()
    measured_on["versions"] |= trial.versions
    return {
        "level": trial.case.level,
        "name": trial.case.name,
        "shape": trial.case.shape,
        "implementation": settings.implementation or "automatic",
        "rounds": settings.rounds,
        "seconds": settings.seconds,
        **measured_on,
        "candidates": trial.entries,
    }


def _save(trial: Trial, settings: Settings, path: pathlib.Path) -> Record:
    record = _record(trial, settings)
    results.merge(path, record)
    return record
