"""The loop over steps: train, log, evaluate, save."""

import collections
import dataclasses
import math
import time
from collections.abc import Callable

import jax

from coda_jax.models.training import processes
from coda_jax.models.training.batches import Batches
from coda_jax.models.training.checkpoints import Saver
from coda_jax.models.training.optimizer import moments
from coda_jax.models.training.progress import Progress
from coda_jax.models.training.step import Metrics, TrainState
from coda_jax.models.training.trainer import Trainer

_RECORDED = ("loss", "grad_norm", "learning_rate", "tokens")


class Diverged(ArithmeticError):
    """A loss or a gradient is not finite."""


@dataclasses.dataclass
class Loop:
    """Takes a run to its last step. Without a `saver` it keeps no checkpoints."""

    trainer: Trainer
    batches: Batches
    progress: Progress
    saver: Saver | None
    steps: int
    eval_every: int
    save_every: int

    def run(self, state: TrainState, done: int) -> TrainState:
        """Takes the steps after `done`, and returns weights that have given a finite loss."""
        if done == 0:
            self._evaluate(0, state)
        with self.progress.bar(done) as advance:
            while done < self.steps:
                pauses = ((done // n + 1) * n for n in (self.eval_every, self.save_every))
                stop = min(self.steps, *pauses)
                state = self._train(state, range(done + 1, stop + 1), advance)
                done = stop
                if done % self.eval_every == 0 or done == self.steps:
                    self._evaluate(done, state)
                if done % self.save_every == 0 or done == self.steps:
                    self._save(done, state)
        return state

    def _train(self, state: TrainState, steps: range, advance: Callable[[], None]) -> TrainState:
        # An accelerator gets its next step before the last one's metrics are read, and so never
        # waits. On a CPU that gains nothing, and would blur the time of each step.
        ahead = 0 if self.batches.placement.on_cpu else 1
        queued: collections.deque[tuple[int, Metrics]] = collections.deque()
        clock = time.perf_counter()
        for step in steps:
            state, metrics = self.trainer.step(step, state, self.batches.training(step))
            queued.append((step, metrics))
            while len(queued) > (0 if step == steps[-1] else ahead):
                finished, metrics = queued.popleft()
                fetched = jax.device_get(metrics)
                values = {name: fetched[name].item() for name in _RECORDED}
                started, clock = clock, time.perf_counter()
                self._record(finished, values | {"seconds": clock - started})
                advance()
        return state

    def _record(self, step: int, values: dict[str, float]) -> None:
        _require_finite(step, "loss", values["loss"])
        _require_finite(step, "gradient norm", values["grad_norm"])
        with processes.together():
            self.progress.trained(step, values)
            if self.saver is not None:
                self.saver.check()

    def _evaluate(self, step: int, state: TrainState) -> None:
        if self.batches.held_out_rows:
            loss = self.trainer.mean_loss(state, self.batches.held_out())
            _require_finite(step, "held-out loss", loss)
            with processes.together():
                self.progress.evaluated(step, loss)

    def _save(self, step: int, state: TrainState) -> None:
        if self.saver is None and step < self.steps:
            return
        # A step's loss comes from before its update, which may be the one that ruins the weights.
        loss = self.trainer.mean_loss(state, [self.batches.probe()])
        _require_finite(step, "loss after the update", loss)
        if self.saver is not None:
            with processes.together():
                self.progress.saving(step)
            self.saver.save(step, {"params": state.params} | moments(state.opt_state))


def _require_finite(step: int, what: str, value: float) -> None:
    if not math.isfinite(value):
        raise Diverged(
            f"The {what} is {value} at step {step}, so the run stops. "
            "A lower --learning-rate or more --warmup-steps may help."
        )
