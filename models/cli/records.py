"""Gives a Typer command one flag for each field of a record of options."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from coda_jax.models.training.flags import all_fields, from_flags

type Command = Callable[..., None]


def takes_flags[Options](record: type[Options]) -> Callable[[Callable[[Options], None]], Command]:
    """Turns a function of a `record` into a function of its flags, in a form that Typer reads."""
    parameters = []
    for group, field, kind, description in all_fields(record):
        option = typer.Option(
            help=description.help,
            show_default=description.default or kind is not bool,
            rich_help_panel=group and group.capitalize(),
        )
        required = field.default is dataclasses.MISSING
        parameters.append(
            inspect.Parameter(
                field.name,
                inspect.Parameter.KEYWORD_ONLY,
                default=inspect.Parameter.empty if required else field.default,
                annotation=Annotated[kind, option],
            )
        )

    def decorate(function: Callable[[Options], None]) -> Command:
        def command(**values: Any) -> None:
            function(from_flags(record, values))

        command.__name__, command.__doc__ = function.__name__, function.__doc__
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return command

    return decorate
