"""Finds the values that a loss head can give in place of a projection's logits."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from coda_jax.fuse import softmax, terms
from coda_jax.fuse.calls import Read
from coda_jax.fuse.flat import FLOATS, Equation, Flat, Value
from coda_jax.fuse.index import Index, Shape, UnprovenError, along, count
from coda_jax.fuse.norms import Input
from coda_jax.fuse.products import Projection
from coda_jax.fuse.softmax import Exp, Logits, Polynomial, Reader, Symbol
from coda_jax.fuse.steps import Op, typed_like
from coda_jax.fuse.terms import Term
from coda_jax.runtime.notes import line_of


class Formula(NamedTuple):
    """A value as a polynomial for each row. The rows have `shape`, and are summed along `axes`."""

    polynomial: Polynomial
    shape: Shape
    axes: Shape
    logits: Logits | None
    labels: Term | None


@dataclasses.dataclass(frozen=True)
class Loss:
    projection: Projection
    input: Input
    weight: Term
    logits: Logits
    labels: Term
    formulas: dict[Value, Formula]


def find(projection: Projection, after: Sequence[Equation], flat: Flat) -> Loss:
    """The loss that the equations `after` a projection compute, if no other needs its logits."""
    downstream = {projection.result, *(value for equation in after for value in equation.outputs)}
    formulas: dict[Value, Formula] = {}
    tried, rows = {projection.result}, projection.shape[0]
    for equation in after:
        if tried.isdisjoint(equation.inputs):
            continue
        value = equation.outputs[0] if equation.outputs else projection.result
        is_narrow = len(equation.outputs) == 1 and 0 < math.prod(value.shape) <= rows
        if is_narrow and (found := _formula(equation, projection.result, downstream)):
            formulas[value] = found
        elif is_narrow and all(x in formulas or x not in tried for x in equation.inputs):
            continue  # Ordinary arithmetic on the rows' losses.
        tried.update(equation.outputs)

    first = next((one for one in formulas.values() if one.logits and one.labels), None)
    if first is None or first.logits is None or first.labels is None:
        raise UnprovenError("no cross-entropy with integer labels could be proved")
    formulas = {
        value: one
        for value, one in formulas.items()
        if one.logits == first.logits and one.labels in (None, first.labels)
    }
    _check_logits_unused(projection, after, formulas, flat)
    used = set().union(*(softmax.atoms(one.polynomial) for one in formulas.values()))
    if Symbol.LOGSUMEXP not in used:
        raise UnprovenError("no cross-entropy with integer labels could be proved")

    place = first.logits.place
    x, weight = projection.input(place), projection.weight(projection.columns(place))
    vectors = [term for bias in first.logits.biases for term, _ in bias.powers]
    for term in (*x.terms, *vectors, weight, first.labels, *used):
        if isinstance(term, Term):
            term.view((count(term.place.digits),))
    return Loss(projection, x, weight, first.logits, first.labels, formulas)


def _formula(equation: Equation, product: Value, downstream: set[Value]) -> Formula | None:
    """The equation's result in terms of the head's numbers, if it needs no more of the logits."""
    (value,) = equation.outputs
    for shape, axes, term in _readings(equation):
        reader = Reader(product, downstream)
        try:
            if equation.name == "argmax":
                columns = terms.operand(term, 0, tuple(equation.params["axes"]))
                is_best = reader.read(columns) == softmax.atom(Symbol.LOGITS)
                polynomial = softmax.atom(Symbol.BEST if is_best else term)
            elif term.value is value:
                polynomial = reader.read(term)
            else:
                polynomial = reader.summed([term], count(term.place.lanes))
        except UnprovenError:
            continue
        atoms = softmax.atoms(polynomial)
        needs_logits = any(isinstance(one, Term) and one.value in downstream for one in atoms)
        is_capped = reader.logits is not None and reader.logits.cap is not None
        if not (needs_logits or Symbol.ONE_HOT in atoms or (is_capped and Symbol.TOTAL in atoms)):
            return Formula(polynomial, shape, axes, reader.logits, reader.labels)
    return None


def _readings(equation: Equation) -> Iterator[tuple[Shape, Shape, Term]]:
    """The result as rows; or, for a sum over rows and columns at once, its operand."""
    (value,) = equation.outputs
    if value.dtype not in FLOATS and equation.name != "argmax":
        return
    yield value.shape, (), Term(value, Index(0, along(value.shape, range(len(value.shape)))))
    if equation.name == "reduce_sum" and len(axes := sorted(equation.params["axes"])) > 1:
        (summed,) = equation.inputs
        for column in (axis for axis in reversed(axes) if summed.shape[axis] > 1):
            rows = [axis for axis in range(len(summed.shape)) if axis != column]
            place = Index(0, along(summed.shape, rows), (), along(summed.shape, [column]))
            rest = tuple(rows.index(axis) for axis in axes if axis != column)
            yield tuple(summed.shape[axis] for axis in rows), rest, Term(summed, place)


def _check_logits_unused(
    projection: Projection, after: Sequence[Equation], formulas: Mapping[Value, Formula], flat: Flat
) -> None:
    # For each value that still needs the logits: the equation that first narrowed them, if any.
    blamed: dict[Value, Equation | None] = {projection.result: None}
    kept = list(flat.outputs)
    for equation in after:
        causes = [blamed[value] for value in equation.inputs if value in blamed]
        kept += equation.inputs if equation.eqn.effects else []
        for value in equation.outputs if causes else ():
            if value not in formulas:
                is_narrow = math.prod(value.shape) <= projection.shape[0]
                blamed[value] = causes[-1] or (equation if is_narrow else None)
    for value in kept:
        if value in blamed:
            cause = blamed[value]
            user = f"`{cause.name}` at {line_of(cause.eqn)}" if cause else "the function's result"
            raise UnprovenError(f"{user} needs the logits themselves. Use only the loss")


type Numbered = tuple[tuple[float, tuple["Symbol | Read | Numbered", ...]], ...]


def numbered(polynomial: Polynomial, reads: Mapping[Term, Read]) -> Numbered:
    """`polynomial` over a step's inputs, in an order that is the same in every process."""

    def factor(one: softmax.Atom) -> Symbol | Read | Numbered:
        if isinstance(one, Exp):
            return numbered(dict(one.exponent), reads)
        return reads[one] if isinstance(one, Term) else one

    rows = ((c, tuple(sorted(map(factor, m), key=repr))) for m, c in polynomial.items())
    return tuple(sorted(rows, key=repr))


@dataclasses.dataclass(frozen=True)
class Combine(Op):
    """Evaluates a formula. Its first inputs are the values of `symbols`."""

    polynomial: Numbered
    symbols: tuple[Symbol, ...]
    labels: Read
    vocabulary: int
    axes: Shape
    aval: Any

    def __call__(self, *args: Any) -> Sequence[Any]:
        shape = self.labels.view.shape

        def factor(one: Symbol | Read | Numbered) -> jax.Array:
            if isinstance(one, Read):
                return one(args).astype(jnp.float32)
            if not isinstance(one, Symbol):
                return jnp.exp(total(one))
            if one in self.symbols:
                return args[self.symbols.index(one)].reshape(shape).astype(jnp.float32)
            labels = self.labels(args).astype(jnp.int32)
            outcomes = (1, 0) if one is Symbol.VALID else (0, math.nan)
            return jnp.where(
                (labels >= 0) & (labels < self.vocabulary), *map(jnp.float32, outcomes)
            )

        def total(polynomial: Numbered) -> jax.Array:
            zeros = jnp.zeros(shape, jnp.float32)
            return sum((math.prod(map(factor, row), start=c) for c, row in polynomial), zeros)

        return [typed_like(total(self.polynomial).sum(self.axes), self.aval)]
