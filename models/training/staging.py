"""Puts an export's files in place: whole or not at all, and over nothing but the run's own.

An export holds `coda-jax-export.json`, with the format's `version`, the name of its `run`, the
`contents` (the step and the dtype) and its `files`. That is how a rerun knows the folder.
"""

import contextlib
import dataclasses
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from coda_jax.models.data.errors import InputError
from coda_jax.models.training import memory, processes

FORMAT_VERSION = 1

_MANIFEST = "coda-jax-export.json"
_PARTIAL = ".coda-jax-partial"
# A folder loads only if it has one of these, so they leave first and arrive last.
_CONFIGS = ("config.json", "adapter_config.json")


@dataclasses.dataclass(frozen=True)
class Destination:
    """The `folder` that `flag` names."""

    flag: str
    folder: Path

    def is_foreign(self) -> bool:
        """Whether it is a file, or holds files that are not known as an export."""
        if not self.folder.is_dir():
            return self.folder.exists()
        # The root of a new file system has a lost+found.
        names = {path.name for path in self.folder.iterdir()} - {_PARTIAL, "lost+found"}
        return bool(names) and not self._manifest()

    def refusal(self) -> InputError:
        return InputError(
            f"{self.flag} {self.folder} is not an empty folder or an export of this run."
        )

    def check_owner(self, run: str) -> None:
        if self.is_foreign() or self._manifest().get("run", run) != run:
            raise self.refusal()

    def check_room(self, needed: int) -> None:
        """Fails before training if `needed` bytes could not be written after it."""
        folder = self.folder.resolve()
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        try:
            tempfile.TemporaryFile(dir=nearest).close()
        except OSError as error:
            raise InputError(f"{self.flag} cannot write in {nearest}: {error.strerror}.") from error
        # What a killed export left is removed first.
        left = sum(path.stat().st_size for path in self._staging().rglob("*"))
        if (free := shutil.disk_usage(nearest).free + left) < needed:
            wanted, room = memory.size(needed), memory.size(free)
            raise InputError(f"{self.flag} needs {wanted}, and {nearest} has {room} free.")

    def holds(self, contents: str) -> bool:
        """Whether an export with these `contents` is there, with all its files."""
        manifest = self._manifest()
        return manifest.get("contents") == contents and all(
            (self.folder / name).exists() for name in manifest["files"]
        )

    def adopt(self, run: str, contents: str, files: list[Path]) -> None:
        """Marks `files`, which a release that wrote no manifest exported, as the run's."""
        _write_manifest(self.folder, run, contents, files)

    @contextlib.contextmanager
    def staged(self, run: str, contents: str) -> Iterator[Path]:
        """Yields the folder to write into. Every process calls this, and the first one writes."""
        staging, writes = self._staging(), processes.is_first()
        try:
            with processes.together(), self._named():
                if writes:
                    shutil.rmtree(staging, ignore_errors=True)
                    staging.mkdir(parents=True)
            with processes.together(slow=True), self._named():
                yield staging
                if writes:
                    _write_manifest(staging, run, contents, list(staging.iterdir()))
                    self._publish(staging)
        finally:
            if writes:
                shutil.rmtree(staging, ignore_errors=True)

    def _staging(self) -> Path:
        """Inside a folder that exists: it may be a mount point, which no rename replaces."""
        folder = self.folder.resolve()
        return (
            folder / _PARTIAL if folder.exists() else folder.with_name(f".{folder.name}{_PARTIAL}")
        )

    def _publish(self, staging: Path) -> None:
        folder = self.folder.resolve()
        if staging.parent != folder:
            staging.replace(folder)
            return
        old = self._manifest().get("files", [])
        for path in sorted(folder.iterdir(), key=lambda path: path.name not in _CONFIGS):
            if path.name in old:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        (staging / _MANIFEST).replace(folder / _MANIFEST)
        for path in sorted(staging.iterdir(), key=lambda path: path.name in _CONFIGS):
            path.replace(folder / path.name)

    def _manifest(self) -> dict[str, Any]:
        """Empty if the folder has none that this release reads."""
        try:
            manifest = json.loads((self.folder / _MANIFEST).read_bytes())
            return manifest if manifest["version"] == FORMAT_VERSION else {}
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return {}

    @contextlib.contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # Such as a weight too large for its dtype.
            raise OSError(f"{self.flag} {self.folder} cannot be written: {error}") from error


def _write_manifest(folder: Path, run: str, contents: str, files: list[Path]) -> None:
    names = sorted(path.name for path in files)
    manifest = {"version": FORMAT_VERSION, "run": run, "contents": contents, "files": names}
    (folder / _MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
