"""The step and the optimizer, on a bigram model."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from coda_jax.models.training import TrainState, fsdp_sharding, make_train_step
from coda_jax.models.training.optimizer import make_optimizer, make_schedule
from coda_jax.models.training.recipe import Optimization
from tests.numerics import assert_close

RECIPE = Optimization(
    steps=8,
    learning_rate=1.0,
    warmup_steps=3,
    schedule="constant",
    weight_decay=0.1,
    clip_norm=1.0,
)
TABLE = np.random.default_rng(0).normal(size=(7, 7)).astype(np.float32)


def summed_loss(table, batch):
    labels = batch["labels"]
    losses = optax.softmax_cross_entropy_with_integer_labels(
        table[batch["tokens"]], jnp.maximum(labels, 0)
    )
    return jnp.where(labels == -100, 0, losses).sum()


def descend(batch):
    """The gradient and the metrics of one step."""
    optimizer, table = optax.sgd(1.0), jnp.array(TABLE)
    step = make_train_step(summed_loss, optimizer)
    state, metrics = step(TrainState(table, optimizer.init(table)), batch)
    assert table.is_deleted()
    return TABLE - state.params, metrics


@pytest.mark.parametrize("shape", [(2, 1, 128), (1, 2, 128)])
def test_micro_batches_of_3_and_125_tokens_equal_the_joined_batch(shape):
    tokens, labels = np.random.default_rng(1).integers(7, size=(2, 2, 128))
    labels[0, 3:] = labels[1, 125:] = -100
    batch = {"tokens": tokens, "labels": labels}
    loss, expected = jax.value_and_grad(lambda table: summed_loss(table, batch) / 128)(TABLE)
    gradient, metrics = descend(jax.tree.map(lambda array: array.reshape(shape), batch))
    assert_close(gradient, expected, 1e-5)
    assert_close(
        metrics,
        {"loss": loss, "grad_norm": jnp.linalg.norm(expected), "tokens": np.int32(128)},
        1e-5,
    )


def test_a_batch_without_targets_changes_nothing():
    shape = (2, 1, 4)
    gradient, metrics = descend({"tokens": np.zeros(shape, int), "labels": np.full(shape, -100)})
    assert not gradient.any()
    assert metrics == {"loss": 0, "grad_norm": 0, "tokens": 0}


@pytest.mark.parametrize(
    ("schedule", "decay"),
    [
        ("constant", [1, 1, 1, 1, 1]),
        ("linear", [1, 0.775, 0.55, 0.325, 0.1]),
        ("cosine", [1, 0.868198, 0.55, 0.231802, 0.1]),
    ],
)
def test_schedules(schedule, decay):
    rates = make_schedule(dataclasses.replace(RECIPE, schedule=schedule))(jnp.arange(8))
    np.testing.assert_allclose(rates, [0.25, 0.5, 0.75, *decay], rtol=1e-5)


def test_weight_decay_spares_vectors_and_clipping_comes_first():
    optimizer = make_optimizer(dataclasses.replace(RECIPE, warmup_steps=0))
    params = {"matrix": jnp.ones((1, 1)), "vector": jnp.ones(1)}
    updates, _ = optimizer.update(optax.tree.zeros_like(params), optimizer.init(params), params)
    assert_close(updates, {"matrix": np.array([[-0.1]]), "vector": np.zeros(1)}, 1e-6)
    grads = {"matrix": jnp.full((1, 1), 30.0), "vector": jnp.full(1, 40.0)}
    _, state = optimizer.update(grads, optimizer.init(params), params)
    expected = {"matrix": np.array([[0.06]]), "vector": np.array([0.08])}
    assert_close(optax.tree.get(state, "mu"), expected, 1e-6)


@pytest.mark.parametrize(
    ("shape", "spec"),
    [
        ((14336, 4096), P("data", None)),
        ((4096, 14336), P(None, "data")),
        ((50257, 768), P(None, "data")),
        ((7, 9), P(None, None)),
        ((4096,), P(None)),
        ((), P()),
    ],
)
def test_fsdp_sharding(shape, spec):
    array = jax.ShapeDtypeStruct(shape, jnp.float32)
    assert fsdp_sharding(AbstractMesh((8,), ("data",)), array).spec == spec
