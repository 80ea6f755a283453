"""A network, an optimizer and devices, compiled into a step."""

import functools
from collections.abc import Iterable

import jax
import numpy as np

from coda_jax.models.llama import Llama
from coda_jax.models.training import memory
from coda_jax.models.training.checkpoints import Checkpoint
from coda_jax.models.training.network import Network, Shapes
from coda_jax.models.training.optimizer import make_optimizer, make_schedule, moments, resumed_state
from coda_jax.models.training.recipe import Optimization
from coda_jax.models.training.step import (
    Batch,
    Metrics,
    TrainState,
    jit_step,
    make_carrying_step,
    make_train_step,
)


class Trainer:
    """It compiles from shapes, so that a step's memory is known before `load` takes any."""

    def __init__(self, network: Network, recipe: Optimization, batch: Shapes) -> None:
        """`batch` describes the shapes and the shardings of each step's batch."""
        self.network, self._batch = network, batch
        self._optimizer, self._rate = make_optimizer(recipe), jax.jit(make_schedule(recipe))
        opt_state = jax.eval_shape(self._optimizer.init, network.trained)
        self._state = network.placement.describe(TrainState(network.trained, opt_state))
        self._frozen = network.frozen
        start, step = make_carrying_step(network.summed_loss, self._optimizer)
        self._start, self._step = jax.jit(start), jit_step(step)
        self._weights: list[jax.Array] = []

    def state_bytes(self) -> int:
        """What each device holds between steps."""
        return memory.bytes_on_device((self._state, self._frozen))

    def peak_bytes(self) -> int:
        """What each device holds during a step. This compiles the step."""
        return memory.peak_bytes(self._compiled[0])

    def load(self, checkpoint: Checkpoint | None) -> TrainState:
        """The state of a new run, or that of `checkpoint`. It also loads the frozen weights."""
        self._weights = []
        shardings = jax.tree.map(lambda array: array.sharding, self._state.opt_state)
        if checkpoint is None:
            params, self._frozen = self.network.load()
            return TrainState(
                params, jax.jit(self._optimizer.init, out_shardings=shardings)(params)
            )
        if self.network.frozen:
            self._frozen = self.network.load()[1]
        stored = checkpoint.read({"params": self._state.params} | moments(self._state.opt_state))
        params = stored.pop("params")
        resume = functools.partial(resumed_state, self._optimizer, step=checkpoint.step)
        opt_state = jax.jit(resume, out_shardings=shardings, donate_argnums=1)(params, stored)
        return TrainState(params, opt_state)

    def step(self, number: int, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        """Takes the step of this number, counted from 1, and donates `state`.

        `state` must be what `load` or the step before returned.
        """
        rate = self._rate(np.int32(number - 1))
        step, carries = self._compiled
        if carries:
            weights = self._weights or self._start(state, batch, self._frozen)
            (state, self._weights), metrics = step((state, weights), batch, self._frozen)
        else:
            state, metrics = step(state, batch, self._frozen)
        return state, metrics | {"learning_rate": rate}

    def mean_loss(self, state: TrainState, batches: Iterable[Batch]) -> float:
        return self.network.score(state.params, self._frozen, batches).loss

    def model(self, state: TrainState) -> Llama:
        return self.network.model(state.params, self._frozen)

    @functools.cached_property
    def _compiled(self) -> tuple[jax.stages.Compiled, bool]:
        """The step, and whether it carries weights. It does not if only they would not fit."""
        others, placement = (self._batch, self._frozen), self.network.placement
        if _may_carry(self.network) and (weights := self._start.eval_shape(self._state, *others)):
            weights = [placement.of_result(each) for each in weights]
            compiled = self._step.lower((self._state, weights), *others).compile()
            peak, room = memory.peak_bytes(compiled), memory.capacity(placement.devices)
            if room is None or not room < peak <= room + memory.bytes_on_device(weights):
                return compiled, True
        step = make_train_step(self.network.summed_loss, self._optimizer)
        return step.lower(self._state, *others).compile(), False


def _may_carry(network: Network) -> bool:
    """A CPU would gain nothing, and might round the first step of a resumed run differently."""
    return not (network.placement.on_cpu or network.compute.remat)
