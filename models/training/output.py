"""The folder of a run, and its lock."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

from coda_jax.models.data.errors import InputError

_MARKER = "coda-jax.lock"
ENTRIES = ("checkpoints", "metrics.jsonl", "tokens")


@contextlib.contextmanager
def claim(folder: Path, *, lock: bool) -> Iterator[None]:
    """Makes `folder` a run's folder. With `lock`, no second run can use it meanwhile."""
    folder.mkdir(parents=True, exist_ok=True)
    taken = [name for name in ENTRIES if (folder / name).exists()]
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


def is_run(folder: Path) -> bool:
    return (folder / _MARKER).is_file()


def is_checkpoint(folder: Path) -> bool:
    """Whether `folder` is `checkpoints/STEP` of a run."""
    folder = folder.absolute()
    return folder.name.isdecimal() and folder.is_dir() and is_run(folder.parent.parent)
