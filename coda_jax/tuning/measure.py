"""Checks and times one kernel's configs on the GPU."""

import concurrent.futures
import functools
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from coda_jax.ir.graph import FLOAT, Kind
from coda_jax.ir.program import Program
from coda_jax.pallas_kernels import kernel
from coda_jax.pallas_kernels.config import GemmConfig
from coda_jax.pallas_kernels.kernel import Operands
from coda_jax.pallas_kernels.problem import Problem
from coda_jax.pallas_kernels.schedule import Schedule
from coda_jax.runtime.arrays import Evaluator, Product
from coda_jax.runtime.implementation import multiprocessors
from coda_jax.runtime.partition import partition

_AGREEMENT = 1e-3  # Configs differ only in the order of float32 sums.
_CALL_OPERATIONS = 2 * 10**11  # About 0.3 ms. A much shorter call would time Python, not the GPU.
_MOST_LAUNCHES = 16
_SETTLING_SECONDS = 1.5


@functools.partial(jax.jit, static_argnums=(0, 1))
def random_operands(program: Program, problem: Problem) -> Operands:
    """Inputs of order 1. Constant ones draw less power, and would rank configs wrongly."""
    m, n, epilogue = problem.m, problem.n, partition(program)
    keys = iter(jax.random.split(jax.random.key(0, impl="rbg"), 64))

    def draw(shape: tuple[int, ...], dtype: Any, scale: float = 1.0) -> jax.Array:
        return (scale * jax.random.normal(next(keys), shape, FLOAT)).astype(dtype)

    def vector(shape: tuple[int, ...], dtype: Any) -> jax.Array:
        return 1 + jnp.abs(draw(shape, FLOAT if dtype == FLOAT else jnp.int32))

    def weights(k: int) -> tuple[jax.Array, ...]:
        shape, scale = (n, k) if problem.transposed else (k, n), sum(problem.ks) ** -0.5
        return tuple(draw(shape, problem.dtype, scale) for _ in range(problem.ways))

    group = problem.group or n
    rows = zip(epilogue.rows, problem.rows_in, strict=True)
    return Operands(
        [draw((m, k), problem.dtype) for k in problem.ks],
        [weights(k) for k in problem.ks],
        [draw((m, group if tile.repeated else n), tile.dtype) for tile in problem.tiles_in],
        [vector((m, n // group) if row.per_group else (m,), node.dtype) for node, row in rows],
        [vector((n,), node.dtype) for node in epilogue.columns],
    )


@jax.jit
def _disagreement(found: Any, expected: Any) -> jax.Array:
    def error(a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = (jnp.nan_to_num(x.astype(FLOAT), posinf=0, neginf=0) for x in (a, b))
        return jnp.sqrt(jnp.square(a - b).sum() / jnp.maximum(jnp.square(b).sum(), 1e-30))

    return jnp.max(jnp.stack(jax.tree.leaves(jax.tree.map(error, found, expected))))


def launches_per_call(problem: Problem) -> int:
    operations = 2 * problem.m * problem.n * problem.ways * sum(problem.ks)
    return min(max(1, _CALL_OPERATIONS // operations), _MOST_LAUNCHES)


def repeated(fn: Callable[[Operands], Any], count: int) -> Callable[[Operands], list[Any]]:
    """`fn` so many times in one program, in a way that XLA cannot merge."""
    once = jax.jit(fn)

    def run(operands: Operands) -> list[Any]:
        results = [once(operands)]
        while len(results) < count:
            operands, results[-1] = jax.lax.optimization_barrier((operands, results[-1]))
            results.append(once(operands))
        return results

    return run


class Bench:
    """One kernel with its inputs. Each config must agree with `trusted` before it is timed.

    A call makes `launches` launches, and returns the results of each.
    """

    def __init__(
        self,
        program: Program,
        problem: Problem,
        trusted: GemmConfig,
        implementation: Any = "mosaic",
    ) -> None:
        self.program, self.problem, self.implementation = program, problem, implementation
        self.operands = random_operands(program, problem)
        self.launches = launches_per_call(problem) if implementation == "mosaic" else 1
        self.trusted, self.calls = trusted, {trusted: self._compile(trusted)}

    def _call(self, fn: Callable[[Operands], Any]) -> Callable[[], Any]:
        options = {"xla_gpu_enable_triton_gemm": False}
        jitted = jax.jit(repeated(fn, self.launches), compiler_options=options)
        return functools.partial(jitted.lower(self.operands).compile(), self.operands)

    def _compile(self, config: GemmConfig) -> Callable[[], Any]:
        launch = functools.partial(
            kernel.launch,
            schedule=Schedule(self.problem, config, multiprocessors(self.implementation)),
            epilogue=partition(self.program),
            name="coda_tuning",
            interpret=self.implementation == "interpret",
        )
        return self._call(launch)

    def unfused(self) -> Callable[[], Any]:
        """The same work as the XLA path does it: a library GEMM, then the epilogue."""
        problem, epilogue = self.problem, partition(self.program)

        def compute(operands: Operands) -> Any:
            evaluator = Evaluator(self.program, problem.m, {}, ())
            products = [Product(a, tuple(b)) for a, b in zip(operands.a, operands.b, strict=True)]
            evaluator.accumulate(products, problem.transposed)
            nodes = (*epilogue.tiles, *epilogue.rows, *epilogue.columns)
            for node, array in zip(nodes, jax.tree.leaves(operands[2:]), strict=True):
                kind = node.kind | (Kind.ROW if node in epilogue.rows else Kind.GROUP)
                shape = evaluator.shape(node.kind if node.is_tile else kind)
                evaluator.known[node] = array.reshape(shape).astype(node.dtype)
            return [*map(evaluator.output, epilogue.stores), *map(evaluator, epilogue.reduced)]

        return self._call(compute)

    def compile(self, configs: Iterable[GemmConfig]) -> None:
        new = [config for config in dict.fromkeys(configs) if config not in self.calls]
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            self.calls.update(zip(new, pool.map(self._compile, new), strict=True))

    def checked(self, configs: Iterable[GemmConfig]) -> dict[GemmConfig, Callable[[], Any]]:
        calls = {config: self.calls[config] for config in configs}
        expected = self.calls[self.trusted]()
        for config, call in calls.items():
            if not (error := float(_disagreement(call(), expected))) <= _AGREEMENT:
                raise RuntimeError(f"{config} is off by {error:.2g} on {self.problem}")
        return calls


def _repeat(call: Callable[[], Any], count: int) -> float:
    """Seconds for each of `count` calls."""
    start = time.perf_counter()
    for _ in range(count - 1):
        call()
    jax.block_until_ready(call())
    return (time.perf_counter() - start) / count


def race[K](calls: Mapping[K, Callable[[], Any]], seconds: float) -> dict[K, float]:
    """Seconds per call, from two turns that last `seconds` together, in opposite orders.

    The card is limited by power, and its clock takes about a tenth of a second to settle under a
    new load. So the start of each turn is not timed, and shorter turns rank configs by their place
    in the queue. After a rest the card also overshoots its limit, and pays that back about a second
    later. That must be over before the first turn.
    """
    guesses = {key: _repeat(call, 4) for key, call in calls.items()}
    first = next(iter(calls))
    _repeat(calls[first], 1 + int(min(3 * seconds, _SETTLING_SECONDS) / guesses[first]))
    counts = {key: 1 + int(seconds / 6 / guess) for key, guess in guesses.items()}
    samples: dict[K, list[float]] = {key: [] for key in calls}
    for key in (*calls, *reversed(list(calls))):
        _repeat(calls[key], counts[key])
        samples[key].append(_repeat(calls[key], 2 * counts[key]))
    return {key: statistics.mean(times) for key, times in samples.items()}
