"""Finds a model's files, in a folder or on Hugging Face's hub."""

import importlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

type Json = dict[str, Any]

TOKENIZER_FILES = (
    *("config.json", "generation_config.json", "tokenizer*", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "merges.txt"),
    *("chat_template.*", "additional_chat_templates/*.jinja"),
)
CHECKPOINT_FILES = (
    *TOKENIZER_FILES,
    *("model*.safetensors", "model.safetensors.index.json"),
    *("adapter_config.json", "adapter_model.safetensors"),
)


def resolve(
    folder_or_hub_id: str | os.PathLike[str],
    files: Sequence[str] = CHECKPOINT_FILES,
    *,
    revision: str | None = None,
) -> Path:
    """The folder of a checkpoint. A hub id that names no folder is downloaded first.

    Args:
        folder_or_hub_id: A folder, or a string such as "owner/name".
        files: Patterns for the files to download. Offline, the folder has those that are cached.
        revision: The branch, tag or commit on the hub; by default the main branch.
    """
    folder = Path(folder_or_hub_id).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists():
        raise NotADirectoryError(f"{folder} is a file: expected the folder that holds it")
    hub_id = r"\w[\w.-]*/\w[\w.-]*"
    if not isinstance(folder_or_hub_id, str) or not re.fullmatch(hub_id, folder_or_hub_id):
        raise FileNotFoundError(f"{folder} is neither a folder nor a hub id such as 'owner/name'")
    download = optional("huggingface_hub").snapshot_download
    try:
        return Path(download(folder_or_hub_id, allow_patterns=list(files), revision=revision))
    except Exception as error:  # Each release of the client has its own network errors.
        # Offline, the cache may lack files that nobody will open. A reader names any that it needs.
        if cached := getattr(error, "snapshot_path", None):
            return Path(cached)
        raise OSError(
            f"{folder_or_hub_id} is not a folder, and downloading it from the hub failed: {error}"
        ) from error


def optional(module: str) -> ModuleType:
    """Imports a module that the extra `hf` installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"this needs {module.partition('.')[0]}, from the extra `hf`: "
            "pip install 'coda-jax[hf]'"
        ) from error


def read_json(path: Path) -> Json:
    """The JSON object in a checkpoint's file."""
    if not path.is_file():
        raise FileNotFoundError(f"{path.parent} is not a checkpoint: it has no {path.name}")
    try:
        contents = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(contents, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return contents


def write_json(path: Path, contents: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(contents, indent=2, sort_keys=True) + "\n", encoding="utf-8")
