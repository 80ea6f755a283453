"""Describes the fields of a record of options, each of which becomes a flag of the command."""

import dataclasses
import math
import typing
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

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
        excludes: The name of another field of the record, which says the same in another way.
    """

    help: str
    default: str | None = None
    minimum: float | None = None
    maximum: int | None = None
    needs: str | None = None
    excludes: str | None = None


def flag(name: str) -> str:
    """How the field `name` is spelled on the command line."""
    return "--" + name.replace("_", "-")


class Described(NamedTuple):
    """A field that is a flag. `group` names the field of the outer record that holds it, if any."""

    group: str | None
    field: dataclasses.Field
    kind: type
    flag: Flag


def all_fields(record: type, group: str | None = None) -> Iterator[Described]:
    """The flags of a record, and of the records that are its fields."""
    hints = typing.get_type_hints(record, include_extras=True)
    for field in dataclasses.fields(record):
        if dataclasses.is_dataclass(hints[field.name]):
            yield from all_fields(hints[field.name], field.name)
        else:
            yield Described(group, field, *typing.get_args(hints[field.name]))


def from_flags[Options](record: type[Options], values: Mapping[str, object]) -> Options:
    """Builds a record, and the records in it, from the values of flags by their fields' names."""
    groups = {described.field.name: described.group for described in all_fields(record)}
    given: dict[str | None, dict[str, object]] = {group: {} for group in groups.values()}
    for name, value in values.items():
        given[groups[name]][name] = value
    hints = typing.get_type_hints(record)
    inner = {group: hints[group](**fields) for group, fields in given.items() if group}
    return record(**given.get(None, {}), **inner)


def flag_values(options: object) -> dict[str, Any]:
    """The inverse of `from_flags`."""
    return {
        field.name: getattr(getattr(options, group) if group else options, field.name)
        for group, field, _, _ in all_fields(type(options))
    }


def check_flags(options: object) -> None:
    """Raises `InputError` if a field of `options` breaks the limits of its `Flag`."""
    values = flag_values(options)

    def is_given(name: str) -> bool:
        return values[name] is not None and values[name] is not False

    for _, field, _, limits in all_fields(type(options)):
        if not is_given(field.name):
            continue
        name, value = flag(field.name), values[field.name]
        if limits.minimum is not None and not limits.minimum <= value < math.inf:
            raise InputError(f"{name} must be at least {limits.minimum} and finite: {value}.")
        if limits.maximum is not None and value > limits.maximum:
            raise InputError(f"{name} must be at most {limits.maximum:,}: {value:,}.")
        if limits.needs is not None and not is_given(limits.needs):
            raise InputError(f"{name} needs {flag(limits.needs)}.")
        if limits.excludes is not None and is_given(limits.excludes):
            raise InputError(f"Give {name} or {flag(limits.excludes)}, not both.")


class Checked:
    """The base of a record whose flags are checked when it is made."""

    def __post_init__(self) -> None:
        check_flags(self)
