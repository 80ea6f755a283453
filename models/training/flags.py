"""Describes the fields of a record of options, each of which becomes a flag of the command."""

import dataclasses
import math
import typing
from collections.abc import Iterator

from coda_jax.models.data.errors import InputError


@dataclasses.dataclass(frozen=True)
class Flag:
    """The annotation of a field, as in `steps: Annotated[int, Flag("Steps.", minimum=1)] = 9`.

    Attributes:
        help: What `--help` says.
        default: What `--help` gives as the default, where None stands for one that varies.
        minimum: The least value of a number, which must also be finite.
        maximum: The greatest value of a number.
        needs: The name of another field of the record, without which this one has no effect.
    """

    help: str
    default: str | None = None
    minimum: float | None = None
    maximum: int | None = None
    needs: str | None = None


def flag(name: str) -> str:
    """How the field `name` is spelled on the command line."""
    return "--" + name.replace("_", "-")


def described_fields(record: type) -> Iterator[tuple[dataclasses.Field, type, Flag]]:
    """Each field of a record, with its type and its `Flag`."""
    hints = typing.get_type_hints(record, include_extras=True)
    for field in dataclasses.fields(record):
        kind, description = typing.get_args(hints[field.name])
        yield field, kind, description


def check_flags(options: object) -> None:
    """Raises `InputError` if a field of `options` breaks the limits of its `Flag`."""

    def is_given(name: str) -> bool:
        value = getattr(options, name)
        return value is not None and value is not False

    for field, _, limits in described_fields(type(options)):
        if not is_given(field.name):
            continue
        name, value = flag(field.name), getattr(options, field.name)
        if limits.minimum is not None and not limits.minimum <= value < math.inf:
            raise InputError(f"{name} must be at least {limits.minimum} and finite: {value}.")
        if limits.maximum is not None and value > limits.maximum:
            raise InputError(f"{name} must be at most {limits.maximum:,}: {value:,}.")
        if limits.needs is not None and not is_given(limits.needs):
            raise InputError(f"{name} needs {flag(limits.needs)}.")
