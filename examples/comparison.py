"""What every example does when it is run: compare its fused version with plain JAX."""

import argparse
import functools
import sys
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

import coda_jax as coda

LIMIT = 8e-3  # One rounding to bfloat16 costs 1.7e-3, and a gradient passes through several.


def _value_and_gradients(fn: Callable[..., jax.Array], *args: jax.Array) -> list[jax.Array]:
    y, pullback = jax.vjp(fn, *args)
    cotangent = jax.random.normal(jax.random.key(1), y.shape, jnp.bfloat16)
    return [x.astype(jnp.float32) for x in (y, *pullback(cotangent.astype(y.dtype)))]


def compare(
    fused: Callable[..., jax.Array], plain: Callable[..., jax.Array], args: Sequence[jax.Array]
) -> None:
    """Prints the kernels and each relative error against float32. Exits with 1 on a mismatch."""
    parser = argparse.ArgumentParser(description="Checks values and gradients against plain JAX.")
    parser.add_argument("implementation", nargs="?", choices=["mosaic", "interpret", "xla"])
    fused = functools.partial(fused, implementation=parser.parse_args().implementation)
    print(coda.explain(fused, *args))

    run = jax.jit(_value_and_gradients, static_argnums=0)
    found = run(fused, *args)
    with jax.default_matmul_precision("highest"):
        expected = run(plain, *(x.astype(jnp.float32) for x in args))

    names = ["value", *(f"gradient {i}" for i in range(len(args)))]
    mismatches = []
    for name, a, b in zip(names, found, expected, strict=True):
        error = float(jnp.linalg.norm(a - b) / jnp.maximum(jnp.linalg.norm(b), 1e-30))
        print(f"{name}: relative error {error:.1e}")
        if not error <= LIMIT:
            mismatches.append(name)
    if mismatches:
        sys.exit(f"further than {LIMIT} from plain JAX: {', '.join(mismatches)}")
