"""Writes the trained model and its tokenizer as a Hugging Face checkpoint."""

import importlib.util
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax

from coda_jax.models.data.errors import InputError
from coda_jax.models.llama import Llama


def check_export(folder: Path, output: Path | None) -> None:
    """Fails before training if the export would fail after it."""
    if importlib.util.find_spec("safetensors") is None:
        raise InputError("--export needs the extra `hf`: pip install 'coda-jax[hf]'.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"--export {folder} exists and is not an empty folder.")
    if output is not None and output.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"--export needs a folder of its own, such as {output / 'model'}.")
    parent = next(parent for parent in folder.resolve().parents if parent.exists())
    try:
        tempfile.TemporaryFile(dir=parent).close()
    except OSError as error:
        raise InputError(f"--export cannot write in {parent}: {error.strerror}.") from error


def export(folder: Path, model: Llama, write_tokenizer: Callable[[Path], None]) -> None:
    """The folder appears whole or not at all. Every process calls this, and the first writes."""
    folder = folder.resolve()
    staging = folder.with_name(f".{folder.name}.coda-jax-partial")
    writes = jax.process_index() == 0
    if writes and staging.exists():
        shutil.rmtree(staging)
    model.save_pretrained(staging)
    if writes:
        write_tokenizer(staging)
        staging.replace(folder)
