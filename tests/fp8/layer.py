"""A layer with every kind of FP8 product: siblings after a norm, a gate, and residuals."""

import jax
import jax.numpy as jnp

import coda_jax as coda
from tests.harness import BF16, F32, normal, weight
from tests.numerics import assert_close, errors

# e4m3 rounds to 2.6%, and a gradient passes through about ten roundings.
AGAINST_FLOAT32 = 0.12
# Two implementations sum in different orders, so a few elements round the other way.
BETWEEN_IMPLEMENTATIONS = 0.03


def assert_same_recipe(implementation, found, recipe, exact):
    """`found` is as near to `exact` as XLA's `recipe` is, and shares most of its roundings.

    Hopper's FP8 sums drop bits. A change of `e` before a rounding to steps of `s` becomes
    `sqrt(e * s)` after it, so several roundings take two results 3% to 5% apart. Results with
    unrelated roundings would differ by 1.4 times their error.
    """
    assert_close(found, exact, AGAINST_FLOAT32)
    ours, theirs, apart = errors(found, exact), errors(recipe, exact), errors(found, recipe)
    assert all(ours[key] <= 1.2 * theirs[key] for key in ours), (ours, theirs)
    assert all(apart[key] <= theirs[key] for key in ours), (apart, theirs)
    if implementation == "interpret":
        assert_close(found, recipe, BETWEEN_IMPLEMENTATIONS)


def arguments(rows=(2, 16), d=128, wide=256, dtype=BF16, transposed=True):
    sizes = {"q": (d, d), "v": (d, d), "gate": (d, wide), "up": (d, wide), "down": (wide, d)}
    params = {name: weight(k, n, F32, transposed) for name, (k, n) in sizes.items()}
    return normal(*rows, d, dtype=dtype), params | {"gain": 1 + normal(d, dtype=F32, scale=0.2)}


def fused(implementation, x, p, precision="fp8", transposed=True, recompute=False):
    options = {"implementation": implementation, "precision": precision, "transposed": transposed}
    norm = coda.RMSNorm(p["gain"])

    @coda.chain
    def layer(x):
        q, v = (coda.linear(x, p[name], norm=norm, **options) for name in "qv")
        stream = coda.linear_residual(jnp.tanh(q) * v, p["q"], x, **options)
        h = coda.linear_swiglu(
            stream, p["gate"], p["up"], norm=norm, recompute=recompute, **options
        )
        return coda.linear_residual(h, p["down"], stream, **options).value

    return layer(x)


def plain(x, p, transposed=True):
    def times(x, name):
        return x @ (p[name].T if transposed else p[name])

    def norm(x):
        r = jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)
        return x * r * jnp.broadcast_to(p["gain"], x.shape)

    x += times(jnp.tanh(times(norm(x), "q")) * times(norm(x), "v"), "q")
    return x + times(jax.nn.silu(times(norm(x), "gate")) * times(norm(x), "up"), "down")
