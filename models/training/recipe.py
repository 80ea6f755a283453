"""What a run computes: its options, with the defaults filled in."""

import dataclasses

from coda_jax.models.data.errors import InputError
from coda_jax.models.data.rows import Packing
from coda_jax.models.training.options import DType, OptimizerOptions, RecipeOptions, Schedule


@dataclasses.dataclass(frozen=True)
class Batching:
    """The size and the order of the batches."""

    batch_size: int
    length: int
    seed: int


@dataclasses.dataclass(frozen=True)
class Optimization:
    """The optimizer and its schedule."""

    steps: int
    learning_rate: float
    warmup_steps: int
    schedule: Schedule
    weight_decay: float
    clip_norm: float


@dataclasses.dataclass(frozen=True)
class Recipe:
    batching: Batching
    optimization: Optimization
    packing: Packing
    dtype: DType

    def by_flag(self) -> dict[str, object]:
        others = {"packing": self.packing, "dtype": self.dtype}
        return vars(self.batching) | vars(self.optimization) | others


def make_batching(options: RecipeOptions, on_cpu: bool, context: int, accumulate: int) -> Batching:
    """The default length stays within the model's `context`."""
    batch_size = options.batch_size or (8 if on_cpu else 16)
    if accumulate > batch_size:
        raise InputError(
            f"--accumulate {accumulate} exceeds --batch-size {batch_size}, "
            "which counts the rows of a whole step."
        )
    length = options.length or min(128 if on_cpu else 512, context)
    return Batching(batch_size, length, options.seed)


def make_optimization(
    options: OptimizerOptions, steps: int, default_rate: float, saved_warmup: int | None
) -> Optimization:
    """A resumed run keeps its warm-up, `saved_warmup`, when its number of steps changes."""
    warmup = min(steps // 10, 2000) if saved_warmup is None else min(saved_warmup, steps)
    given = {name: value for name, value in vars(options).items() if value is not None}
    result = Optimization(steps, **{"learning_rate": default_rate, "warmup_steps": warmup} | given)
    if result.warmup_steps > steps:
        raise InputError(f"--warmup-steps {result.warmup_steps} exceeds --steps {steps}.")
    return result
