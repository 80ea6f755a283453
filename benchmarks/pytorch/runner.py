"""Compiles, checks and times one workload's PyTorch candidates."""

import contextlib
import gc
import importlib.metadata
import importlib.util
import math
import time
from collections.abc import Sequence
from typing import Any

import torch

from benchmarks.pytorch import kernels, layer, loss, step
from benchmarks.pytorch.common import ON_GPU, Workload
from benchmarks.timing import Entry, recording_failure, seconds_per_call

_WORKLOADS: dict[str, Any] = {
    "swiglu pullback": kernels.swiglu_pullback,
    "norm pullback": kernels.norm_pullback,
    "layer": layer.workload,
    "loss": loss.workload,
    "step": step.workload,
}


class Runner:
    def __init__(self, workload: str, shape: dict[str, Any], peers: Sequence[str]) -> None:
        self._build, self._shape, self._peers = _WORKLOADS[workload], shape, peers
        self._entries: dict[str, Entry] = {}
        self._workload: Workload

    def compile(self) -> None:
        """Fills the compilers' caches. What fails here is tried again, and reported, by `check`."""
        # Layers share their code, and one leaves room for the processes that compile alongside.
        shape = self._shape | ({"layers": 1} if "layers" in self._shape else {})
        with recording_failure({}):
            self._workload = self._build(**shape)
            for name in self._runnable():
                with recording_failure({}):
                    start = time.perf_counter()
                    self._run(name, 1)
                    self._entries[name]["compile_seconds"] = time.perf_counter() - start
            del self._workload
        _release()

    def check(self) -> dict[str, Any]:
        self._workload = self._build(**self._shape)
        expected = self._workload.eager()
        _release()
        for name in self._runnable():
            with recording_failure(entry := self._entries[name]):
                entry["error"] = _relative_error(self._run(name, 1), expected)
                if ON_GPU:
                    entry["temporary_bytes"] = self._temporary_bytes(name)
        versions = {"torch": str(torch.__version__)}
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions["liger-kernel"] = importlib.metadata.version("liger-kernel")
        return {"entries": self._entries, "versions": versions}

    def burst(self, name: str, calls: int) -> dict[str, float]:
        return {"seconds": seconds_per_call(lambda count: self._run(name, count), calls)}

    def _runnable(self) -> list[str]:
        for name in self._workload.candidates:
            if (peer := name.split()[0]) in self._peers:
                entry = self._entries.setdefault(name, {"peer": peer, "status": "ok"})
                if peer == "liger" and not (ON_GPU and importlib.util.find_spec("liger_kernel")):
                    entry.update(status="skipped", message="needs liger-kernel and a GPU")
        return [name for name, entry in self._entries.items() if entry["status"] == "ok"]

    def _run(self, name: str, calls: int) -> Sequence[torch.Tensor]:
        for _ in range(calls - 1):
            self._workload.candidates[name]()
        results = self._workload.candidates[name]()
        if ON_GPU:
            torch.cuda.synchronize()
        return results

    def _temporary_bytes(self, name: str) -> int:
        """A call's peak beyond its arguments and results, which is what XLA calls temporary."""
        torch.cuda.reset_peak_memory_stats()
        _results = self._run(name, 1)
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


def _release() -> None:
    gc.collect()
    torch.cuda.empty_cache()


@torch.no_grad()
def _relative_error(found: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> float:
    pairs = zip(found, expected, strict=True)
    errors = [float((a.float() - b.float()).norm() / b.float().norm()) for a, b in pairs]
    return math.nan if any(map(math.isnan, errors)) else max(errors)
