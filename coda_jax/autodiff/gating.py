"""Lets the result of a gated unit, `y = act(gate) * up`, stand in for `up`.

The forward stores `y` anyway, so it saves `gate` alone, and the backward has `up = y / act(gate)`.
A quotient of floats keeps its digits however small they are, so this fails only where `act` is 0:

- far below zero, where its slope is 0 too, and `up` does not matter;
- at `gate = 0`, where `up` does matter. The forward adds `_NUDGE` to `gate`, which changes no gate
  above 1e-13, and makes a result that would be 0 about 4e-22 times `up`.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax

from coda_jax.ir import graph
from coda_jax.ir.graph import Node
from coda_jax.ir.trace import Traced, trace

_NUDGE = 2.0**-70
_ACTIVATIONS = (jax.nn.silu, jax.nn.gelu, functools.partial(jax.nn.gelu, approximate=False))


class Gating(NamedTuple):
    """An epilogue whose only result is `activated * up`, where `activated = act(gate)`."""

    gate: Node
    up: Node
    activated: Node

    @classmethod
    def of(cls, traced: Traced, tiles: Sequence[Node]) -> "Gating | None":
        """None unless `gate` and `up` are two of `tiles`, and `act` is known to be safe."""
        result, *others = traced.nodes
        if others or result.op != "mul" or not traced.is_smooth:
            return None
        for gate, up in itertools.permutations(tiles, 2):
            for activated in graph.substitute(_activations(), {graph.accumulator(0): gate}):
                if set(result.args) == {activated, up}:
                    return cls(gate, up, activated)
        return None

    @property
    def nudged(self) -> Node:
        return graph.apply("add", self.gate, graph.constant(_NUDGE))

    def recovered(self, result: Node, saved_gate: Node) -> Node:
        """`up`, from the two tiles that the backward loads."""
        (activated,) = graph.substitute([self.activated], {self.gate: saved_gate})
        return graph.apply("ungate", result, activated)


@functools.cache
def _activations() -> list[Node]:
    """Each as a graph of the first accumulator. Equal expressions are one node."""
    return [trace(act, [graph.accumulator(0)], 2, 2, None).nodes[0] for act in _ACTIVATIONS]
