"""Moves the weights' quantisation out of a loop whose body would repeat it. XLA does not."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax.extend import core
from jax.interpreters import partial_eval

_HOISTED = "quantise_weight"  # The jitted function in `fp8.py`.
# The parameters of a call that have one entry for each of its arguments.
_PER_ARGUMENT = ("in_shardings", "in_layouts", "donated_invars", "prevent_cse")
_INFO = core.DebugInfo("hoist", "hoist", None, None)


class _Split(NamedTuple):
    """`before` takes the fixed inputs. `after` takes all inputs, and then what `before` made."""

    before: core.Jaxpr
    after: core.Jaxpr


def hoist_weights[T, R](fn: Callable[[T], R], example: T) -> Callable[[T], R]:
    """`fn` for use in a loop. The FP8 weights that it closes over are quantised now, once.

    `example` has the types of its argument. Any gradient must be taken inside `fn`.
    """
    closed, results = jax.make_jaxpr(fn, return_shape=True)(example)
    jaxpr, consts = closed.jaxpr, list(closed.consts)
    opened = core.Jaxpr(
        [], [*jaxpr.constvars, *jaxpr.invars], jaxpr.outvars, jaxpr.eqns, jaxpr.effects, _INFO
    )
    split = _splitter()(opened, (True,) * len(consts) + (False,) * len(jaxpr.invars))
    made = jax.core.eval_jaxpr(split.before, [], *consts) if split else []

    def body(argument: T) -> R:
        args = *consts, *jax.tree.leaves(argument), *made
        arrays = jax.core.eval_jaxpr(split.after if split else opened, [], *args)
        return jax.tree.unflatten(jax.tree.structure(results), arrays)

    return body


def _splitter() -> Callable[[core.Jaxpr, tuple[bool, ...]], _Split | None]:
    """A function that splits each jaxpr once, so that layers still share their lowering."""

    @functools.cache
    def split(jaxpr: core.Jaxpr, are_fixed: tuple[bool, ...]) -> _Split | None:
        inputs = [var for var, is_fixed in zip(jaxpr.invars, are_fixed, strict=True) if is_fixed]
        fixed, before, after, made = {*jaxpr.constvars, *inputs}, [], [], []
        for eqn in jaxpr.eqns:
            flags = tuple(isinstance(a, core.Literal) or a in fixed for a in eqn.invars)
            if all(flags) and not eqn.effects:
                before.append(eqn)
                fixed.update(eqn.outvars)
                if eqn.primitive.name == "jit" and eqn.params["name"] == _HOISTED:
                    made += [var for var in eqn.outvars if not isinstance(var, core.DropVar)]
                    continue
            if _is_open_call(eqn) and (inner := split(eqn.params["jaxpr"], flags)):
                passed = [atom for atom, flag in zip(eqn.invars, flags, strict=True) if flag]
                before.append(_call(inner.before, passed, eqn))
                made += before[-1].outvars
                eqn = _with_more_arguments(eqn, inner.after, before[-1].outvars)
            after.append(eqn)
        if not made:
            return None
        build = functools.partial(
            core.Jaxpr, jaxpr.constvars, debug_info=_INFO, consts=jaxpr.consts
        )
        early = build(inputs, made, before)
        early, _ = partial_eval.dce_jaxpr(early, [True] * len(made), instantiate=True)
        return _Split(early, build([*jaxpr.invars, *made], jaxpr.outvars, after, jaxpr.effects))

    return split


def _is_open_call(eqn: core.JaxprEqn) -> bool:
    """Whether it is a `jit` or a `checkpoint` that can take more arguments."""
    if eqn.primitive.name not in ("jit", "remat2"):
        return False
    placements = (*eqn.params.get("in_shardings", ()), *eqn.params.get("donated_invars", ()))
    return not any(isinstance(x, jax.sharding.Sharding) or x is True for x in placements)


def _call(
    jaxpr: core.Jaxpr, args: list[core.Var | core.Literal], like: core.JaxprEqn
) -> core.JaxprEqn:
    outvars = [core.Var(var.aval) for var in jaxpr.outvars]
    call, params = core.primitives.closed_call_p, {"call_jaxpr": jaxpr}
    return like.replace(
        primitive=call, params=params, invars=args, outvars=outvars, effects=frozenset()
    )


def _with_more_arguments(
    eqn: core.JaxprEqn, jaxpr: core.Jaxpr, more: Sequence[core.Var]
) -> core.JaxprEqn:
    listed = {k: v for k, v in eqn.params.items() if k in _PER_ARGUMENT and isinstance(v, tuple)}
    extended = {key: entries + entries[-1:] * len(more) for key, entries in listed.items()}
    return eqn.replace(invars=[*eqn.invars, *more], params=eqn.params | extended | {"jaxpr": jaxpr})
