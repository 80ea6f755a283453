"""What other families than Llama need of the ready ops, with every kind of weight and in FP8."""

import functools

import jax
import jax.numpy as jnp
import pytest

import coda_jax as coda
from tests import harness
from tests.harness import BF16, F32, check, compile_kernels, normal, weight, with_gradients
from tests.numerics import errors
from tests.ops import plain
from tests.ops.plain import EPS, dot, table

pytestmark = pytest.mark.filterwarnings("ignore:this device has no FP8")


def gains(size):
    return 1 + normal(size, dtype=F32, scale=0.3)


def plain_rope(z, size, width):
    heads = z.reshape(len(z), -1, size)
    turned = plain.rope(heads[..., :width].reshape(len(z), -1), width).reshape(len(z), -1, width)
    return jnp.concatenate([turned, heads[..., width:]], -1).reshape(z.shape)


def queries(size, width, qk_norm):
    """A fused and a plain projection of `(x, w, gain, bias, qk_gain)`."""

    def fused(i, x, w, gain, bias, qk_gain, **options):
        options |= {qk_norm: coda.RMSNorm(qk_gain, EPS)} if qk_norm else {}
        options |= {"norm": coda.RMSNorm(gain, EPS), "bias": bias, "implementation": i}
        phases = table(len(x), width) if width else None
        return coda.linear_rope(x, w, phases, head_size=size, **options)

    def expected(x, w, gain, bias, qk_gain):
        z = dot(plain.norm(x, gain), w) + bias[None].astype(x.dtype)
        if qk_norm:
            z = plain.norm(z.reshape(len(z), -1, len(qk_gain)), qk_gain).reshape(z.shape)
        return plain_rope(z, size, width) if width else z

    def arguments(m, d, n, dtype):
        qk_gain = gains(size if qk_norm == "head_norm" else n)
        x = normal(m, d, dtype=dtype, scale=3.0)
        return x, weight(d, n, dtype).astype(F32), gains(d), normal(n, dtype=F32), qk_gain

    return fused, expected, arguments


def mlp(norm_after):
    """Gemma's MLP with a norm after it, or with Granite's multiplier."""

    @coda.chain
    def fused(i, x, gate, up, down, before, after, bias, **options):
        options["implementation"] = i
        norm = coda.RMSNorm(before, EPS)
        h = coda.linear_glu(x, gate, up, activation=jax.nn.gelu, norm=norm, **options)
        if norm_after:
            y = coda.linear_norm_residual(
                h, down, coda.RMSNorm(after, EPS), x, bias=bias, **options
            )
        else:
            y = coda.linear_residual(h, down, x, bias=bias, scale=0.22, **options)
        return coda.linear(y, gate, norm=norm, **options)

    def expected(x, gate, up, down, before, after, bias):
        h = plain.norm(x, before)
        y = dot(jax.nn.gelu(dot(h, gate)) * dot(h, up), down) + bias[None].astype(x.dtype)
        y = x + (plain.norm(y, after) if norm_after else 0.22 * y)
        return dot(plain.norm(y, before), gate)

    def arguments(m, d, n, dtype):
        ws = [weight(*shape, dtype).astype(F32) for shape in ((d, n), (d, n), (n, d))]
        return normal(m, d, dtype=dtype), *ws, gains(d), gains(d), normal(d, dtype=F32)

    return fused, expected, arguments


# Each with the widths of the input and the output in a published model.
OPS = {
    "gemma-3 heads": (queries(256, 256, "head_norm"), 1152, 1024),
    "olmo-2 heads": (queries(128, 128, "projection_norm"), 2048, 2048),
    "phi-4-mini heads": (queries(128, 96, None), 3072, 3072),
    "gemma-3 mlp": (mlp(norm_after=True), 1152, 6912),
    "granite mlp": (mlp(norm_after=False), 2048, 8192),
}
SMALL = {name: op for name, (op, _, _) in OPS.items()} | {
    "no rotation": queries(64, 0, None),
    "no rotation, head norm": queries(64, 0, "head_norm"),
    "no rotation, projection norm": queries(64, 0, "projection_norm"),
    "halves of 12": queries(32, 24, "head_norm"),
    "half a head, projection norm": queries(64, 32, "projection_norm"),
}


@pytest.mark.parametrize(
    ("name", "implementation", "dtype"),
    [(name, "xla", F32) for name in SMALL]
    + [(name, "autodiff", F32) for name in ("olmo-2 heads", "gemma-3 mlp")]
    + [(name, "interpret", BF16) for name in ("gemma-3 heads", "phi-4-mini heads")],
)
def test_values_and_gradients(name, implementation, dtype):
    fused, expected, arguments = SMALL[name]
    check(fused, expected, implementation, *arguments(24, 64, 256, dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPS)
def test_error_is_at_most_twice_that_of_plain_jax(name):
    (fused, expected, arguments), d, n = OPS[name]
    args = arguments(2000, d, n, BF16)
    exact = harness.reference(with_gradients(expected), *args)
    ours = errors(jax.jit(with_gradients(functools.partial(fused, "mosaic")))(*args), exact)
    theirs = errors(jax.jit(with_gradients(expected))(*args), exact)
    ratios = {key: round(ours[key] / theirs[key], 2) for key in ours if ours[key] > 1e-6}
    print(f"error ratios of {name}: {ratios}")
    assert max(ratios.values()) <= 2


@pytest.mark.parametrize(
    ("name", "implementation"),
    [(name, "xla") for name in ("olmo-2 heads", "gemma-3 mlp")]
    + [pytest.param(name, "mosaic", marks=pytest.mark.gpu) for name in OPS],
)
def test_fp8(name, implementation):
    (fused, expected, arguments), d, n = OPS[name]
    shape = (64, 64, 256) if implementation == "xla" else (2000, d, n)
    fused = functools.partial(fused, precision="fp8")
    # One product in e4m3 is off by 0.04, and the MLP's gradients pass through five.
    check(fused, expected, implementation, *arguments(*shape, BF16), tolerance=0.12)


@pytest.mark.parametrize(
    ("implementation", "dtype"), [("xla", F32), pytest.param("mosaic", BF16, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("name", ["gemma-3 heads", "olmo-2 heads", "gemma-3 mlp"])
def test_frozen_weights_with_low_rank_pairs(name, implementation, dtype):
    fused, expected, arguments = SMALL[name]
    x, *rest = arguments(24, 64, 256, dtype)
    bases, vectors = [w for w in rest if w.ndim == 2], [v for v in rest if v.ndim == 1]
    pairs = [(weight(len(w), 4, F32), weight(4, w.shape[1], F32)) for w in bases]

    def adapted(i, x, pairs):
        frozen = [coda.freeze(w.astype(dtype)) for w in bases]
        ws = [coda.LowRank(w, *pair, 0.5) for w, pair in zip(frozen, pairs, strict=True)]
        return fused(i, x, *ws, *vectors)

    def merged(x, pairs):
        return expected(
            x, *(w + a @ b / 2 for w, (a, b) in zip(bases, pairs, strict=True)), *vectors
        )

    check(adapted, merged, implementation, x, pairs, tolerance=2 * harness.TOLERANCE[dtype])


# A head of 256 fills a warpgroup's registers twice over: with its result, and with the saved tile.
@pytest.mark.parametrize(
    ("name", "precision", "most"), [("gemma-3 heads", None, 320), ("phi-4-mini heads", "fp8", 128)]
)
def test_published_heads_compile_with_few_spills(name, precision, most, capfd):
    (fused, _, arguments), d, n = OPS[name]
    _, w, gain, _, qk_gain = arguments(8, d, n, BF16)

    def step(x, w):
        options = {"transposed": True, "precision": precision}
        y, pullback = jax.vjp(lambda w: fused("mosaic", x, w, gain, None, qk_gain, **options), w)
        return y, pullback(y)

    spills = compile_kernels(capfd, step, jax.ShapeDtypeStruct((16384, d), BF16), w.T)
    assert any(name.startswith("coda_rope") for name in spills)
    assert max(spills.values()) <= most, spills


@pytest.mark.parametrize("precision", [None, "fp8"])
@pytest.mark.parametrize("name", ["gemma-3 heads", "gemma-3 mlp"])
def test_published_shapes_fit_the_kernel(name, precision):
    (fused, _, arguments), d, n = OPS[name]
    args = jax.eval_shape(lambda: arguments(8, d, n, BF16))
    x = jax.ShapeDtypeStruct((16384, d), BF16)
    found = coda.explain(functools.partial(fused, "mosaic", precision=precision), x, *args[1:])
    products = [launch for launch in found.forward + found.backward if launch.shape[2]]
    assert {launch.reason for launch in products if not launch.config} == {"no epilogue"}


X, W, TABLE = jnp.zeros((4, 64), BF16), jnp.zeros((64, 64)), jnp.zeros((4, 32))
NORM = coda.RMSNorm(W[0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: coda.linear_rope(X, W, None), "head_size must be given"),
        (lambda: coda.linear_rope(X, W, TABLE, head_size=48), "head_size must .* divides w's 64"),
        (lambda: coda.linear_rope(X, W, TABLE, head_size=16), "at most head_size = 16"),
        (lambda: coda.linear_rope(X, W, TABLE, head_norm=NORM, projection_norm=NORM), "not both"),
        (
            lambda: coda.linear_rope(X, W[:, :32], TABLE, projection_norm=NORM),
            r"projection_norm.weight must have shape \(32,\)",
        ),
        (lambda: coda.linear_glu(X, W, W, activation="gelu"), "activation must be a function"),
        (lambda: coda.linear_residual(X, W, X, scale=W[0, 0]), "scale must be a finite Python"),
        (lambda: coda.linear_norm_residual(X, W, None, X), "norm must be a coda.RMSNorm"),
        (lambda: coda.linear_norm_residual(X, W, NORM, X[:2]), "residual must have shape"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(call)
