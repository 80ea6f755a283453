"""Turns a stage's arrays into the factors of its products, as its precision asks.

A deferred norm scales the accumulator by one number `r` for each row. bfloat16 and float32 have the
range to carry `r` on the accumulator's cotangent. float16 and FP8 do not, so there `r` is
*detached*: it goes with `x`, whose rows it makes alike, and the cotangent stays as in plain JAX.
"""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from coda_jax.autodiff import row_scale
from coda_jax.ir import graph
from coda_jax.ir.graph import FLOAT, Kind, Node
from coda_jax.ir.program import Output
from coda_jax.runtime import dispatch, fp8
from coda_jax.runtime.product import FIRST, LAST, Factor, scale_rows
from coda_jax.stages.stage import Stage, Term, Weight


class Detached(NamedTuple):
    """A row scale, and for each accumulator the node `scale * accumulator`."""

    scale: Node
    scaled: Mapping[Node, Node]

    @classmethod
    def of(cls, stage: Stage) -> "Detached | None":
        is_narrow = stage.precision is not None or stage.dtype == jnp.float16
        found = row_scale.scaled_accumulators(stage.traced) if is_narrow else None
        return None if found is None else cls(*found)

    def array(self, stage: Stage, operands: Mapping[str, jax.Array]) -> jax.Array:
        program = dataclasses.replace(stage.program, outputs=(Output(self.scale, Kind.ROW, FLOAT),))
        return dispatch.run(dispatch.Call(program, stage.rows), [], operands)[0]

    def identity(self, operands: Mapping[str, Var]) -> Node:
        """A node that is the same for all the stages that have this scale."""
        leaves = [node for node in graph.walk([self.scale]) if node.op == "operand"]
        renamed = {n: graph.operand(str(id(operands[n.params[0]])), n.kind) for n in leaves}
        return graph.substitute([self.scale], renamed)[0]

    def already_applied(self) -> dict[Node, Node]:
        """Replacements for an epilogue whose accumulators were made from `scale * x`."""
        pairs = self.scaled.items()
        return {z: acc for acc, z in pairs} | {acc: self.without(acc) for acc, _ in pairs}

    def without(self, node: Node) -> Node:
        """`node / scale`."""
        if node.op == "mul" and self.scale in node.args:
            return node.args[node.args[0] is self.scale]
        is_zero = graph.apply("eq", self.scale, graph.constant(0), dtype=graph.BOOL)
        divisor = graph.apply("where", is_zero, graph.constant(1), self.scale)
        return graph.apply("mul", node, graph.apply("div", graph.constant(1), divisor))


def is_fp8[T](term: Term[T]) -> bool:
    return term.weights[0].fp8 is not None


def weight(stage: Stage, w: Weight[jax.Array], backward: bool = False) -> Factor:
    """`w` as the right factor of the forward product, or of the input's gradient."""
    if w.fp8 is not None:
        return fp8.weight_factor(w.fp8, backward)
    assert w.array is not None
    return Factor(w.array, LAST if stage.transposed != backward else FIRST)


def quantised(
    stage: Stage,
    x: jax.Array,
    r: jax.Array | None,
    top: jax.Array | None,
    copies: tuple[bool, bool],
    gain: jax.Array | None = None,
) -> tuple[Factor | None, Factor | None]:
    """`r * x` in FP8, for the forward product and transposed for a weight's gradient.

    `top` is the maximum of `x` if it is known, and `copies` says which of the two are wanted.
    With a `gain`, `r` is a norm's, and the first copy alone has the gain.
    """
    if gain is not None and r is not None:
        top, origin = fp8.normalised_top(x.shape[-1]), "the norm's bound"
    elif top is not None and r is None:
        top, origin = fp8.as_stored(top, x.dtype), "the input's maximum, from its epilogue"
    else:
        top = fp8.row_tops(x if r is None else scale_rows(x, r))
        origin = "the input's maximum, from a pass"
    scale = fp8.tensor_scale(top)
    scales = scale if gain is None else fp8.gained_scale(scale, gain), scale
    wanted = [s if is_wanted else None for s, is_wanted in zip(scales, copies, strict=True)]
    arrays = fp8.cast(x, *wanted, r, gain, rows=stage.rows, implementation=stage.implementation)
    return fp8.as_factors(arrays, scales, origin)
