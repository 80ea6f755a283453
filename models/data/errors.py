"""The error that the command shows as a message, without a traceback."""

from pathlib import Path


class InputError(ValueError):
    """A file or an option that the user has to change."""


def error_at(path: Path, line: int, problem: str) -> InputError:
    return InputError(f"{path}, line {line}: {problem}")
