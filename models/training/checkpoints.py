"""Orbax checkpoints of a run.

Each is a folder named after its step, with two items. `run` is JSON: the format's version and a
`RunRecord`. `state` holds `params` and the optimizer's moments, each a dict from the name of a
trained parameter to an array. Nothing in it depends on the devices or on the layout of Optax's
state.
"""

import contextlib
import dataclasses
import json
import os
import re
import shutil
import textwrap
from collections.abc import Iterator
from concurrent import futures
from pathlib import Path
from typing import Self

import jax
import orbax.checkpoint as ocp

from coda_jax.models.data.errors import InputError
from coda_jax.models.training import processes
from coda_jax.models.training.settings import RunRecord, from_version_1

FORMAT_VERSION = 2

type Arrays = dict[str, dict[str, jax.Array]]

# What Orbax puts in the name of a checkpoint that it is still writing.
_UNFINISHED = ".orbax-checkpoint-tmp"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A saved step. Reading it changes nothing, so its run may be active."""

    folder: Path
    step: int
    record: RunRecord

    @classmethod
    def latest(cls, run: Path) -> Self | None:
        """The last whole checkpoint in the folder of a run."""
        step = latest_step(run)
        return None if step is None else cls.at(run / "checkpoints" / str(step))

    @classmethod
    def at(cls, folder: Path) -> Self:
        """The checkpoint in `checkpoints/STEP`."""
        folder = folder.absolute()
        step = int(folder.name)
        with _reading(folder):
            stored = json.loads((folder / "run" / "metadata").read_bytes())
            version = stored.pop("version")
            if version == 1:
                return cls(folder, step, from_version_1(stored["settings"]))
            if version == FORMAT_VERSION:
                return cls(folder, step, RunRecord(**stored))
        raise InputError(
            f"{folder} has format version {version}, and this release of coda-jax reads versions "
            f"up to {FORMAT_VERSION}. Upgrade coda-jax."
        )

    def read(self, like: Arrays) -> Arrays:
        """The groups of arrays in `like`, with the shapes and the shardings that it describes."""
        how = ocp.checkpoint_utils.construct_restore_args(like)
        wanted = ocp.args.PyTreeRestore(like, restore_args=how, partial_restore=True)
        with _reading(self.folder), ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as reader:
            return reader.restore(self.folder, ocp.args.Composite(state=wanted))["state"]


def latest_step(run: Path) -> int | None:
    return max(_steps(run / "checkpoints"), default=None)


class Saver:
    """Saves in the background. A checkpoint appears whole or not at all, before old ones go."""

    def __init__(self, run: Path, record: RunRecord, keep: int) -> None:
        self._folder, self._keep = run.absolute() / "checkpoints", keep
        self._run_item = ocp.args.JsonSave({"version": FORMAT_VERSION} | vars(record))
        self._writer = ocp.AsyncCheckpointer(
            ocp.CompositeCheckpointHandler(),
            async_options=ocp.AsyncOptions(timeout_secs=processes.PATIENCE_SECONDS),
            # The default writes on a thread of its own, which outlives a failed save.
            checkpoint_metadata_store=ocp.metadata.metadata_store(
                enable_write=True, blocking_write=True
            ),
        )
        self._watcher = futures.ThreadPoolExecutor(1)
        self._pending = self._watcher.submit(self._remove_unfinished)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Lets the last save end, also when the run fails. The first failure is the one raised."""
        try:
            if kind is None:
                self.wait()
            elif jax.process_count() == 1 or issubclass(kind, ArithmeticError | OSError):
                # Only those errors stop every process, and waiting needs them all.
                with contextlib.suppress(OSError):
                    self.wait()
        finally:
            self._watcher.shutdown(wait=False)

    def save(self, step: int, arrays: Arrays) -> None:
        """Returns once `arrays` are copied from the devices. Every process calls this."""
        self.wait()
        items = ocp.args.Composite(run=self._run_item, state=ocp.args.StandardSave(arrays))
        with processes.together(), self._writing():
            self._writer.save(self._folder / str(step), items, force=True)
        self._pending = self._watcher.submit(self._finish)

    def check(self) -> None:
        """Raises `OSError` if this process's part of a save has failed. It does not wait."""
        if self._pending.done():
            with self._writing():
                self._pending.result()

    def wait(self) -> None:
        """Waits until the last save is whole, or has failed anywhere. Every process calls this."""
        finished = False
        while not finished:
            finished = processes.everyone(bool(futures.wait([self._pending], timeout=1).done))
            with processes.together():
                self.check()

    def _finish(self) -> None:
        try:
            self._writer.wait_until_finished()
            for step in sorted(_steps(self._folder))[: -self._keep] if processes.is_first() else ():
                # Renamed first, so that a folder with a step's name is always whole.
                (self._folder / str(step)).rename(self._folder / f"{step}{_UNFINISHED}")
        finally:
            # After a failed write, TensorStore's others go on, and may make the folder again.
            # Nothing can wait for them, so the next run removes what they leave.
            self._remove_unfinished()

    def _remove_unfinished(self) -> None:
        for folder in self._folder.glob(f"*{_UNFINISHED}*") if processes.is_first() else ():
            shutil.rmtree(folder, ignore_errors=True)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except jax.errors.JaxRuntimeError:
            raise
        except Exception as error:  # TensorStore reports a full disk as a ValueError.
            raise OSError(
                f"A checkpoint cannot be written in {self._folder}: {_cause(error)}"
            ) from error


def _steps(folder: Path) -> list[int]:
    return [int(path.name) for path in folder.glob("[0-9]*/") if path.name.isdecimal()]


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError:
        raise
    except Exception as error:  # Orbax raises plain `Exception` for a damaged array.
        raise InputError(
            f"The checkpoint {folder} cannot be read: {_cause(error)}\n"
            "Move it away to resume from the one before it."
        ) from error


def _cause(error: BaseException) -> str:
    """One line of an error. Those of TensorStore run to thousands of characters."""
    text = str(error.__cause__ or error)
    if code := re.search(r"os_error_code='(\d+)'", text):
        return os.strerror(int(code[1]))
    return textwrap.shorten(text.partition(" [source locations")[0], 300) or type(error).__name__
