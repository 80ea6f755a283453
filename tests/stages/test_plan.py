"""What the rewrites on a plan fuse, and that they leave every gradient right."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType

import coda_jax as coda
from tests.harness import BF16, F16, F32, check, normal, reference, weight
from tests.numerics import assert_close
from tests.ops.test_sharding import mesh_of

D, WIDE = 64, 128
BETWEEN = {
    "reshape": lambda h: h.reshape(-1, h.shape[-1]),
    "new axis": lambda h: h[None],
    "name": lambda h: checkpoint_name(h, "hidden"),
    "all": lambda h: checkpoint_name(h.reshape(-1, h.shape[-1]), "hidden").reshape(h.shape),
}


def arguments(dtype=BF16):
    gain = 1 + normal(WIDE, dtype=F32, scale=0.2)
    return normal(4, 8, D, dtype=dtype), weight(D, WIDE, F32), gain, weight(WIDE, D, F32)


def rms_norm(x, gain):
    return (
        x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * jnp.broadcast_to(gain, x.shape)
    )


def mlp(between, implementation, x, w, gain, down, **options):
    @coda.chain
    def fused():
        h = coda.gemm(x, w, jax.nn.gelu, implementation=implementation, **options)
        norm = coda.RMSNorm(gain)
        return coda.gemm(between(h), down, jnp.tanh, norm=norm, implementation=implementation)

    return fused()


def plain_mlp(between, x, w, gain, down):
    return jnp.tanh(rms_norm(between(jax.nn.gelu(x @ w)), gain) @ down)


def assert_fused(fn, *args):
    """Only the last epilogue's pullback has no GEMM to join, and no pass reads the hidden tile."""
    found = coda.explain(fn, *args)
    assert [launch.shape[1] for launch in found.backward if launch.shape[2] == 0] == [D]
    assert not [p for p in found.passes if "square" in p.operations]


@pytest.mark.parametrize("name", BETWEEN)
def test_a_view_between_stages_changes_nothing(name):
    between, args = BETWEEN[name], arguments()
    check(functools.partial(mlp, between), functools.partial(plain_mlp, between), "xla", *args)
    assert_fused(functools.partial(mlp, between, "mosaic"), *args)


def test_a_reshape_of_the_columns_is_ordinary_code():
    def between(h):
        return h.reshape(4, 8, 2, -1).swapaxes(1, 2).reshape(h.shape)

    fns = functools.partial(mlp, between), functools.partial(plain_mlp, between)
    check(*fns, "xla", *arguments())


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=str)
def test_a_sharding_constraint_between_stages_changes_nothing(kind):
    def between(h):
        constrain = jax.reshard if kind == AxisType.Explicit else lax.with_sharding_constraint
        return constrain(h, jax.P("data")).reshape(-1, WIDE)

    def loss(fn, *args):
        return jax.value_and_grad(lambda *a: jnp.sin(fn(*a)).sum(), range(4))(*args)

    (x, *weights), mesh = arguments(F32), mesh_of(kind)
    expected = reference(
        functools.partial(loss, functools.partial(plain_mlp, BETWEEN["reshape"])), x, *weights
    )
    fn = functools.partial(mlp, between, "xla")
    with jax.set_mesh(mesh):
        args = jax.device_put(x, jax.P("data")), *jax.device_put(weights, jax.P())
        assert_close(jax.jit(functools.partial(loss, fn))(*args), expected, 2e-5)
        assert_fused(fn, *args)


def test_a_result_is_rebuilt_through_a_view():
    def fused(implementation, x, w, _, down):
        h = coda.gemm(x, w, jax.nn.gelu, recompute=True, implementation=implementation)
        return coda.gemm(BETWEEN["reshape"](h), down, implementation=implementation)

    def plain(x, w, _, down):
        return BETWEEN["reshape"](jax.nn.gelu(x @ w)) @ down

    check(coda.chain(fused), plain, "xla", *arguments())
    saved = coda.explain(functools.partial(coda.chain(fused), "xla"), *arguments()).saved
    assert sum(x.size == 32 * WIDE for x in saved) == 1


@pytest.mark.parametrize("implementation", ["interpret", "autodiff"])
def test_a_custom_epilogue_after_a_norm(implementation):
    fns = (
        functools.partial(mlp, BETWEEN["reshape"]),
        functools.partial(plain_mlp, BETWEEN["reshape"]),
    )
    check(*fns, implementation, *arguments())


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("wrap", [coda.chain, lambda f: f], ids=["chain", "bare"])
def test_a_streams_statistic_has_the_gradient_of_a_mean_square(wrap, dtype):
    def fused(implementation, x, w, gain, down):
        stream = coda.linear_residual(x, w[:, :D], x, implementation=implementation)
        y = coda.gemm(stream, w, jnp.tanh, norm=coda.RMSNorm(gain[:D]))
        return y, stream.mean_square

    def plain(x, w, gain, down):
        h = x @ w[:, :D] + x
        return jnp.tanh(rms_norm(h, gain[:D]) @ w), jnp.mean(h * h, -1)

    check(wrap(fused), plain, "xla", *arguments(dtype))


def test_an_elementwise_stage_is_pulled_back_in_the_next_gemm():
    def gate(y, r):
        return jnp.tanh(y) * r

    @coda.chain
    def fused(implementation, x, w, r):
        h = coda.elementwise(gate, coda.tile(x), coda.per_row(r), implementation=implementation)
        return coda.gemm(h, w, implementation=implementation)

    args = normal(4, 8, D), weight(D, WIDE), normal(4, 8, dtype=F32)
    check(fused, lambda x, w, r: gate(x, r[..., None]) @ w, "xla", *args)
    backward = coda.explain(functools.partial(fused, "mosaic"), *args).backward
    assert [launch.name[:18] for launch in backward if launch.config] == ["coda_gate_backward"]
    with pytest.raises(TypeError, match=r"must be a coda\.tile"):
        coda.elementwise(gate, coda.per_row(args[2]), coda.tile(args[0]))


def test_explain_lists_plain_passes_and_counts():
    def between(h):
        return jnp.cumsum(h * h + 1, axis=-1)

    def stack(x, w, gain, down):
        layer = functools.partial(mlp, between, "mosaic")
        return lax.scan(lambda x, w: (layer(x, w, gain, down), None), x, jnp.stack([w] * 3))[0]

    found = coda.explain(stack, *arguments())
    assert {launch.count for launch in found.forward + found.backward} == {3}
    (squares,) = [p for p in found.passes if p.operations == ("mul", "add") and not p.is_backward]
    assert (squares.bytes, squares.count) == (2 * 32 * WIDE * 2, 3)
    assert __file__ in squares.line and "3 times" in str(found)


def test_explain_counts_the_launches_of_a_vmap_over_weights():
    x, w = normal(8, D), normal(5, D, D)
    mapped = jax.vmap(functools.partial(coda.gemm, x, implementation="mosaic"))
    (launch,) = coda.explain(mapped, w).forward
    assert (launch.shape, launch.count) == ((8, D, D), 5)
