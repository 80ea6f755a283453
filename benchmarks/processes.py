"""Gives levels a fresh process. JAX's share of the card is fixed when a process first uses it."""

import importlib
import multiprocessing
import os
import pathlib
import tempfile
import traceback
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmarks import results, tables
from benchmarks.settings import Settings

_WHOLE_CARD, _BESIDE_PYTORCH = 0.94, 0.5


def run(levels: Sequence[str], settings: Settings, path: pathlib.Path) -> bool:
    """Runs `levels`. Returns whether there were cases, and every candidate ran and was right."""
    records, is_complete = [], True
    shared = [level for level in levels if level not in ("step", "compile")]
    groups = [shared, *([level] for level in ("step", "compile") if level in levels)]
    for group in filter(None, groups):
        try:
            if group == ["compile"]:
                records.append(_time_builds(settings, path))
            else:
                share = _WHOLE_CARD if group == ["step"] else _BESIDE_PYTORCH
                records += _in_new_process(share, "suite", "run", group, settings, path)
        except Exception:
            traceback.print_exc()
            is_complete = False
    if is_complete and not records:
        print(f"no case of {', '.join(levels)} matches {settings.only!r}")
    return is_complete and bool(records) and all(map(results.is_sound, records))


def _time_builds(settings: Settings, path: pathlib.Path) -> results.Record:
    entries = {}
    with tempfile.TemporaryDirectory() as cache:
        for name in ("coda cold", "coda cached", "jax cold"):
            entries[name], record = _in_new_process(
                _WHOLE_CARD, "compile_time", "measure", settings, name.split()[0], cache
            )
            results.merge(path, record := record | {"candidates": entries})
    print(f"compile/{record['name']}\n{tables.text(tables.candidates(record))}", flush=True)
    return record


def _in_new_process(share: float, module: str, function: str, *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_call, share, module, function, *args).result()


def _call(share: float, module: str, function: str, *args: Any) -> Any:
    # One arena, taken at once: a step's temporaries are a single buffer of tens of GiB.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(share))
    return getattr(importlib.import_module(f"benchmarks.{module}"), function)(*args)
