"""Finds an RMSNorm in a product's input, by what its factors are.

The input is multiplied out into factors. If one is `(c * Σ x² + eps) ** -0.5` along the contracted
axis, some of the others make up that same `x`, and the rest are the same in every row, then the
rest are the gain. Their order, the casts between them and a mean of zero play no part.
"""

import math
from typing import NamedTuple

import numpy as np

from coda_jax.fuse import algebra, terms
from coda_jax.fuse.algebra import Factors
from coda_jax.fuse.index import count, varies
from coda_jax.fuse.terms import Sum, Term


class Monomial(NamedTuple):
    """A hashable `Factors` of vectors."""

    coefficient: float
    powers: tuple[tuple[Term, float], ...] = ()

    @classmethod
    def of(cls, found: Factors) -> "Monomial":
        return cls(algebra.snapped(found.coefficient), tuple(found.powers.items()))

    def scaled(self, factor: float) -> "Monomial":
        return self._replace(coefficient=algebra.snapped(self.coefficient * factor))


class Input(NamedTuple):
    """A product's input: `x`, or with `eps`, `rmsnorm(x) * gain + sum(shifts)`."""

    x: Term
    eps: float | None = None
    gain: Monomial = Monomial(1.0)
    shifts: tuple[Monomial, ...] = ()

    @property
    def terms(self) -> list[Term]:
        return [self.x, *(term for part in (self.gain, *self.shifts) for term, _ in part.powers)]


def is_same_in_all_rows(product: Factors) -> bool:
    return not any(varies(term.place.rows) for term in product.powers)


def read_input(term: Term, dtype: np.dtype) -> Input:
    """What `term`, whose lanes are the contracted axis, is made of. `dtype` is the product's."""
    parts = algebra.summands(term)
    for part in parts:
        shifts = [other for other in parts if other is not part]
        if all(map(is_same_in_all_rows, shifts)) and (norm := _norm(part, term, dtype)):
            return norm._replace(shifts=tuple(map(Monomial.of, shifts)))
    return Input(terms.source(term, terms.moves))


def _norm(product: Factors, whole: Term, dtype: np.dtype) -> Input | None:
    width = count(whole.place.lanes)
    for scale, power in product.powers.items():
        found = _mean_square(scale, width) if power == -0.5 and not scale.place.lanes else None
        if found is None:
            continue
        x, weight, eps = found
        inside = algebra.factors(x)
        if any(product.powers.get(term) != power for term, power in inside.powers.items()):
            continue
        rest = {t: p for t, p in product.powers.items() if t != scale and t not in inside.powers}
        gain = Factors(product.coefficient / inside.coefficient / math.sqrt(weight), rest)
        x = terms.source(x, terms.is_exact)
        # Before its norm, a wider `x` may not fit in float16.
        fits = x.value.dtype == dtype or dtype != np.float16
        if fits and is_same_in_all_rows(gain) and count(x.place.lanes) == width:
            return Input(x, eps / weight, Monomial.of(gain))
    return None


def _mean_square(term: Term, width: int) -> tuple[Term, float, float] | None:
    """`x`, `weight` and `eps`, if `term` is `weight * mean(x²) + eps` over `width` lanes."""
    parts = algebra.summands(term)
    numbers = [algebra.constant(part) for part in parts]
    rest = [part for part, number in zip(parts, numbers, strict=True) if number is None]
    if len(rest) != 1 or list(rest[0].powers.values()) != [1]:
        return None
    total = terms.form_of(next(iter(rest[0].powers)))
    if not isinstance(total, Sum) or total.width != width or not (x := _squared(total.factors)):
        return None
    weight, eps = algebra.snapped(rest[0].coefficient * width), sum(filter(None, numbers))
    return (x, weight, float(eps)) if weight > 0 and 0 <= eps < math.inf else None


def _squared(product: tuple[Term, ...]) -> Term | None:
    """The term whose square is the product of these."""
    first, *others = map(terms.source, product)
    if others:
        return product[0] if others == [first] else None
    base, exponent = algebra.as_power(first) or (first, 1)
    if exponent != 2:
        return None
    form = algebra.arithmetic(terms.source(base))
    return form.args[0] if form and form.name == "abs" else base
