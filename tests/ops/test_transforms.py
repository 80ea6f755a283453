"""The ops under vmap, scan, checkpoint, export and other modes of differentiation."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import coda_jax as coda
from tests import harness
from tests.harness import (
    BF16,
    F32,
    IMPLEMENTATIONS,
    check,
    compiled,
    lower_for_cuda,
    normal,
    weight,
)
from tests.numerics import assert_close
from tests.ops.plain import CASES

everywhere = pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
MLP, SWIGLU = CASES["mlp"], CASES["norm-swiglu"]


def stacked(count, make):
    return jax.tree.map(lambda *xs: jnp.stack(xs), *(make() for _ in range(count)))


def looped(fn, axes):
    """What `vmap` means, as a Python loop."""

    def loop(*args):
        size = len(args[axes.index(0)])
        rows = [
            [x[i] if axis == 0 else x for x, axis in zip(args, axes, strict=True)]
            for i in range(size)
        ]
        return jax.tree.map(lambda *xs: jnp.stack(xs), *(fn(*row) for row in rows))

    return loop


@everywhere
@pytest.mark.parametrize(
    "axes", [(0, None, None, None), (None, None, 0, 0)], ids=["rows", "weights"]
)
def test_vmap(implementation, axes):
    many = stacked(2, lambda: SWIGLU.arguments(5, 64, BF16))
    args = [x if axis == 0 else x[0] for x, axis in zip(many, axes, strict=True)]

    def fused(i, *args):
        return jax.vmap(functools.partial(SWIGLU.fused, i), axes)(*args)

    check(fused, looped(SWIGLU.plain, axes), implementation, *args)


@everywhere
def test_nested_vmap_of_grad_with_a_column_sum(implementation):
    x, w, bias = normal(2, 2, 5, 64), stacked(2, lambda: weight(64, 64)), normal(64, dtype=F32)

    def per_example(layer, mapper):
        gradient = jax.grad(lambda *a: jnp.sin(layer(*a).astype(F32)).sum(), (0, 1, 2))
        return mapper(mapper(gradient, (0, None, None)), (0, 0, None))

    def build(i):
        @coda.chain
        def layer(x, w, bias):
            return coda.linear(coda.linear(x, w, bias=bias, implementation=i), w, implementation=i)

        return per_example(layer, jax.vmap)

    expected = harness.reference(
        per_example(lambda x, w, b: (x @ w + b[None]) @ w, looped), x, w, bias
    )
    assert_close(harness.run(build, implementation, x, w, bias), expected, harness.TOLERANCE[BF16])


def test_vmap_over_activations_is_one_launch_on_more_rows():
    x, *rest = SWIGLU.arguments(8, 64, BF16)
    mapped = jax.vmap(lambda x: SWIGLU.fused("mosaic", x, *rest))
    (launch,) = coda.explain(mapped, jnp.stack([x] * 3)).forward
    assert launch.shape == (24, 128, 64)


@compiled
def test_vmap_of_the_loss_gradient(implementation):
    x, w, labels = normal(3, 8, 64), weight(64, 100), jnp.arange(24).reshape(3, 8)
    x = x.at[1].multiply(60)  # Only this example needs the overflow recovery.
    loss = functools.partial(coda.linear_cross_entropy, implementation=implementation)
    gradient, axes = jax.value_and_grad(loss, (0, 1)), (0, None, 0)
    found = jax.jit(jax.vmap(gradient, axes))(x, w, labels)
    assert_close(found, looped(jax.jit(gradient), axes)(x, w, labels), 1e-3)


def stack_of_layers(i, x, layers, wrap):
    @coda.chain
    def layer(stream, weights):
        gamma, gate, up, down = weights
        h = coda.linear_swiglu(stream, gate, up, norm=coda.RMSNorm(gamma, 1e-5), implementation=i)
        return coda.linear_residual(h, down, stream, implementation=i), None

    return lax.scan(wrap(layer), coda.Stream(x), layers)[0].value


def plain_stack(x, layers):
    for weights in zip(*layers, strict=True):
        x = MLP.plain(x, *weights)
    return x


@pytest.mark.parametrize(
    ("implementation", "wrap"),
    [
        ("xla", jax.checkpoint),
        ("interpret", lambda f: f),  # The interpreter's callbacks cannot be rematerialised.
        pytest.param("mosaic", jax.checkpoint, marks=pytest.mark.gpu),
    ],
)
def test_scan_over_layers(implementation, wrap):
    x, layers = normal(16, 64), stacked(2, lambda: MLP.arguments(16, 64, BF16)[1:])
    check(functools.partial(stack_of_layers, wrap=wrap), plain_stack, implementation, x, layers)


def test_a_checkpoint_policy_saves_named_values():
    args = MLP.arguments(16, 64, BF16)

    def launches(*names):
        policy = jax.checkpoint_policies.save_only_these_names(*names)
        fn = jax.checkpoint(functools.partial(MLP.fused, "mosaic"), policy=policy)
        assert "mosaic_gpu" in lower_for_cuda(harness.with_gradients(fn), *args).as_text()
        return sum(launch.config is not None for launch in coda.explain(fn, *args).backward)

    assert (launches(), launches("coda_swiglu")) == (3, 2)


@compiled
def test_export(implementation):
    args = MLP.arguments(16, 64, BF16)
    fn = jax.jit(harness.with_gradients(functools.partial(MLP.fused, implementation)))
    restored = jax.export.deserialize(jax.export.export(fn)(*args).serialize())
    assert_close(restored.call(*args), fn(*args), 0)


def test_the_kernels_export_without_a_gpu():
    fn = jax.jit(harness.with_gradients(functools.partial(MLP.fused, "mosaic")))
    exported = jax.export.export(fn, platforms=["cuda"])(*MLP.arguments(16, 64, BF16))
    assert "mosaic_gpu" in jax.export.deserialize(exported.serialize()).mlir_module()


def language_model(implementation, x, *weights):
    h = MLP.fused(implementation, x, *weights)
    return coda.linear_cross_entropy(
        h, weights[1], jnp.arange(len(x)), implementation=implementation
    )


def plain_language_model(x, *weights):
    return -jnp.diagonal(jax.nn.log_softmax(MLP.plain(x, *weights) @ weights[1])).mean()


MODES = {
    "forward": lambda f: lambda x: jax.jvp(f, (x,), (x,))[1],
    "jacfwd": jax.jacfwd,
    "forward-over-reverse": lambda f: lambda x: jax.jvp(jax.grad(f), (x,), (x,))[1],
    "reverse-over-reverse": lambda f: jax.grad(lambda x: jnp.square(jax.grad(jax.jit(f))(x)).sum()),
}


@pytest.mark.parametrize("mode", MODES)
def test_other_derivatives_say_what_to_use_and_that_works(mode):
    x, *weights = MLP.arguments(8, 32, F32)
    for implementation in ("xla", "mosaic"):
        for fn in (language_model, lambda *a: MLP.fused(*a).sum()):
            derivative = MODES[mode](lambda x, f=fn, i=implementation: f(i, x, *weights))
            with pytest.raises(TypeError, match='implementation="autodiff"'):
                lower_for_cuda(derivative, x.astype(BF16))
    found = harness.reference(MODES[mode](lambda x: language_model("autodiff", x, *weights)), x)
    assert_close(
        found, harness.reference(MODES[mode](lambda x: plain_language_model(x, *weights)), x), 1e-4
    )


def test_one_jitted_function_differentiated_in_several_ways():
    x, *weights = MLP.arguments(8, 32, F32)

    def uses(model):
        def total(x, gate, down):
            frozen_input = model(lax.stop_gradient(x), weights[0], gate, *weights[2:])
            return frozen_input + 2 * model(x, *weights) + 3 * model(x, *weights[:3], down)

        return jax.grad(total, (0, 1, 2))

    def chunked(x, *weights):
        h = MLP.fused("xla", x, *weights)
        options = {"chunk_size": 4, "implementation": "xla"}
        return coda.linear_cross_entropy(h, weights[1], jnp.arange(len(x)), **options)

    args = x, weights[1], weights[3]
    found = harness.reference(uses(jax.jit(chunked)), *args)
    assert_close(found, harness.reference(uses(plain_language_model), *args), 1e-4)


def test_the_kernels_lower_in_a_program_with_64_bit_types():
    def loss(x, w, labels):
        options = {"implementation": "mosaic", "precision": "fp8"}
        hidden = coda.linear_swiglu(x, w, w, **options)
        return coda.linear_cross_entropy(hidden, w, labels, return_stats=True, **options)[0]

    args = normal(64, 128), weight(128, 128, F32)
    with jax.enable_x64(True):
        text = lower_for_cuda(jax.grad(loss, (0, 1)), *args, jnp.arange(64)).as_text()
    assert "coda_swiglu_backward" in text and "coda_cast" in text
