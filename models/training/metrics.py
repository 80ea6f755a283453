"""The metrics of a run, as JSON Lines and as TensorBoard's events."""

import contextlib
import importlib.util
import json
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from coda_jax.models.data.errors import InputError

METRICS_VERSION = 1


def has_tensorboard() -> bool:
    return importlib.util.find_spec("tensorboard") is not None


class MetricsLog:
    """Writes into the folder of a run, after dropping the records from `first_step` on."""

    def __init__(self, run: Path, first_step: int) -> None:
        _drop_records(run / "metrics.jsonl", first_step)
        self._lines = _File(run / "metrics.jsonl")
        self._events = _Events(run / "tensorboard", first_step) if has_tensorboard() else None

    def write(self, step: int, values: Mapping[str, float]) -> None:
        record = {"version": METRICS_VERSION, "step": step, **values}
        self._lines.write(json.dumps(record).encode() + b"\n")
        if self._events is not None:
            self._events.write(step, values)

    def sync(self) -> None:
        """Puts the lines so far on the disk, so that they are as safe as a checkpoint."""
        self._lines.sync()

    def close(self) -> None:
        self._lines.close()
        if self._events is not None:
            self._events.file.close()


def _drop_records(path: Path, first_step: int) -> None:
    with path.open("a+b") as lines:
        lines.seek(0)
        size = 0
        for number, line in enumerate(lines, 1):
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] >= first_step:
                    break
            except (ValueError, KeyError, TypeError):
                raise InputError(
                    f"{path}, line {number}: not a record of metrics. Remove the line."
                ) from None
            size += len(line)
        lines.truncate(size)


class _File:
    """Appends at once, and names itself when that fails."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("ab")

    def write(self, data: bytes) -> None:
        with self._named():
            self._file.write(data)
            self._file.flush()

    def sync(self) -> None:
        with self._named():
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with contextlib.suppress(OSError):  # It would only repeat the failure of a write.
            self._file.close()

    @contextlib.contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(f"{self._file.name} cannot be written: {error.strerror}") from error


class _Events:
    """TensorBoard's own writer is not used, since its thread would hide a failed write."""

    def __init__(self, folder: Path, first_step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder.mkdir(exist_ok=True)
        self.file = _File(folder / f"events.out.tfevents.{time.time():.6f}.coda-jax")
        writer = RecordWriter(self.file)
        self._add = lambda **fields: writer.write(
            Event(wall_time=time.time(), **fields).SerializeToString()
        )
        self._add(file_version="brain.Event:2")
        # Tells TensorBoard to drop what earlier files hold from this step on.
        self._add(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def write(self, step: int, values: Mapping[str, float]) -> None:
        scalars = [{"tag": name, "simple_value": value} for name, value in values.items()]
        self._add(step=step, summary={"value": scalars})
