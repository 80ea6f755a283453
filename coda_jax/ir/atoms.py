"""The type of a jaxpr's variable."""

import typing

from jax.core import ShapedArray
from jax.extend import core


def array_type(atom: core.Var | core.Literal) -> ShapedArray:
    """`atom.aval`, for an atom that is known to be an array."""
    return typing.cast(ShapedArray, atom.aval)
