"""The folder of a run: its lock and its metrics."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from coda_jax.models.data.errors import InputError

METRICS_VERSION = 1

_MARKER = "coda-jax.lock"
_ENTRIES = ("checkpoints", "metrics.jsonl", "tokens")


@contextlib.contextmanager
def claim(folder: Path, *, lock: bool) -> Iterator[None]:
    """Makes `folder` a run's folder. With `lock`, no second run can use it meanwhile."""
    folder.mkdir(parents=True, exist_ok=True)
    taken = [name for name in _ENTRIES if (folder / name).exists()]
    if taken and not (folder / _MARKER).exists():
        raise InputError(
            f"{folder / taken[0]} exists, but {folder} is not the folder of a run: it has no "
            f"{_MARKER}. Choose another --output."
        )
    with (folder / _MARKER).open("a") as marker:
        try:
            if lock:
                fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another run is using {folder}.") from None
        yield


class MetricsFile:
    """Appends JSON Lines, after dropping those from steps that a resumed run will repeat."""

    def __init__(self, path: Path, after_step: int) -> None:
        self._file = path.open("a+b", buffering=0)
        size = 0
        with path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    if not line.endswith(b"\n") or json.loads(line)["step"] > after_step:
                        break
                except (ValueError, KeyError, TypeError):
                    self.close()
                    raise InputError(
                        f"{path}, line {number}: not a record of metrics. Remove the line."
                    ) from None
                size += len(line)
        self._file.truncate(size)

    def write(self, record: dict[str, Any]) -> None:
        self._file.write(json.dumps({"version": METRICS_VERSION} | record).encode() + b"\n")

    def sync(self) -> None:
        """Puts the lines so far on the disk, so that they are as safe as a checkpoint."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
