"""Frozen weights and low-rank adapters, as further terms of a product."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType

import coda_jax as coda
from coda_jax.runtime import low_rank
from tests.fp8 import layer
from tests.harness import (
    BF16,
    F16,
    F32,
    KERNELS,
    check,
    lower_for_cuda,
    normal,
    reference,
    run,
    weight,
    with_gradients,
)
from tests.numerics import assert_close
from tests.ops.plain import EPS
from tests.ops.plain import norm as plain_norm
from tests.ops.test_sharding import mesh_of

pytestmark = pytest.mark.filterwarnings("ignore:this device has no FP8")
RANKS = {"q": 4, "v": 16, "up": 8, "down": 3}  # The gate has no adapter.
SCALE = 2.0


def problem(dtype=BF16, transposed=True, rows=(2, 16)):
    x, base = layer.arguments(rows, dtype=dtype, transposed=transposed)
    base = {name: w if name == "gain" else w.astype(dtype) for name, w in base.items()}

    def pair(name, rank):
        k, n = base[name].shape[:: -1 if transposed else 1]
        return weight(k, rank, F32, transposed), 0.2 * weight(rank, n, F32, transposed)

    return base, x, {name: pair(name, rank) for name, rank in RANKS.items()}


def fused(base, implementation, x, adapters, precision=None, transposed=True):
    freeze = functools.partial(coda.freeze, transposed=transposed, precision=precision)
    p = {name: w if name == "gain" else freeze(w) for name, w in base.items()}
    p |= {name: coda.LowRank(p[name], *adapters[name], SCALE) for name in RANKS}
    p["gain"] = adapters.get("gain", p["gain"])
    return layer.fused(implementation, x, p, precision, transposed)


def plain(base, x, adapters, transposed=True):
    p = {name: w.astype(F32) for name, w in base.items()}
    for name in RANKS:
        a, b = adapters[name]
        p[name] += SCALE * (b @ a if transposed else a @ b)
    return layer.plain(x, p | {"gain": adapters.get("gain", p["gain"])}, transposed)


def both(base, **options):
    layout = {"transposed": options.get("transposed", True)}
    return functools.partial(fused, base, **options), functools.partial(plain, base, **layout)


@pytest.mark.parametrize("implementation", KERNELS)
def test_adapters_on_the_kernel(implementation):
    base, *args = problem()
    check(*both(base), implementation, *args, tolerance=1.2e-2)


@pytest.mark.parametrize(("dtype", "transposed"), [(F32, True), (F32, False), (F16, True)])
def test_adapters_and_a_trained_gain(dtype, transposed):
    base, x, adapters = problem(dtype, transposed)
    args = x, adapters | {"gain": base["gain"]}
    check(
        *both(base, transposed=transposed), "xla", *args, tolerance=2e-3 if dtype == F16 else None
    )


@pytest.mark.parametrize("implementation", KERNELS)
def test_adapters_on_an_fp8_base(implementation):
    base, *args = problem()
    ours, theirs = both(base, precision="fp8")

    def build(i):
        return with_gradients(functools.partial(ours, i))

    found, recipe = (run(build, i, *args) for i in (implementation, "xla"))
    layer.assert_same_recipe(
        implementation, found, recipe, reference(with_gradients(theirs), *args)
    )


def siblings(implementation, x, bases, pairs):
    """Two adapted projections of one normalised input, with `[K, N]` weights."""
    norm = coda.RMSNorm(jnp.ones(x.shape[-1]), eps=EPS)

    @coda.chain
    def project(x, bases, pairs):
        adapted = (
            coda.LowRank(coda.freeze(w), *pair) for w, pair in zip(bases, pairs, strict=True)
        )
        return [coda.linear(x, w, norm=norm, implementation=implementation) for w in adapted]

    return project(x, bases, pairs)


def plain_siblings(x, bases, pairs):
    unit = plain_norm(x, jnp.ones(x.shape[-1]))
    return [unit @ (w + a @ b) for w, (a, b) in zip(bases, pairs, strict=True)]


def sibling_problem(ranks, dtype=BF16):
    pairs = [(weight(64, rank, F32), weight(rank, 72, F32)) for rank in ranks]
    return normal(4, 24, 64, dtype=dtype, scale=30), [weight(64, 72, dtype) for _ in ranks], pairs


@pytest.mark.parametrize("implementation", KERNELS)
@pytest.mark.parametrize(
    ("ranks", "dtype", "kernels"), [((5, 12), F16, 2), ((64, 64), BF16, 2), ((40, 40), BF16, 1)]
)
def test_one_kernel_gives_both_gradients_of_an_adapter(implementation, ranks, dtype, kernels):
    x, bases, pairs = sibling_problem(ranks, dtype)

    def ours(implementation, x, pairs):
        return siblings(implementation, x, bases, pairs)

    check(ours, lambda x, pairs: plain_siblings(x, bases, pairs), implementation, x, pairs)
    found = coda.explain(functools.partial(ours, "mosaic"), x, pairs).backward
    assert sum("adapter_gradients" in launch.name for launch in found) == kernels


def pairs_gradient(fn, x, bases, pairs):
    def loss(pairs):
        return sum(jnp.sin(y.astype(F32)).sum() for y in fn(x, bases, pairs))

    return jax.grad(loss)(pairs)


@pytest.mark.parametrize("implementation", KERNELS)
def test_adapter_gradients_for_each_example(implementation):
    def each(fn):
        return jax.vmap(functools.partial(pairs_gradient, fn), (0, None, None))

    args = sibling_problem((8,))
    found = run(lambda i: each(functools.partial(siblings, i)), implementation, *args)
    assert_close(found, reference(each(plain_siblings), *args), 2e-2)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=str)
@pytest.mark.parametrize("how", ["jit", "shard_map", "vmap"])
def test_adapter_gradients_on_a_mesh(how, kind, monkeypatch):
    """The interpreter takes one device, so two products stand in for the kernel's values."""

    def stand_in(d, u, b, *, ranks, **_):
        d, own = d.astype(F32), slice(ranks.start, ranks.stop)
        return d @ b[:, own], d.T @ u[:, own]

    def gradient(fn):
        whole = functools.partial(pairs_gradient, fn)
        return jax.vmap(whole, (0, None, None)) if how == "vmap" else whole

    def ours(implementation):
        fn = gradient(functools.partial(siblings, implementation))
        return jax.shard_map(fn, in_specs=specs, out_specs=jax.P()) if how == "shard_map" else fn

    args, specs = sibling_problem((8,)), (jax.P("data"), jax.P(), jax.P())
    expected = reference(gradient(plain_siblings), *args)
    with jax.set_mesh(mesh_of(kind)):
        args = jax.device_put(args, specs)
        assert "adapter_gradients" in lower_for_cuda(ours("mosaic"), *args).as_text()
        monkeypatch.setattr(low_rank, "kernel_for", lambda *_: "xla")
        monkeypatch.setattr(low_rank, "both_gradients", stand_in)
        assert_close(jax.jit(ours("xla"))(*args), expected, 2e-2)


def test_a_base_that_is_an_array_is_trained_too():
    def adapted(implementation, x, w, a, b, gain):
        norm = coda.RMSNorm(gain)
        return coda.linear(x, coda.LowRank(w, a, b), norm=norm, implementation=implementation)

    def merged(x, w, a, b, gain):
        unit = x * jax.lax.rsqrt(jnp.mean(x * x, 1, keepdims=True) + 1e-6)
        return (unit * gain[None]) @ (w + a @ b)

    weights = weight(32, 48, F32), weight(32, 4, F32), weight(4, 48, F32), normal(32, dtype=F32)
    check(adapted, merged, "xla", normal(8, 32, dtype=F32), *weights)


def test_sharded_rows_and_adapters():
    (base, x, adapters), mesh = problem(F32, rows=(4, 8)), mesh_of(AxisType.Explicit)
    adapters = {name: (a[:2], b[:, :2]) for name, (a, b) in adapters.items()}

    def gradient(fn, base, x, adapters):
        return jax.grad(lambda a: jnp.sin(fn(base, x=x, adapters=a)).sum())(adapters)

    expected = reference(functools.partial(gradient, plain), base, x, adapters)
    specs = dict.fromkeys(RANKS, (jax.P(None, "data"), jax.P("data")))
    with jax.set_mesh(mesh):
        args = *jax.device_put((base, x), jax.P("data")), jax.device_put(adapters, specs)
        found = jax.jit(
            functools.partial(gradient, functools.partial(fused, implementation="xla"))
        )(*args)
    assert_close(found, expected, 2e-5)


@pytest.mark.parametrize("precision", [None, "fp8"])
def test_the_base_is_read_in_place_and_siblings_share_one_projection(precision):
    base, x, adapters = problem()
    freeze = functools.partial(coda.freeze, transposed=True, precision=precision)
    held = {name: w if name == "gain" else freeze(w) for name, w in base.items()}

    def step(x, adapters):
        p = held | {name: coda.LowRank(held[name], *adapters[name]) for name in RANKS}
        return layer.fused("mosaic", x, p, precision)

    found = coda.explain(step, x, adapters)
    assert sum(launch.name.startswith("coda_low_rank") for launch in found.forward) == 4
    assert not [kept for kept in found.saved if kept.shape in {w.shape for w in base.values()}]
    casts = [launch.loads[0] for launch in found.backward if launch.name.startswith("coda_cast")]
    assert "bfloat16[32,256]" not in casts, "the widest gradient has a pass"
    gradients = [launch.shape for launch in found.backward if "weight_gradient" in launch.name]
    assert len(gradients) == 4 and all(64 in shape[:2] for shape in gradients)
    assert sum("adapter_gradients" in launch.name for launch in found.backward) == 5
    assert not [
        launch
        for launch in found.backward
        if launch.name.startswith("coda_input_gradient") and launch.shape[2] == 64
    ]


def test_a_frozen_weight_comes_back():
    w = weight(128, 64)
    assert coda.freeze(w).array() is w
    for transposed in (False, True):
        frozen = coda.freeze(w, transposed=transposed, precision="fp8")
        assert frozen.shape == w.shape
        assert_close(frozen.array(), w, 0.03)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda w: coda.LowRank(w, w[:8, :2], w[:2]), r"w\.a must have shape \[16, N\]"),
        (lambda w: coda.LowRank(w, w[:, :2], w[:3]), r"w\.b must have shape \(2, 16\)"),
        (lambda w: coda.freeze(w, transposed=True), "frozen with transposed=True"),
        (lambda w: coda.freeze(w, precision="fp8"), 'needs precision="fp8"'),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ValueError, match=message):
        coda.linear(normal(4, 16), make(normal(16, 16)))
