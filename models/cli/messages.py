"""Shows what a user can put right as a short message and an exit status."""

import contextlib
from collections.abc import Iterator

import jax
import typer

from coda_jax.models.data.errors import InputError
from coda_jax.models.training.loop import Diverged


@contextlib.contextmanager
def errors_as_messages() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except (InputError, OSError, Diverged) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(3 if isinstance(error, Diverged) else 2) from error
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        advice = "--accumulate, --remat, --loss-chunk and --shard-parameters each save memory."
        typer.echo(f"error: {error}\n{advice}", err=True)
        raise typer.Exit(1) from error
