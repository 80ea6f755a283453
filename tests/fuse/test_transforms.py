"""`fuse` inside and round JAX's transformations, and on meshes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType

import coda_jax as coda
from tests.fuse.helpers import (
    EXACT,
    assert_same,
    in_bfloat16,
    kinds,
    notes,
    results,
    rms_norm,
    words,
)
from tests.harness import F32, normal, weight, with_gradients
from tests.numerics import assert_close

BLOCK = ["RMSNorm, projection, gate", "projection, residual"]


def block(p, x):
    gate, up = jnp.split(checkpoint_name(rms_norm(x, p["gain"]) @ p["up"], "up"), 2, axis=-1)
    return x + (jax.nn.silu(gate) * up) @ p["down"]


def loss(p, x, labels):
    logits = rms_norm(block(p, x), p["gain"]) @ p["up"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def parameters():
    return {"gain": normal(16, dtype=F32), "up": weight(16, 64, F32), "down": weight(32, 16, F32)}


def stacked():
    return jax.tree.map(lambda *xs: np.stack(xs), parameters(), parameters())


@pytest.fixture
def args():
    return parameters(), normal(4, 3, 16, dtype=F32), np.arange(12).reshape(4, 3)


def test_it_runs_eagerly_on_numpy_arrays_with_keywords_and_static_values():
    def fn(p, *, x, layers, name):
        for _ in range(layers):
            x = block(p, x)
        return {"name": name, "x": x, "none": None}

    p, x = jax.device_get((parameters(), normal(16, dtype=F32)))
    found = coda.fuse(fn, "xla")(p, x=x, layers=2, name="last")
    assert (found["name"], found["none"]) == ("last", None)
    assert_close(found["x"], jax.jit(block)(p, jax.jit(block)(p, x)), EXACT)


def test_a_closure_over_traced_weights_has_their_gradients(args):
    p, x, labels = args

    def closed(wrap, p):
        return wrap(lambda: loss(p, x, labels))()

    found = results(functools.partial(closed, lambda f: coda.fuse(f, "xla")), p)
    assert_close(found, results(functools.partial(closed, lambda f: f), p), EXACT)


def test_gradients_for_each_sample_and_each_model(args):
    def gradients(fn):
        each_sample = jax.vmap(jax.grad(fn), (None, 0, 0))
        return jax.jit(jax.vmap(each_sample, (0, None, None)))(p, *args[1:])

    p = stacked()
    assert_close(gradients(coda.fuse(loss, "xla")), gradients(loss), EXACT)


def test_forward_mode_works_with_the_autodiff_implementation(args):
    def tangent(fn):
        return jax.jit(lambda p: jax.jvp(lambda p: fn(p, *args[1:]), (p,), (p,)))(args[0])

    assert_close(tangent(coda.fuse(loss, "autodiff")), tangent(loss), EXACT)


def test_a_function_that_takes_its_own_gradient_or_is_fused_already(args):
    expected = jax.jit(jax.grad(loss))(*args)
    assert_close(jax.jit(coda.fuse(jax.grad(loss), "xla"))(*args), expected, EXACT)
    twice = coda.fuse(coda.fuse(loss, "xla"), "xla")
    assert_close(jax.jit(jax.grad(twice))(*args), expected, EXACT)


def test_it_looks_inside_a_while_loop(args):
    def fn(p, x):
        def step(state):
            return state[0] + 1, block(jax.tree.map(lambda w: w[state[0]], p), state[1])

        return lax.while_loop(lambda state: state[0] < 2, step, (0, x))[1]

    fused, given = coda.fuse(fn, "xla"), (stacked(), args[1])
    assert_close(jax.jit(fused)(*given), jax.jit(fn)(*given), EXACT)
    assert words(notes(fused, *given)) == BLOCK


def test_a_scan_keeps_its_direction_and_its_stacked_results(args):
    def fn(p, x):
        return lax.scan(lambda x, p: (block(p, x), x.sum(-1)), x, p, reverse=True)

    assert words(assert_same(fn, stacked(), args[1])) == BLOCK


@pytest.mark.parametrize(
    ("policy", "recomputed"),
    [
        (None, ["glu"]),
        (jax.checkpoint_policies.save_only_these_names("another"), ["glu"]),
        (jax.checkpoint_policies.save_only_these_names("up"), []),
        (jax.checkpoint_policies.dots_with_no_batch_dims_saveable, []),
    ],
)
def test_a_checkpoint_recomputes_what_its_policy_says(policy, recomputed, args):
    fused = coda.fuse(jax.checkpoint(block, policy=policy), "mosaic")
    found = coda.explain(fused, *in_bfloat16(args[:2]))
    again = [one for one in found.backward if "backward" not in one.name]
    assert kinds(again, "mosaic") == recomputed
    assert any(x.shape[-1:] == (32,) for x in found.saved) == (not recomputed)


def mesh_of(axis_type, **sizes):
    types = (axis_type,) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), types, devices=jax.devices("cpu"))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_sharded_rows_give_one_devices_gradients_and_are_never_gathered(axis_type, args):
    expected = results(loss, *args)
    with jax.set_mesh(mesh_of(axis_type, data=4)):
        placed = jax.device_put(args[0], jax.P()), *jax.device_put(args[1:], jax.P("data"))
        compiled = jax.jit(with_gradients(coda.fuse(loss, "xla"))).lower(*placed).compile()
        assert_close(compiled(*placed), expected, EXACT)
    assert "all-gather" not in compiled.as_text()


def test_it_looks_inside_shard_map(args):
    def fn(*args):
        specs = {"in_specs": (jax.P(), jax.P("data"), jax.P("data")), "out_specs": jax.P()}
        return jax.shard_map(lambda *a: lax.pmean(loss(*a), "data"), **specs)(*args)

    with jax.set_mesh(mesh_of(AxisType.Auto, data=4)):
        found = words(assert_same(fn, *jax.device_get(args)))
    assert found == [*BLOCK, "RMSNorm, projection, cross-entropy"]


def test_tensor_parallel_products_are_left_alone(args):
    def fn(p, x):
        h = lax.with_sharding_constraint(x @ p["up"], jax.P("data", None, "model"))
        return jnp.tanh(x @ p["down"].T), jnp.tanh(h)

    with jax.set_mesh(mesh_of(AxisType.Auto, data=2, model=2)):
        first, second = assert_same(fn, *jax.device_get(args[:2]))
    assert "no tensor parallelism" in first.reason
    assert (first.fused, second.fused) == ((), ("projection", "activation"))
