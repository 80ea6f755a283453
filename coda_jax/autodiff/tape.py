"""What the forward pass of a plan leaves for the backward pass."""

import dataclasses
from typing import Any

import jax
from jax.extend.core import Var

from coda_jax.autodiff.pullback import Pullback
from coda_jax.runtime.product import Factor


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Saved:
    """A stage's record.

    Attributes:
      values: The operands of its backward epilogue, by key.
      xs: Each term's input, for its weights' gradients. None if unneeded, or rebuilt later.
      weights: Each term's weights, for its input's gradient. Empty if that needs none.
    """

    pullback: Pullback = dataclasses.field(metadata={"static": True})
    values: dict[str, jax.Array]
    xs: list[Factor | None]
    weights: list[list[Factor]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tape:
    """The values that need a cotangent, and a record for each step that makes one of them.

    A stage's record is `Saved`, a statistic's is its `x`, and that of ordinary code is its
    `jax.vjp` function, with the gain of a `Gain` that has no gradient. Any other step has None.
    """

    active: frozenset[Var] = dataclasses.field(metadata={"static": True})
    records: list[Any]
