"""A whole run of `coda-jax train`, from the options to the export."""

import contextlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp

import coda_jax as coda
from coda_jax.models.data.errors import InputError
from coda_jax.models.training import inputs, output
from coda_jax.models.training.checkpoints import Checkpoints
from coda_jax.models.training.export import check_export, export
from coda_jax.models.training.flags import flag_values
from coda_jax.models.training.loop import Loop
from coda_jax.models.training.network import Network
from coda_jax.models.training.optimizer import make_optimizer
from coda_jax.models.training.options import ComputeOptions, ProcessOptions, TrainOptions
from coda_jax.models.training.origin import (
    Origin,
    find_origin,
    fit,
    reading_checkpoint,
)
from coda_jax.models.training.placement import Placement
from coda_jax.models.training.recipe import Optimization, Recipe, make_batching, make_optimization
from coda_jax.models.training.report import Report
from coda_jax.models.training.settings import check_processes_agree, check_resume, make_settings
from coda_jax.models.training.step import TrainState

_KEEP = 2


def train(options: TrainOptions, devices: Sequence[jax.Device] | None = None) -> TrainState:
    """Trains on `devices`, by default all of them, and returns the final state."""
    is_first = not options.processes.process_id
    report = Report(quiet=not is_first)
    if options.export.export:
        check_export(options.export.export, options.output.output)
    inputs.check_paths(options.data, [options.output.output, options.export.export])
    named_origin = find_origin(options.model.model) if options.model.model is not None else None

    with contextlib.ExitStack() as stack:
        if options.compute.tuning:
            with reading_checkpoint():
                stack.enter_context(coda.use_tuning(options.compute.tuning))
        if options.output.output:
            stack.enter_context(output.claim(options.output.output, lock=is_first))
        if options.processes.coordinator:
            _join(options.processes)
        placement = Placement(devices or jax.devices(), options.compute.shard_parameters)

        checkpoints, done, saved = None, 0, None
        if options.output.output:
            checkpoints = Checkpoints(
                options.output.output / "checkpoints", options.output.keep or _KEEP
            )
            stack.callback(checkpoints.close)
            done = checkpoints.latest_step() or 0
            saved = checkpoints.settings(done) if done else None
        data = inputs.load_data(
            options.data,
            report,
            model_folder=named_origin.folder if named_origin else None,
            cache=options.output.output and options.output.output / "tokens",
            saved=saved["inputs"] if saved else None,
        )
        origin = fit(
            named_origin or find_origin("tiny" if placement.on_cpu else "small"), data.tokenizer
        )
        batching = make_batching(
            options.recipe,
            placement.on_cpu,
            origin.config.max_position_embeddings,
            options.compute.accumulate,
        )
        batches = inputs.Batches(
            data,
            placement,
            **vars(batching),
            accumulate=options.compute.accumulate,
        )
        optimization = make_optimization(
            options.optimizer,
            options.recipe.steps or (600 if placement.on_cpu else 1000),
            origin.learning_rate,
            saved["recipe"]["warmup_steps"] if saved else None,
        )
        recipe = Recipe(
            batching,
            optimization,
            data.packing,
            options.compute.dtype or ("float32" if placement.on_cpu else "bfloat16"),
        )
        settings = make_settings(
            recipe,
            origin.config,
            data=batches.identity,
            weights=origin.weights_digest(),
        )
        check_processes_agree(settings, flag_values(options), done)
        changes = check_resume(saved, settings, override=options.output.override) if saved else []
        if done > recipe.optimization.steps:
            raise InputError(
                f"--steps is {recipe.optimization.steps}, but the run has already taken {done}."
            )

        stack.enter_context(placement.active())
        network = Network(
            origin,
            options.compute,
            dtype=recipe.dtype,
            seed=batching.seed,
            max_documents=batches.max_documents,
        )
        _introduce(report, options, recipe, origin, network, placement, batches)
        with report.waiting("Loading"):
            state = _first_state(network, optimization, placement, checkpoints, done)
        if done:
            report.fact("resuming", ", ".join([f"from the checkpoint of step {done}", *changes]))
        metrics = None
        if options.output.output and is_first:
            metrics = output.MetricsFile(options.output.output / "metrics.jsonl", done or -1)
            stack.callback(metrics.close)
        if done < recipe.optimization.steps:
            loss = network.summed_loss
            loop = Loop(
                optimization,
                options.output,
                bool(options.export.export),
                loss,
                batches,
                settings,
                report,
                checkpoints,
                metrics,
            )
            state = loop.run(state, done)
        else:
            report.line("The run is already complete.")
        if options.export.export:
            export(
                options.export.export,
                network.model(state.params),
                lambda folder: data.write_tokenizer(folder, report),
            )
            report.line(f"Exported the model and its tokenizer to {options.export.export}.")
    if not (options.output.output or options.export.export):
        report.line("Nothing was saved: --output keeps checkpoints, and --export the model.")
    return state


def _join(options: ProcessOptions) -> None:
    # That service would catch SIGTERM and keep the process alive.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        options.coordinator,
        options.num_processes,
        options.process_id,
        cluster_detection_method="deactivate",
    )


def _implementation(options: ComputeOptions, recipe: Recipe, placement: Placement) -> str:
    """Says what runs the GEMMs, and why."""
    possible = coda.default_implementation(jnp.dtype(recipe.dtype)) == "mosaic"
    if options.implementation == "mosaic" and not possible:
        raise InputError(
            "--implementation mosaic needs a Hopper GPU and --dtype bfloat16. "
            f"This run has {placement.devices[0].device_kind} and {recipe.dtype}."
        )
    if options.tuning and (options.implementation == "xla" or not possible):
        raise InputError("--tuning configures the fused kernels, and this run does not use them.")
    if options.implementation == "xla":
        return "xla (as requested)"
    if possible:
        return "mosaic (the fused kernels)"
    return "xla (the fused kernels need a Hopper GPU and bfloat16)"


def _first_state(
    network: Network,
    recipe: Optimization,
    placement: Placement,
    checkpoints: Checkpoints | None,
    done: int,
) -> TrainState:
    optimizer = make_optimizer(recipe)
    shapes = TrainState(network.shapes, jax.eval_shape(optimizer.init, network.shapes))
    if checkpoints is not None and done:
        return checkpoints.restore(done, placement.describe(shapes))
    params = network.initial_parameters(placement)
    shardings = jax.tree.map(placement.of_state, shapes.opt_state)
    return TrainState(params, jax.jit(optimizer.init, out_shardings=shardings)(params))


def _introduce(
    report: Report,
    options: TrainOptions,
    recipe: Recipe,
    origin: Origin,
    network: Network,
    placement: Placement,
    batches: inputs.Batches,
) -> None:
    size = sum(param.size for param in network.shapes.values())
    start = "pretrained" if origin.folder else "random"
    report.fact("model", f"{origin.name}, {size:,} parameters, {start} start, {recipe.dtype}")

    where = [f"{len(placement.devices)} x {placement.devices[0].device_kind}"]
    where += [f"{jax.process_count()} processes"] * (jax.process_count() > 1)
    where += ["sharded parameters"] * options.compute.shard_parameters
    report.fact("devices", ", ".join(where))
    report.fact("implementation", _implementation(options.compute, recipe, placement))

    batches.describe(report)
    steps, size = recipe.optimization.steps, recipe.batching.batch_size
    rows = batches.rows_per_epoch
    report.fact(
        "plan",
        f"{steps:,} steps of {size:,} x {recipe.batching.length:,} tokens: "
        f"{steps * size / rows:.3g} passes over {rows:,} rows, "
        f"with {batches.held_out_rows:,} more held out",
    )
    if fillers := batches.shape[0] * batches.shape[1] - recipe.batching.batch_size:
        report.fact(
            "note",
            f"each step also computes {fillers} empty rows, as --batch-size is no multiple of "
            f"devices x --accumulate ({len(placement.devices) * options.compute.accumulate})",
        )
    if recipe.batching.length > (context := origin.config.max_position_embeddings):
        report.fact("note", f"--length exceeds the model's max_position_embeddings, {context:,}")
