"""The model on four devices gives one device's loss and gradients, and moves no activations."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from coda_jax.models import layers, reference
from tests.models.helpers import batch, bind, build, runs, tiny
from tests.numerics import assert_close

CONFIG = tiny(vocab_size=96, model_type="qwen3", attention_bias=True, tie_word_embeddings=True)
# No parameter has a dimension that 13 divides, so the length marks the activations.
LENGTH = 13
TOKENS, LABELS = batch(CONFIG, (4, LENGTH))
# Each device counts a different number of tokens.
SEGMENT_IDS = runs([(1, 13)], [(1, 5), (2, 8)], [(1, 2), (0, 11)], [(0, 13)])
BATCH = TOKENS, LABELS, SEGMENT_IDS

LAYOUTS = {
    "replicated": lambda a: jax.P(),
    "first axis": lambda a: jax.P("data"),
    "last axis": lambda a: jax.P(*[None] * (a.ndim - 1), "data"),
}

pytestmark = [
    pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices"),
    pytest.mark.usefixtures("exact_float32"),
]


@pytest.fixture(scope="module")
def model():
    return build(CONFIG)


@pytest.fixture(scope="module")
def expected(model):
    def loss(params):
        return reference.loss(CONFIG, params, TOKENS, LABELS, segment_ids=SEGMENT_IDS)

    with jax.default_matmul_precision("highest"):
        return jax.device_get(jax.jit(jax.value_and_grad(loss))(layers.parameters(model)))


def make_mesh(axis_type):
    return jax.make_mesh((4,), ("data",), (axis_type,), devices=jax.devices()[:4])


def collective_shapes(hlo):
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    results = " ".join(re.findall(rf"= (.*?) (?:{kinds})(?:-start)?\(", hlo))
    return [[int(n) for n in dims.split(",")] for dims in re.findall(r"\[([\d,]+)\]", results)]


@pytest.mark.parametrize(
    ("axis_type", "layout"),
    [
        (AxisType.Explicit, "first axis"),
        (AxisType.Explicit, "last axis"),
        (AxisType.Auto, "replicated"),
        (AxisType.Auto, "first axis"),
    ],
)
def test_under_a_mesh(model, expected, axis_type, layout):
    def loss(params, tokens, labels, segment_ids):
        return bind(model, params).loss(tokens, labels, segment_ids=segment_ids)

    params = layers.parameters(model)
    with jax.set_mesh(make_mesh(axis_type)):
        params = jax.device_put(params, jax.tree.map(LAYOUTS[layout], params))
        inputs = jax.device_put(BATCH, jax.P("data"))
        step = jax.jit(jax.value_and_grad(loss)).lower(params, *inputs).compile()
        assert_close(step(params, *inputs), expected, 2e-5)
    shapes = collective_shapes(step.as_text())
    assert shapes and not [shape for shape in shapes if np.prod(shape) % LENGTH == 0]


def test_logits_with_default_positions_stay_on_their_device(model):
    plain = jax.jit(lambda params: reference.logits(CONFIG, params, TOKENS))
    expected = plain(layers.parameters(model))
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        inputs = jax.device_put(model, jax.P()), jax.device_put(TOKENS, jax.P("data"))
        logits = jax.jit(lambda model, tokens: model(tokens))(*inputs)
    assert logits.sharding.shard_shape(logits.shape) == (1, LENGTH, 96)
    assert_close(logits, expected, 2e-5)


@pytest.mark.parametrize("packed", [False, True])
def test_inside_the_users_shard_map(model, expected, packed):
    def total(params, tokens, labels, segment_ids):
        # Whole rows are one document, and take the positions that every device shares.
        inputs = {"segment_ids": segment_ids} if packed else {}
        local = bind(model, params).loss(tokens, labels, reduction="sum", **inputs)
        return jax.lax.psum(local, "data") / jax.lax.psum(jnp.sum(segment_ids != 0), "data")

    params, inputs = layers.parameters(model), BATCH
    if not packed:
        inputs = TOKENS, LABELS, np.ones_like(TOKENS)
        plain = jax.value_and_grad(lambda params: reference.loss(CONFIG, params, TOKENS, LABELS))
        expected = jax.jit(plain)(params)
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        specs = (jax.P(), *[jax.P("data")] * 3)
        sharded = jax.shard_map(total, in_specs=specs, out_specs=jax.P(), check_vma=True)
        found = jax.jit(jax.value_and_grad(sharded))(*jax.device_put((params, *inputs), specs))
    assert_close(found, expected, 2e-5)
