"""Compiles a case's JAX candidates in the background, and runs them."""

import dataclasses
import functools
import time
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.case import F32, Candidate, Case


def jitted(candidate: Candidate) -> Any:
    """The timed function, with the candidate's options."""
    options: dict[str, Any] = {
        "xla_gpu_enable_triton_gemm": candidate.peer == "jax-triton",
        # Past about 75% of the card XLA would recompute values, and slow the larger candidate.
        "xla_disable_hlo_passes": "rematerialization",
    }
    if not candidate.autotunes:
        options["xla_gpu_autotune_level"] = 0
    donated = (0,) if candidate.carries else ()
    return jax.jit(candidate.fn, donate_argnums=donated, compiler_options=options)


def argument_shapes(case: Case, candidate: Candidate) -> Any:
    shapes = jax.eval_shape(case.inputs)
    return jax.eval_shape(candidate.arrange, *shapes) if candidate.arrange else shapes


def relative_error(found: Any, expected: Any) -> jax.Array:
    """The largest `‖found − expected‖ / ‖expected‖` of any array. NaN stays NaN."""

    def error(a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = a.astype(F32), b.astype(F32)
        return jnp.sqrt(jnp.sum(jnp.square(a - b)) / jnp.sum(jnp.square(b)))

    errors = jnp.stack(jax.tree.leaves(jax.tree.map(error, found, expected)))
    return jnp.where(jnp.isnan(errors).any(), jnp.nan, errors.max())


class Executable:
    """A function that is lowered now and compiled in `pool`."""

    def __init__(self, pool: Executor, fn: Any, shapes: Any) -> None:
        start = time.perf_counter()
        traced = fn.trace(*shapes)
        self._lowered = traced.lower()
        self.seconds = time.perf_counter() - start
        self.shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), traced.out_info
        )
        self._future = pool.submit(self._compile)

    def _compile(self) -> Any:
        start = time.perf_counter()
        compiled = self._lowered.compile()
        self.seconds += time.perf_counter() - start
        return compiled

    @functools.cached_property
    def compiled(self) -> Any:
        """The result. Compilers that tune together can run out of memory, so that is retried."""
        failure = self._future.exception()
        if failure is not None and "RESOURCE_EXHAUSTED" in str(failure):
            return self._compile()
        return self._future.result()


@dataclasses.dataclass(frozen=True)
class Program:
    """A compiled candidate. It holds no array: each run arranges its arguments afresh.

    So candidates whose arguments would not fit on the card together can still take turns.
    """

    carries: bool
    arrange: Executable | None
    fn: Executable
    view: Executable | None

    def facts(self) -> dict[str, Any]:
        memory = self.fn.compiled.memory_analysis()
        return {
            "temporary_bytes": memory.temp_size_in_bytes,
            "argument_bytes": memory.argument_size_in_bytes,
            "output_bytes": memory.output_size_in_bytes - memory.alias_size_in_bytes,
            "compile_seconds": self.fn.seconds,
        }

    def start(self, inputs: Any) -> Callable[[int], Any]:
        """A function that makes so many calls, waits for them, and returns the last result."""
        args = list(self.arrange.compiled(*inputs) if self.arrange else inputs)
        fn = self.fn.compiled

        def run(calls: int) -> Any:
            for _ in range(calls):
                result = None  # The last call's outputs make room for the next one's.
                result = fn(*args)
                if self.carries:
                    args[0] = result[0]
            return jax.block_until_ready(result)

        return run

    def result(self, inputs: Any) -> Any:
        result = self.start(inputs)(1)
        return jax.block_until_ready(self.view.compiled(result)) if self.view else result


class Builder:
    """Builds one case's programs. What its candidates share is compiled once."""

    def __init__(self, case: Case, pool: Executor) -> None:
        self._pool = pool
        self._shared: dict[Any, Executable] = {}
        self.inputs = self._untimed(case.inputs, ())

    def program(self, candidate: Candidate) -> Program:
        shapes = self.inputs.shapes
        arrange = self._untimed(candidate.arrange, shapes) if candidate.arrange else None
        fn = Executable(self._pool, jitted(candidate), arrange.shapes if arrange else shapes)
        view = self._untimed(candidate.view, (fn.shapes,)) if candidate.view else None
        return Program(candidate.carries, arrange, fn, view)

    def comparison(self, found: Program, expected: Program) -> Executable:
        shapes = tuple((each.view or each.fn).shapes for each in (found, expected))
        return self._untimed(relative_error, shapes)

    def _untimed(self, fn: Callable[..., Any], shapes: Any) -> Executable:
        leaves, tree = jax.tree.flatten(shapes)
        if (key := (fn, tree, *leaves)) not in self._shared:
            options = {"xla_gpu_enable_triton_gemm": False}
            compiled = Executable(self._pool, jax.jit(fn, compiler_options=options), shapes)
            self._shared[key] = compiled
        return self._shared[key]
