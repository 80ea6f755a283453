"""Describes the public names and flags. At a release, keep its output beside this file:

python -m tests.surface.record > tests/surface/VERSION.json
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import pkgutil
import re

import typer

PACKAGES = ("coda_jax", "coda_jax.loss", "coda_jax.models", "coda_jax.models.training")
NAMED_IN_DOCS = {
    "coda_jax.models.cli": ["main"],
    "coda_jax.models.presets": ["PRESETS"],
    "coda_jax.models.pretrained": ["resolve"],
    "coda_jax.models.reference": ["block", "fuse", "fuse_block", "logits", "loss"],
}
SCRIPTS = ("benchmarks.__main__", "benchmarks.report")


def parameters(fn):
    """Each parameter's name, kind and default."""

    def default(value):
        if value is inspect.Parameter.empty:
            return None
        return getattr(value, "__name__", None) or repr(value)

    found = inspect.signature(fn).parameters.values()
    return [[each.name, each.kind.name, default(each.default)] for each in found]


def describe(thing):
    """A function's parameters, a table's keys, or a class's constructor, fields and methods."""
    if isinstance(thing, dict):
        return {"members": {key: {} for key in thing}}
    if not inspect.isclass(thing):
        return {"parameters": parameters(thing)} if inspect.isroutine(thing) else {}
    ours = [base for base in thing.__mro__ if base.__module__.startswith("coda_jax")]
    names = {name for base in ours for name in vars(base)}
    if dataclasses.is_dataclass(thing):
        names |= {field.name for field in dataclasses.fields(thing)}
    public = [name for name in names if name[0] != "_" or name in ("__init__", "__call__")]
    members = {name: describe(getattr(thing, name, None)) for name in sorted(public)}
    return {"members": members} | ({"parameters": parameters(thing)} if "_fields" in names else {})


def choices(command, option):
    usage, _ = option.get_help_record(typer.Context(command)) or ("", "")
    return re.findall(r"[\w.-]+", usage.split()[-1]) if "|" in usage else []


def command_flags():
    """The flags of each command of `coda-jax`."""
    commands = typer.main.get_command(pkgutil.resolve_name("coda_jax.models.cli:app")).commands
    return {
        f"{name} {flag}": {
            "default": None if option.default is None else str(option.default),
            "choices": choices(command, option),
            "required": option.required,
            "repeats": option.multiple,
            "is_switch": option.is_flag,
        }
        for name, command in commands.items()
        for option in command.params
        for flag in (*option.opts, *option.secondary_opts)
    }


def script_flags(module):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        importlib.import_module(module).main(["--help"])
    return sorted(set(re.findall(r"--[a-z][a-z0-9-]*", text.getvalue())))


def benchmark_choices():
    settings = importlib.import_module("benchmarks.settings")
    return {name: list(getattr(settings, name)) for name in ("LEVELS", "MODELS", "PEERS")}


def main():
    exported = {name: importlib.import_module(name).__all__ for name in PACKAGES}
    paths = [
        f"{home}:{name}" for home, names in (exported | NAMED_IN_DOCS).items() for name in names
    ]
    surface = {
        "names": {path: describe(pkgutil.resolve_name(path)) for path in paths},
        "command": command_flags(),
        "scripts": {module: script_flags(module) for module in SCRIPTS},
        "benchmark": benchmark_choices(),
    }
    sections = (
        f'"{title}": {{\n'
        + ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in section.items())
        for title, section in surface.items()
    )
    print("{" + "\n},\n".join(sections) + "\n}}")  # One line for each name.


if __name__ == "__main__":
    main()
