"""Compiles a case's JAX programs, hands them from one process to another, and runs them."""

import dataclasses
import functools
import pathlib
import pickle
import time
import traceback
import urllib.parse
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import serialize_executable

from benchmarks.case import F32, Candidate, Case, Tree
from benchmarks.failures import recording_failure
from benchmarks.results import Entry

INPUTS = "inputs"

UNTIMED = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}


def jitted(candidate: Candidate) -> jax.stages.Wrapped:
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


def argument_shapes(case: Case, candidate: Candidate) -> Tree:
    shapes = jax.eval_shape(case.inputs)
    return jax.eval_shape(candidate.arrange, *shapes) if candidate.arrange else shapes


@jax.jit
def relative_error(found: Tree, expected: Tree) -> jax.Array:
    """The largest `‖found − expected‖ / ‖expected‖` of any array. NaN stays NaN."""

    def error(a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = a.astype(F32), b.astype(F32)
        return jnp.sqrt(jnp.sum(jnp.square(a - b)) / jnp.sum(jnp.square(b)))

    errors = jnp.stack(jax.tree.leaves(jax.tree.map(error, found, expected)))
    return jnp.where(jnp.isnan(errors).any(), jnp.nan, errors.max())


def arguments_part(case: Case, candidate: Candidate) -> str:
    """The part that makes the candidate's arguments. Those who arrange them alike share it."""
    if candidate.arrange is None:
        return INPUTS
    first = next(each for each in case.candidates if each.arrange is candidate.arrange)
    return f"arguments of {first.name}"


def untimed_parts(case: Case) -> list[str]:
    return list(dict.fromkeys([INPUTS, *(arguments_part(case, each) for each in case.candidates)]))


def _lower(case: Case, part: str) -> jax.stages.Lowered:
    """A part is a candidate's timed function, under its name, or one of `untimed_parts`."""
    if part == INPUTS:
        return jax.jit(case.inputs, compiler_options=UNTIMED).lower()
    for candidate in case.candidates:
        if part == candidate.name:
            return jitted(candidate).lower(*argument_shapes(case, candidate))
        if candidate.arrange and part == arguments_part(case, candidate):
            arrange = jax.jit(candidate.arrange, compiler_options=UNTIMED)
            return arrange.lower(*jax.eval_shape(case.inputs))
    raise LookupError(f"{case.key} has no part {part!r}")


class Built(NamedTuple):
    compiled: jax.stages.Compiled
    seconds: float


def _start_building(pool: Executor, case: Case, part: str) -> Future[Built]:
    """Lowers now, which holds Python's lock, and compiles in `pool`, which does not."""
    start = time.perf_counter()
    lowered = _lower(case, part)
    lowering = time.perf_counter() - start

    def finish() -> Built:
        start = time.perf_counter()
        return Built(lowered.compile(), lowering + time.perf_counter() - start)

    return pool.submit(finish)


@dataclasses.dataclass(frozen=True)
class Shelf:
    """A run's own folder of compiled parts, and of the reasons why others did not compile."""

    folder: pathlib.Path

    def stock(self, parts: Sequence[tuple[Case, str]]) -> None:
        """Builds these parts, several at a time."""
        pools = {case.key: ThreadPoolExecutor(case.compilers) for case, _ in parts}
        for case, part in parts:
            failure: Entry = {}
            with recording_failure(failure):
                future = _start_building(pools[case.key], case, part)
                future.add_done_callback(functools.partial(self._put, case, part))
            if failure:
                self.refuse(case, part, failure["message"])
        for pool in pools.values():
            pool.shutdown()

    def refuse(self, case: Case, part: str, reason: str) -> None:
        if not self._path(case, part).exists():
            self._write(case, part, reason)

    def take(self, case: Case, part: str) -> Built:
        """The part, loaded on this process's device. One that is not here is built now."""
        if (path := self._path(case, part)).exists():
            if isinstance(content := pickle.loads(path.read_bytes()), str):
                raise RuntimeError(content)
            try:
                (code, in_tree, out_tree), seconds = content
                compiled = serialize_executable.deserialize_and_load(
                    code, in_tree, out_tree, execution_devices=jax.devices()[:1]
                )
                return Built(compiled, seconds)
            except Exception:
                traceback.print_exc(limit=-1)
        print(f"{case.key}: compiling {part} in the process that times it", flush=True)
        with ThreadPoolExecutor(1) as pool:
            return _start_building(pool, case, part).result()

    def _put(self, case: Case, part: str, future: Future[Built]) -> None:
        failure: Entry = {}
        with recording_failure(failure):
            compiled, seconds = future.result()
        if not failure:
            self._write(case, part, (serialize_executable.serialize(compiled), seconds))
        # Compilers that tune together can run out of memory. `take` then tries alone.
        elif "RESOURCE_EXHAUSTED" not in failure["message"]:
            self.refuse(case, part, failure["message"])

    def _write(self, case: Case, part: str, content: object) -> None:
        partial = self._path(case, f"{part}.partial")
        partial.write_bytes(pickle.dumps(content))
        partial.replace(self._path(case, part))

    def _path(self, case: Case, part: str) -> pathlib.Path:
        return self.folder / urllib.parse.quote(f"{case.key}/{part}", safe="")


@dataclasses.dataclass(frozen=True)
class Program:
    """A compiled candidate. It holds no array: each run arranges its arguments afresh.

    So candidates whose arguments would not fit on the card together can still take turns.
    """

    candidate: Candidate
    arrange: Built | None
    fn: Built

    def facts(self) -> Entry:
        memory: Any = self.fn.compiled.memory_analysis()
        return {
            "temporary_bytes": memory.temp_size_in_bytes,
            "argument_bytes": memory.argument_size_in_bytes,
            "output_bytes": memory.output_size_in_bytes - memory.alias_size_in_bytes,
            "compile_seconds": self.fn.seconds,
            "autotuned": self.candidate.autotunes,
        }

    def start(self, inputs: Tree) -> Callable[[int], Tree]:
        """A function that makes so many calls, waits for them, and returns the last result."""
        args = list(self.arrange.compiled(*inputs) if self.arrange else inputs)

        def run(calls: int) -> Tree:
            for _ in range(calls):
                result = None  # The last call's outputs make room for the next one's.
                result = self.fn.compiled(*args)
                if self.candidate.carries:
                    args[0] = result[0]
            return jax.block_until_ready(result)

        return run

    def result(self, inputs: Tree) -> Tree:
        result, view = self.start(inputs)(1), self.candidate.view
        return jax.block_until_ready(jax.jit(view)(result)) if view else result
