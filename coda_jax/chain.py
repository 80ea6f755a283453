"""`chain`: several GEMM-epilogue stages under one `jax.custom_vjp`."""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from coda_jax.autodiff import custom_rule
from coda_jax.autodiff.backward import backward
from coda_jax.autodiff.forward import forward
from coda_jax.autodiff.stage import stage_p

_recording: contextvars.ContextVar[Any] = contextvars.ContextVar("recording", default=None)


def chain[**P, R](fn: Callable[P, R]) -> Callable[P, R]:
    """Fuses the backward pass across the `gemm` calls and ready ops in `fn`.

    Where one stage's result is the next stage's `x`, the pullback of the first epilogue runs as
    the epilogue of the second's backward GEMM. Any other JAX code may sit between the stages, and
    `fn` may close over arrays. A stage inside an inner `jit`, `vmap` or loop is right too, but is
    not fused with those outside it.

    >>> import jax, jax.numpy as jnp, coda_jax as coda
    >>> @coda.chain
    ... def mlp(x, w1, w2):
    ...     return coda.gemm(coda.gemm(x, w1, jax.nn.gelu), w2)
    >>> x, w = jnp.ones((4, 8), jnp.bfloat16), jnp.eye(8)
    >>> jax.grad(lambda x: mlp(x, w, w).sum())(x).shape
    (4, 8)
    """
    if not callable(fn):
        raise TypeError(f"chain takes a function that calls coda.gemm, got {type(fn).__name__}")

    @functools.wraps(fn)
    def chained(*args: P.args, **kwargs: P.kwargs) -> R:
        if _recording.get() == core.get_opaque_trace_state():
            return fn(*args, **kwargs)

        def recorded() -> R:
            token = _recording.set(core.get_opaque_trace_state())
            try:
                return fn(*args, **kwargs)
            finally:
                _recording.reset(token)

        # With no arguments, every array that `fn` reads becomes a constant of the jaxpr.
        closed, shapes = jax.make_jaxpr(recorded, return_shape=True)()
        results = _differentiable(_opened(closed.jaxpr), closed.consts)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return chained


def _opened(jaxpr: Any) -> Any:
    """`jaxpr` with its constants as inputs, and with all that needs no stage moved first.

    A weight's cast is then pulled back last, so its gradient may wait for a recomputed input.
    """
    computed: set[int] = set()
    early: list[Any] = []
    late: list[Any] = []
    for eqn in jaxpr.eqns:
        is_late = eqn.primitive is stage_p or any(id(atom) in computed for atom in eqn.invars)
        if is_late or eqn.effects:
            computed.update(map(id, eqn.outvars))
            late.append(eqn)
        else:
            early.append(eqn)
    info = core.DebugInfo("chain", "chain", None, None)
    return core.Jaxpr([], jaxpr.constvars, jaxpr.outvars, early + late, jaxpr.effects, info)


def _size(jaxpr: Any) -> int:
    """A bound on how many arrays the jaxpr's equations can save."""
    inner = (_size(sub) for eqn in jaxpr.eqns for sub in core.jaxprs_in_params(eqn.params))
    return sum(len(eqn.invars) + len(eqn.outvars) for eqn in jaxpr.eqns) + sum(inner)


def _differentiable(jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
    def primal(inputs: Sequence[Any]) -> list[Any]:
        return forward(jaxpr, inputs, [False] * len(inputs))[0]

    stages = [eqn.params["stage"] for eqn in jaxpr.eqns if eqn.primitive is stage_p]
    unfused = [stage.implementation == "autodiff" for stage in stages]
    if all(unfused):
        return primal(inputs)
    if any(unfused):
        raise ValueError('implementation="autodiff" must be used by all of a chain or none')
    rules = functools.partial(forward, jaxpr), functools.partial(backward, jaxpr)
    return custom_rule.apply(primal, *rules, inputs, spare=_size(jaxpr))
