"""Drives a PyTorch process, which compiles while JAX does and then takes its turns on the card."""

import contextlib
import json
import os
import pathlib
import select
import subprocess
from collections.abc import Sequence
from typing import Any

from benchmarks.timing import Entry, recording_failure

_PATIENCE_SECONDS = 240
_ENVIRONMENT = {
    "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
    "TORCHINDUCTOR_COMPILE_THREADS": "4",  # Several workers compile at once.
}


class Worker:
    """One workload's process. Requests and replies are lines of JSON."""

    def __init__(
        self, python: str, workload: str, shape: dict[str, Any], peers: Sequence[str]
    ) -> None:
        self._peers = peers
        self._compiled: Entry | None = None
        self._process = subprocess.Popen(
            [python, "-m", "benchmarks.pytorch.worker", json.dumps([workload, shape, peers])],
            cwd=pathlib.Path(__file__).parents[2],
            env=_ENVIRONMENT | dict(os.environ),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def wait(self) -> Entry:
        """Returns when the worker has compiled and let go of its tensors, or has failed."""
        if self._compiled is None:
            self._compiled = {"status": "ok"}
            with recording_failure(self._compiled):
                self._compiled |= self._reply()
        return self._compiled

    def check(self) -> tuple[dict[str, Entry], dict[str, str]]:
        """Runs each candidate once. Returns their entries, and the libraries' versions."""
        outcome = self.wait()
        if outcome["status"] == "ok":
            with recording_failure(outcome):
                reply = self._ask("check")
                return reply["entries"], reply["versions"]
        return {self._peers[0]: {"peer": self._peers[0], **outcome}}, {}

    def burst(self, name: str, calls: int) -> float:
        return self._ask("burst", name, calls)["seconds"]

    def close(self) -> None:
        """Returns when the process has ended, so that its memory on the card is free."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=10)
        self._process.kill()
        self._process.wait()

    def _ask(self, *request: Any) -> Any:
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return self._reply()

    def _reply(self) -> Any:
        replies = self._process.stdout
        assert replies is not None
        if not select.select([replies], [], [], _PATIENCE_SECONDS)[0]:
            self._process.kill()
            raise TimeoutError(f"PyTorch gave no answer in {_PATIENCE_SECONDS} s")
        if not (line := replies.readline()):
            raise RuntimeError(f"PyTorch's process ended with status {self._process.wait()}")
        if (reply := json.loads(line)).get("status") == "failed":
            raise RuntimeError(reply["message"])
        return reply
