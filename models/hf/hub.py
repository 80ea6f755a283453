"""Finds a model's files, in a folder or on Hugging Face's hub."""

import fnmatch
import functools
import importlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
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
    client = optional("huggingface_hub")
    try:
        names = client.list_repo_files(folder_or_hub_id, revision=revision)
    except Exception as error:  # Each release of the client has its own network errors.
        if cached := _cached(client, folder_or_hub_id, revision):
            return cached
        raise OSError(
            f"{folder_or_hub_id} is not a folder, and downloading it from the hub failed: {error}"
        ) from error
    wanted = [name for name in names if any(fnmatch.fnmatchcase(name, file) for file in files)]
    if not wanted:
        raise FileNotFoundError(f"{folder_or_hub_id} on the hub has none of {', '.join(files)}")
    download = functools.partial(client.hf_hub_download, folder_or_hub_id)
    try:
        # The first file fixes the commit, which is the name of its snapshot's folder.
        snapshot = Path(download(wanted[0], revision=revision)).parents[wanted[0].count("/")]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(functools.partial(download, revision=snapshot.name), wanted[1:]))
    except Exception as error:
        raise OSError(f"downloading {folder_or_hub_id} from the hub failed: {error}") from error
    return snapshot


def _cached(client: ModuleType, hub_id: str, revision: str | None) -> Path | None:
    """The model's folder in the hub's cache. It may lack files, and a reader names any it needs."""
    try:
        return Path(client.snapshot_download(hub_id, revision=revision, local_files_only=True))
    except OSError as error:
        incomplete = getattr(error, "snapshot_path", None)
        return None if incomplete is None else Path(incomplete)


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
