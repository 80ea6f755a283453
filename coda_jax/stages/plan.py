"""A plan: the steps of a program, in order, before anything runs."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
from jax.extend.core import Primitive, Var

from coda_jax.ir.atoms import array_type
from coda_jax.ir.graph import FLOAT, Kind, Node
from coda_jax.ir.program import Output
from coda_jax.stages.stage import Arguments, Stage
from coda_jax.stages.statistic import Measure, Statistic
from coda_jax.trees import PyTree


@dataclasses.dataclass(frozen=True, eq=False)
class Plain:
    """Ordinary JAX code, from arrays to a list of arrays."""

    fn: Callable[..., Sequence[jax.Array]]
    is_differentiable: bool = True
    has_effects: bool = False


class View(Plain):
    """The same rows under another shape, name or sharding. Fusion looks through it."""


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Bounded(View):
    """The same array, whose largest magnitude is at most that of `limit`."""

    limit: Var


bounded_p = Primitive("coda_bounded")  # `Bounded`, inside a chain.
bounded_p.def_abstract_eval(lambda x, limit: x)


class Gain(Plain):
    """`x` times one number for each column. Fusion looks through it if those have no gradient."""


@dataclasses.dataclass(frozen=True, eq=False)
class Quantise:
    """From a weight of `stage` to its two FP8 copies and their scale."""

    stage: Stage


class Step(NamedTuple):
    """One operation. A stage reads `Arguments`, and any other a tuple of variables."""

    op: Stage | Measure | Statistic | Quantise | Plain
    args: PyTree
    outputs: tuple[Var, ...]
    scope: str = ""

    @property
    def inputs(self) -> list[Var]:
        return jax.tree.leaves(self.args)


class Plan(NamedTuple):
    inputs: tuple[Var, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Var, ...]

    @property
    def stages(self) -> list[tuple[Stage, Arguments[Var]]]:
        return [(step.op, step.args) for step in self.steps if isinstance(step.op, Stage)]

    def after_stages(self) -> set[Var]:
        """The values that depend on a stage, or on an effect."""
        late: set[Var] = set()
        for step in self.steps:
            if _must_wait(step) or not late.isdisjoint(step.inputs):
                late.update(step.outputs)
        return late

    def sources(self) -> dict[Var, Var]:
        """For each result of a `View`, the value that it shows."""
        found: dict[Var, Var] = {}
        for step in self.steps:
            if isinstance(step.op, View):
                found[step.outputs[0]] = found.get(step.args[0], step.args[0])
        return found


def _must_wait(step: Step) -> bool:
    return isinstance(step.op, Stage) or (isinstance(step.op, Plain) and step.op.has_effects)


def stages_last(plan: Plan) -> Plan:
    """Moves all that needs no stage to the front.

    A weight's cast is then pulled back last, so its gradient may wait for a recomputed input.
    """
    late = plan.after_stages()

    def is_late(step: Step) -> bool:
        return _must_wait(step) or not late.isdisjoint(step.inputs)

    return plan._replace(steps=tuple(sorted(plan.steps, key=is_late)))


class Builder:
    """Collects the steps of a rewritten plan."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._sources = plan, plan.sources()
        self._steps: list[Step] = []
        self._makers: dict[Var, int] = {}

    def add(self, step: Step) -> tuple[Var, ...]:
        self._makers |= dict.fromkeys(step.outputs, len(self._steps))
        self._steps.append(step)
        return step.outputs

    def apply(
        self, fn: Callable[..., jax.Array], *args: Var, op: Callable[..., Plain] = Plain
    ) -> Var:
        """The result of ordinary JAX code."""
        (aval,) = jax.make_jaxpr(fn)(*(var.aval for var in args)).out_avals
        return self.add(Step(op(lambda *arrays: [fn(*arrays)]), args, (Var(aval),)))[0]

    def knows(self, variables: Iterable[Var]) -> bool:
        """Whether the steps so far can read all of them."""
        return all(var in self._makers or var in self._plan.inputs for var in variables)

    def by_product(self, x: Var, statistic: Callable[[Node, int], Node]) -> Var | None:
        """A statistic of `x` from the epilogue that makes it, or None if no epilogue does.

        `statistic` gets the tile and its number of columns.
        """
        x = self._sources.get(x, x)
        step = self._steps[self._makers[x]] if x in self._makers else None
        if step is None or not isinstance(stage := step.op, Stage):
            return None
        outputs = (*stage.program.outputs, *stage.by_products)
        made = outputs[step.outputs.index(x)]
        if made.kind != Kind.TILE or made.node.kind != Kind.TILE:
            return None
        node = statistic(made.node, stage.program.columns)
        if (wanted := Output(node, node.kind, FLOAT)) in stage.by_products:
            return step.outputs[len(stage.program.outputs) + stage.by_products.index(wanted)]
        var = Var(*stage.avals(array_type(x), [wanted]))
        stage = dataclasses.replace(stage, by_products=(*stage.by_products, wanted))
        self._steps[self._makers[x]] = step._replace(op=stage, outputs=(*step.outputs, var))
        self._makers[var] = self._makers[x]
        return var

    def finish(self) -> Plan:
        return self._plan._replace(steps=tuple(self._steps))


def rewrite_stages(plan: Plan, rewrite: Callable[[Builder, Stage, Step], Step]) -> Plan:
    """`plan` with each stage replaced. `rewrite` may first add the steps that the new one reads."""
    builder = Builder(plan)
    for step in plan.steps:
        builder.add(rewrite(builder, step.op, step) if isinstance(step.op, Stage) else step)
    return builder.finish()
