"""Refuses the derivatives that a fused backward cannot give, and says what to use."""

from typing import Any, NoReturn

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

_ADVICE = 'Pass implementation="autodiff", which JAX can differentiate in any mode and to any order'


def _refuse_forward_mode(*_: Any, **__: Any) -> NoReturn:
    raise TypeError(f"coda_jax's fused ops have no forward-mode derivative. {_ADVICE}")


# Reverse mode only transposes a tangent; forward mode alone computes it.
_tangent_p = core.Primitive("coda_reverse_mode_only")
_tangent_p.def_abstract_eval(lambda tangent: tangent)
_tangent_p.def_impl(_refuse_forward_mode)
mlir.register_lowering(_tangent_p, _refuse_forward_mode)
ad.primitive_transposes[_tangent_p] = lambda cotangent, _: [cotangent]
ad.primitive_jvps[_tangent_p] = _refuse_forward_mode
batching.primitive_batchers[_tangent_p] = _refuse_forward_mode


@jax.custom_jvp
def reverse_mode_only(x: jax.Array) -> jax.Array:
    return x


reverse_mode_only.defjvp(lambda primals, tangents: (primals[0], _tangent_p.bind(tangents[0])))


@jax.custom_jvp
def first_order_only(arrays: Any) -> Any:
    """Guards a custom rule. Cached statistics would falsify a second derivative."""
    return arrays


@first_order_only.defjvp
def _(*_: Any) -> NoReturn:
    raise TypeError(f"coda_jax's fused ops have no second derivative. {_ADVICE}")
