"""Tells a model's head from its other projections. It may have a loss, and is never FP8."""

from collections.abc import Collection, Sequence

from coda_jax.fuse.flat import Equation, Flat, Value, is_product
from coda_jax.fuse.products import Projection, is_look_up


def last(flat: Flat, holders: Collection[Equation]) -> list[Equation]:
    """Those of `holders`, the equations that are or hold projections, that no other one follows."""
    feeding: set[Value] = set()
    found = []
    for equation in reversed(flat.equations):
        feeds = not feeding.isdisjoint(equation.outputs)
        if equation in holders and not feeds:
            found.append(equation)
        if feeds or equation in holders:
            feeding.update(equation.inputs)
    return found[::-1]


def following(value: Value, flat: Flat, through_products: bool = True) -> list[Equation]:
    """The equations that `value` reaches, in order."""
    found: set[Equation] = set()
    values = [value]
    while values:
        for reader in flat.readers.get(values.pop(), ()):
            if reader not in found and (through_products or not is_product(reader)):
                found.add(reader)
                values += reader.outputs
    return sorted(found, key=lambda equation: equation.position)


def has_softmax(projection: Projection, flat: Flat) -> bool:
    """Whether exponentials of its result are summed before any other product."""
    powers = [e for e in following(projection.result, flat, False) if e.name == "exp"]
    after: Sequence[Equation] = [
        e for p in powers for e in following(p.outputs[0], flat, False)[:3]
    ]
    return any(equation.name == "reduce_sum" for equation in after)


def is_head(projection: Projection, flat: Flat, follows_others: bool) -> bool:
    """For one of the `last` projections, if it adds no residual: whether its result is logits."""
    _, columns, depth = projection.shape
    tables = {equation.inputs[0].shape[0] for equation in flat.equations if is_look_up(equation)}
    return (
        columns in tables or (follows_others and columns > depth) or has_softmax(projection, flat)
    )
