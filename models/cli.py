"""The command `coda-jax`."""

import contextlib
import io
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import jax
import typer

from coda_jax.models.data.errors import InputError
from coda_jax.models.data.files import Format
from coda_jax.models.data.rows import Packing
from coda_jax.models.presets import PRESETS
from coda_jax.models.training import run
from coda_jax.models.training.loop import Diverged
from coda_jax.models.training.options import DType, Implementation, Options, Schedule
from coda_jax.models.training.origin import SMALL_PRESETS
from coda_jax.models.tuning import tune_model

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

_MODEL, _DATA, _RECIPE, _DEVICES, _OUTPUT = "Model", "Data", "Recipe", "Devices", "Output"


def _option(panel: str, text: str, default: str | bool = True, *names: str) -> Any:
    return typer.Option(*names, help=text, show_default=default, rich_help_panel=panel)


@app.callback()
def _commands() -> None:
    """Transformer layers as fused GEMM epilogues, for JAX on Hopper GPUs."""


@app.command()
def train(
    model: Annotated[
        str | None,
        _option(
            _MODEL,
            "A checkpoint's folder or hub id to fine-tune. Or, to start from random weights, "
            f"a config.json or a preset: {', '.join(SMALL_PRESETS | PRESETS)}.",
            "tiny on a CPU, else small",
        ),
    ] = None,
    tokenizer: Annotated[
        str | None,
        _option(_MODEL, "A folder, a hub id, or 'bytes'.", "the checkpoint's, else bytes"),
    ] = None,
    data: Annotated[
        list[Path] | None,
        _option(
            _DATA,
            "A text or JSON Lines file, or a folder of them. Can be repeated.",
            "Python's standard library",
        ),
    ] = None,
    data_format: Annotated[
        Format | None, _option(_DATA, "Read every file this way.", "by each file's name")
    ] = None,
    text_field: Annotated[
        str | None, _option(_DATA, "The field of a record that holds its text.", "detected")
    ] = None,
    encoding: Annotated[
        str | None, _option(_DATA, "For files without a byte-order mark.", "utf-8")
    ] = None,
    packing: Annotated[
        Packing,
        _option(
            _DATA,
            "stream fills each row with documents. isolated also stops attention across them. "
            "none starts a row for each document, and pads.",
        ),
    ] = Options.packing,
    eval_data: Annotated[
        list[Path] | None, _option(_DATA, "Files for the held-out loss.", "rows taken from --data")
    ] = None,
    eval_rows: Annotated[
        int | None,
        _option(_DATA, "Held-out rows; 0 for none.", "5% up to 64, or all of --eval-data"),
    ] = None,
    steps: Annotated[
        int | None, _option(_RECIPE, "Optimizer steps.", "600 on a CPU, else 1000")
    ] = None,
    batch_size: Annotated[
        int | None,
        _option(
            _RECIPE, "Rows in a step, over all devices and micro-batches.", "8 on a CPU, else 16"
        ),
    ] = None,
    length: Annotated[
        int | None, _option(_RECIPE, "Tokens in a row.", "128 on a CPU, else 512")
    ] = None,
    learning_rate: Annotated[
        float | None, _option(_RECIPE, "AdamW's peak rate.", "by model; 5e-5 for a checkpoint")
    ] = None,
    warmup_steps: Annotated[
        int | None, _option(_RECIPE, "Steps of linear warm-up.", "10% of the steps, up to 2000")
    ] = None,
    schedule: Annotated[
        Schedule, _option(_RECIPE, "How the rate decays, to a tenth of its peak.")
    ] = Options.schedule,
    weight_decay: Annotated[
        float, _option(_RECIPE, "For matrices, not for norms and biases.")
    ] = Options.weight_decay,
    clip_norm: Annotated[
        float, _option(_RECIPE, "The largest norm of the gradient; 0 for no clipping.")
    ] = Options.clip_norm,
    seed: Annotated[
        int, _option(_RECIPE, "For new weights and the order of the rows.")
    ] = Options.seed,
    dtype: Annotated[
        DType | None,
        _option(_RECIPE, "Of the arithmetic. Weights stay float32.", "float32 on a CPU, else bf16"),
    ] = None,
    implementation: Annotated[
        Implementation | None, _option(_DEVICES, "What runs the GEMMs.", "mosaic where it can run")
    ] = None,
    accumulate: Annotated[
        int, _option(_DEVICES, "Split each step into this many micro-batches.")
    ] = Options.accumulate,
    remat: Annotated[
        bool, _option(_DEVICES, "Recompute each block in the backward pass.", False, "--remat")
    ] = False,
    loss_chunk: Annotated[
        int | None, _option(_DEVICES, "Tokens whose logits a device holds at once.", "all")
    ] = None,
    tuning: Annotated[Path | None, _option(_DEVICES, "A file made by coda-jax tune.")] = None,
    shard_parameters: Annotated[
        bool,
        _option(_DEVICES, "Split the weights and the optimizer.", False, "--shard-parameters"),
    ] = False,
    coordinator: Annotated[
        str | None, _option(_DEVICES, "HOST:PORT of process 0, in a run of several processes.")
    ] = None,
    num_processes: Annotated[int | None, _option(_DEVICES, "How many processes join.")] = None,
    process_id: Annotated[int | None, _option(_DEVICES, "This process, from 0.")] = None,
    output: Annotated[
        Path | None,
        _option(_OUTPUT, "A folder for checkpoints and metrics. A run in it is resumed."),
    ] = None,
    save_every: Annotated[int | None, _option(_OUTPUT, "Steps between checkpoints.", "500")] = None,
    keep: Annotated[int | None, _option(_OUTPUT, "How many checkpoints to keep.", "2")] = None,
    override: Annotated[
        bool,
        _option(
            _OUTPUT,
            "Let a resumed run have other steps or optimizer settings.",
            False,
            "--override",
        ),
    ] = False,
    export: Annotated[
        Path | None,
        _option(_OUTPUT, "A new folder for the result and its tokenizer, for transformers."),
    ] = None,
    log_every: Annotated[
        int | None, _option(_OUTPUT, "Steps between printed lines.", "5% of the steps, up to 100")
    ] = None,
    eval_every: Annotated[
        int | None, _option(_OUTPUT, "Steps between held-out losses.", "steps / 4, from 10 to 500")
    ] = None,
) -> None:
    """Train or fine-tune a Llama. With no options: a small one, on Python's standard library."""
    arguments = dict(locals())
    with _errors_as_messages():
        run.train(Options(**arguments))


@app.command()
def tune(
    model: Annotated[str, typer.Option(help="A preset, a checkpoint, or a config.json.")],
    output: Annotated[Path, typer.Option(help="The tuning file to write, or to add to.")],
    batch_size: Annotated[int, typer.Option(min=1, help="Rows of one device's micro-batch.")] = 8,
    length: Annotated[int, typer.Option(min=1, help="Tokens in a row.")] = 2048,
    loss_chunk: Annotated[int | None, typer.Option(min=1, help="As for train.")] = None,
    seconds: Annotated[float, typer.Option(help="Of load for each config.")] = 0.8,
) -> None:
    """Measure tile configs for a model's shapes on this GPU. It takes a few minutes."""
    with _errors_as_messages():
        tune_model(model, batch_size, length, loss_chunk, output, seconds)


@contextlib.contextmanager
def _errors_as_messages() -> Iterator[None]:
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


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A file's name that the locale cannot spell must not end a run.
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="coda-jax")


if __name__ == "__main__":
    main()
