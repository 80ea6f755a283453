"""The loop over steps: train, log, evaluate, save."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from coda_jax.models.data.rows import IGNORED
from coda_jax.models.training.checkpoints import Checkpoints
from coda_jax.models.training.inputs import Batches
from coda_jax.models.training.optimizer import make_optimizer, make_schedule
from coda_jax.models.training.options import OutputOptions
from coda_jax.models.training.output import MetricsFile
from coda_jax.models.training.recipe import Optimization
from coda_jax.models.training.report import Report
from coda_jax.models.training.step import (
    COMPILER_OPTIONS,
    Batch,
    SummedLoss,
    TrainState,
    make_train_step,
)

_SAVE_EVERY = 500


class Diverged(ArithmeticError):
    """A loss or a gradient is not finite."""


@dataclasses.dataclass
class Loop:
    recipe: Optimization
    options: OutputOptions
    exports: bool
    summed_loss: SummedLoss
    batches: Batches
    settings: dict[str, Any]
    report: Report
    checkpoints: Checkpoints | None
    metrics: MetricsFile | None

    def __post_init__(self) -> None:
        steps = self.recipe.steps
        self._log_every = self.options.log_every or min(max(steps // 20, 1), 100)
        self._eval_every = self.options.eval_every or min(max(steps // 4, 10), 500)
        self._save_every = self.options.save_every or _SAVE_EVERY
        self._unlogged: list[tuple[float, int, float]] = []
        self._clock = 0.0

        def score(params: Any, batch: Batch) -> tuple[jax.Array, jax.Array]:
            return self.summed_loss(params, batch), jnp.sum(batch["labels"] != IGNORED)

        self._score = jax.jit(score, compiler_options=COMPILER_OPTIONS)

    def run(self, state: TrainState, done: int) -> TrainState:
        """Takes the steps after `done`."""
        with self.report.waiting("Compiling"):
            step = make_train_step(self.summed_loss, make_optimizer(self.recipe))
            compiled = step.lower(state, self.batches.training(done + 1)).compile()
            schedule = jax.jit(lambda: make_schedule(self.recipe)(jnp.arange(self.recipe.steps)))
            self._rates = np.broadcast_to(schedule(), self.recipe.steps)
        if done == 0:
            self._evaluate(0, state)
        with self.report.progress(done, self.recipe.steps) as advance:
            while done < self.recipe.steps:
                stop = min(
                    self.recipe.steps,
                    *((done // n + 1) * n for n in (self._eval_every, self._save_every)),
                )
                state = self._train(compiled, state, range(done + 1, stop + 1), advance)
                done = stop
                if self._is_due(done, self._eval_every):
                    self._evaluate(done, state)
                if self._is_due(done, self._save_every):
                    self._save(done, state)
        return state

    def _is_due(self, step: int, every: int) -> bool:
        return step % every == 0 or step == self.recipe.steps

    def _train(
        self, compiled: Any, state: TrainState, steps: range, advance: Callable[[], None]
    ) -> TrainState:
        # An accelerator gets its next step before the last one's metrics are read, and so never
        # waits. On a CPU that gains nothing, and would blur the time of each step.
        ahead = 0 if self.batches.placement.on_cpu else 1
        queued = []
        self._clock = time.perf_counter()
        for step in steps:
            state, metrics = compiled(state, self.batches.training(step))
            queued.append((step, metrics))
            while len(queued) > (0 if step == steps[-1] else ahead):
                self._record(*queued.pop(0))
                advance()
        return state

    def _record(self, step: int, metrics: dict[str, Any]) -> None:
        metrics = jax.device_get(metrics)
        now = time.perf_counter()
        seconds, self._clock = now - self._clock, now
        loss, norm = float(metrics["loss"]), float(metrics["grad_norm"])
        tokens, rate = int(metrics["tokens"]), float(self._rates[step - 1])
        self._require_finite(step, "loss", loss)
        self._require_finite(step, "gradient norm", norm)
        self._write(
            step=step, loss=loss, grad_norm=norm, learning_rate=rate, tokens=tokens, seconds=seconds
        )
        self._unlogged.append((loss * tokens, tokens, seconds))
        if step == 1 or self._is_due(step, self._log_every):
            summed, counted, elapsed = np.sum(self._unlogged, axis=0)
            self._unlogged.clear()
            self._line(
                step,
                f"loss {summed / max(counted, 1):.3f}  grad norm {norm:.2f}  lr {rate:.2e}  "
                f"{counted / elapsed:,.0f} tokens/s",
            )

    def _mean_loss(self, state: TrainState, batches: Iterable[Batch]) -> float:
        scores = jax.device_get([self._score(state.params, batch) for batch in batches])
        summed, counted = np.sum(scores, axis=0, dtype=np.float64)
        return float(summed / max(counted, 1))

    def _evaluate(self, step: int, state: TrainState) -> None:
        if self.batches.held_out_rows:
            loss = self._mean_loss(state, self.batches.held_out())
            self._require_finite(step, "held-out loss", loss)
            self._write(step=step, held_out_loss=loss)
            self._line(step, f"held-out loss {loss:.3f}")

    def _save(self, step: int, state: TrainState) -> None:
        if self.checkpoints is None and not self.exports:
            return
        # A step's loss comes from before its update, which may be the one that ruins the weights.
        loss = self._mean_loss(state, [self.batches.probe()])
        self._require_finite(step, "loss after the update", loss)
        if self.metrics is not None:
            self.metrics.sync()
        if self.checkpoints is not None:
            self.checkpoints.save(step, state, self.settings)
            self._line(step, "saving a checkpoint")

    def _require_finite(self, step: int, what: str, value: float) -> None:
        if math.isfinite(value):
            return
        saved = self.checkpoints.latest_step() if self.checkpoints else None
        raise Diverged(
            f"The {what} is {value} at step {step}, so the run stops."
            + " A lower --learning-rate or more --warmup-steps may help."
            + (
                f" The checkpoint of step {saved} is intact: --override resumes it."
                if saved
                else ""
            )
        )

    def _write(self, **record: float) -> None:
        if self.metrics is not None:
            self.metrics.write(record)

    def _line(self, step: int, text: str) -> None:
        total = str(self.recipe.steps)
        self.report.line(f"step {step:>{len(total)}}/{total}  {text}")
