"""Shows what a function became: its kernels in each pass, and what it saves in between."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import partial_eval

from coda_jax.runtime.launches import LAUNCHES, Launch


@dataclasses.dataclass(frozen=True)
class Explanation:
    """What `explain` found. Print it for a report.

    Attributes:
      forward: The launches of the forward pass when gradients are wanted, in order.
      backward: Those of the backward pass.
      saved: The arrays that the forward pass makes and keeps for the backward.
    """

    forward: tuple[Launch, ...]
    backward: tuple[Launch, ...]
    saved: tuple[jax.ShapeDtypeStruct, ...]

    @property
    def saved_bytes(self) -> int:
        return sum(x.size * x.dtype.itemsize for x in self.saved)

    def __str__(self) -> str:
        lines = [
            "forward",
            *_report(self.forward),
            f"saved for backward: {self.saved_bytes:,} bytes",
        ]
        lines += [f"  {_type(x)}" for x in self.saved]
        return "\n".join([*lines, "backward", *_report(self.backward)])


def _type(x: Any) -> str:
    return f"{x.dtype.name}[{','.join(map(str, x.shape))}]"


def _report(launches: Sequence[Launch]) -> Iterator[str]:
    for launch in launches:
        m, n, k = launch.shape
        yield f"  {launch.name}: M {m}, N {n}, K {k} on {launch.implementation} ({launch.reason})"
        for label, items in (("loads", launch.loads), ("stores", launch.stores)):
            if items:
                yield f"    {label} {', '.join(items)}"
        if launch.config:
            yield f"    {launch.config}"


def _launches(jaxpr: Any) -> Iterator[Launch]:
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "jit" and eqn.params["name"] in LAUNCHES:
            yield LAUNCHES[eqn.params["name"]]
        elif eqn.primitive.name == "dot_general":
            left, result = eqn.invars[0].aval, eqn.outvars[0].aval
            k = math.prod(left.shape[axis] for axis in eqn.params["dimension_numbers"][0][0])
            shape = (math.prod(result.shape[:-1]), math.prod(result.shape[-1:]), k)
            yield Launch("dot_general", "xla", shape, (), (_type(result),), reason="no epilogue")
        else:
            for inner in core.jaxprs_in_params(eqn.params):
                yield from _launches(inner)


def _sources(jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
    """An identity for the array behind each result, or None for an argument or a constant."""
    sources = {id(var): source for var, source in zip(jaxpr.invars, inputs, strict=True)}
    for eqn in jaxpr.eqns:
        passed = [sources.get(id(atom)) for atom in eqn.invars]
        if eqn.primitive.name in ("jit", "custom_jvp_call"):
            passed = _sources(next(iter(core.jaxprs_in_params(eqn.params))), passed)
        elif eqn.primitive.name not in ("name", "stop_gradient"):
            passed = [object() for _ in eqn.outvars]
        sources.update(zip(map(id, eqn.outvars), passed, strict=True))
    return [sources.get(id(atom)) for atom in jaxpr.outvars]


def _pruned(closed: Any, used: Sequence[bool] | None = None) -> tuple[Any, list[bool]]:
    return partial_eval.dce_jaxpr(closed.jaxpr, used or [True] * len(closed.out_avals))


def explain(fn: Callable[..., Any], *args: Any) -> Explanation:
    """Traces `fn(*args)` and its gradient with respect to every float in `args`. Nothing runs.

    `args` are trees of arrays or of `jax.ShapeDtypeStruct`. The body of a loop is listed once.

    >>> import jax, jax.numpy as jnp, coda_jax as coda
    >>> x = w = jax.ShapeDtypeStruct((256, 256), jnp.bfloat16)
    >>> found = coda.explain(lambda x, w: coda.gemm(x, w, jnp.tanh, implementation="mosaic"), x, w)
    >>> [(launch.implementation, launch.stores) for launch in found.forward]
    [('mosaic', ('bfloat16[256,256]',))]
    """

    def gradients(pullback: Any, results: Any) -> Any:
        def seed(y: jax.Array) -> Any:
            is_float = jnp.issubdtype(y.dtype, jnp.inexact)
            return y if is_float else jnp.zeros(y.shape, jax.dtypes.float0)

        return pullback(jax.tree.map(seed, results))

    forward, (results, pullback) = jax.make_jaxpr(lambda *a: jax.vjp(fn, *a), return_shape=True)(
        *args
    )
    backward, read = _pruned(jax.make_jaxpr(gradients)(pullback, results))
    count = len(jax.tree.leaves(results))
    forward, _ = _pruned(forward, [True] * count + read[: len(jax.tree.leaves(pullback))])
    kept = zip(_sources(forward, [None] * len(forward.invars)), forward.outvars, strict=True)
    saved = {source: var.aval for source, var in list(kept)[count:] if source is not None}
    return Explanation(
        tuple(_launches(forward)),
        tuple(_launches(backward)),
        tuple(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in saved.values()),
    )
