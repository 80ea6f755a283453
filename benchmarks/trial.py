"""Takes one case from source to numbers: compile, check, time and profile."""

import functools
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks import breakdown, timing
from benchmarks.case import Case
from benchmarks.programs import Builder, Executable, Program
from benchmarks.pytorch.client import Worker
from benchmarks.settings import Settings
from benchmarks.timing import Burst, Entry, recording_failure


class Trial:
    """A case under way. `entries` holds all that is known of each candidate so far.

    An entry's status is `"ok"`, `"wrong"` if its results are, `"failed"` if it raised, or
    `"skipped"` if it is not installed. A wrong candidate is timed, but no table shows its time.
    Its `compile_seconds` pass while other programs compile; the level `compile` times one alone.
    """

    def __init__(self, case: Case, settings: Settings) -> None:
        self.case, self._settings = case, settings
        wanted = ("coda", "jax", *settings.peers)
        self._candidates = {each.name: each for each in case.candidates if each.peer in wanted}
        self.entries: dict[str, Entry] = {
            name: {"peer": each.peer, "status": "ok"} for name, each in self._candidates.items()
        }
        self.versions: dict[str, str] = {}
        self._pool = ThreadPoolExecutor(case.compilers)
        self._programs: dict[str, Program] = {}
        self._comparisons: dict[str, Executable] = {}
        self._worker: Worker | None = None

    @functools.cached_property
    def _builder(self) -> Builder:
        return Builder(self.case, self._pool)

    def start_pytorch(self) -> None:
        peers = [peer for peer in self._settings.peers if peer in ("torch", "liger")]
        if self.case.workload and peers:
            python = self._settings.torch_python
            self._worker = Worker(python, self.case.workload, self.case.shape, peers)

    def lower(self, ours: bool) -> None:
        """Lowers our candidates or the others, and starts to compile them."""
        for name, candidate in self._candidates.items():
            if (candidate.peer == "coda") != ours:
                continue
            with recording_failure(self.entries[name]):
                program = self._programs[name] = self._builder.program(candidate)
                if reference := self._programs.get(candidate.against or ""):
                    self._comparisons[name] = self._builder.comparison(program, reference)

    def wait_for_pytorch(self) -> None:
        if self._worker:
            self._worker.wait()

    def wait(self) -> None:
        """Returns when nothing of this case is compiling."""
        self._pool.shutdown()
        self.wait_for_pytorch()

    def measure_pytorch_alone(self) -> None:
        """For work that leaves no room on the card for JAX's memory."""
        bursts = self._pytorch_bursts()
        timing.interleave(bursts, self.entries, self._settings.seconds, self._settings.rounds)
        for name in bursts:
            self.entries[name]["note"] = "timed alone, before JAX took the card's memory"
            print(f"{self.case.level}/{self.case.name}, {name}: {self.entries[name].get('ms')} ms")
        self.close()

    def measure(self) -> None:
        bursts = self._jax_bursts() | self._pytorch_bursts()
        timing.interleave(bursts, self.entries, self._settings.seconds, self._settings.rounds)
        self.close()

    def profile(self) -> None:
        """Adds a breakdown by kernel for us and for plain JAX."""
        for name, program in self._programs.items():
            entry = self.entries[name]
            if entry["peer"] in ("coda", "jax") and entry["status"] != "failed":
                failure: Entry = {}
                with recording_failure(failure):
                    inputs = self._builder.inputs.compiled()
                    seconds = timing.settling_seconds(self._settings.seconds)
                    calls = max(1, math.ceil(1e3 * seconds / entry["ms"]))
                    entry["breakdown"] = breakdown.profile(program.start(inputs), calls)
                if failure:
                    entry["note"] = f"no profile: {failure['message']}"

    def close(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None

    def _jax_bursts(self) -> dict[str, Burst]:
        """Runs each program once and checks it. References come first, as they were lowered."""
        inputs = functools.cache(lambda: self._builder.inputs.compiled())
        references = {candidate.against for candidate in self._candidates.values()}
        expected: dict[str | None, Any] = {}

        def check(name: str) -> None:
            entry, against = self.entries[name], self._candidates[name].against
            entry.update(self._programs[name].facts())
            found = self._programs[name].result(inputs())
            if name in references:
                expected[name] = found
            if against in expected:
                error = float(self._comparisons[name].compiled(found, expected[against]))
                self._judge(entry, error, against)
            elif against:
                entry.update(status="wrong", message=f"not checked, since {against} failed")

        def burst(name: str, calls: int) -> float:
            return timing.seconds_per_call(self._programs[name].start(inputs()), calls)

        bursts: dict[str, Burst] = {}
        for name in self._programs:
            if self.entries[name]["status"] != "failed":
                with recording_failure(self.entries[name]):
                    check(name)
                    bursts[name] = functools.partial(burst, name)
        expected.clear()
        return bursts

    def _pytorch_bursts(self) -> dict[str, Burst]:
        if not self._worker:
            return {}
        entries, self.versions = self._worker.check()
        self.entries |= entries
        ready = [name for name, entry in entries.items() if entry["status"] == "ok"]
        for name in ready:
            self._judge(entries[name], entries[name]["error"], "eager PyTorch")
        return {name: functools.partial(self._worker.burst, name) for name in ready}

    def _judge(self, entry: Entry, error: float, against: str | None) -> None:
        entry.update(error=error if math.isfinite(error) else None, against=against)
        if not error <= self.case.tolerance:
            entry.update(status="wrong", message=f"relative error {error:.1e} against {against}")
