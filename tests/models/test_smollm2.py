"""A published checkpoint, read from the hub."""

import json
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from coda_jax.models import Llama, layers, pretrained
from coda_jax.models.presets import PRESETS

RECORD = json.loads((Path(__file__).parent / "fixtures" / "smollm2.json").read_text())
TOKENS, LABELS = np.array([RECORD["tokens"][:-1]]), np.array([RECORD["tokens"][1:]])

pytestmark = pytest.mark.network


@pytest.mark.usefixtures("exact_float32")
def test_losses_on_real_text_match_transformers():
    assert (pretrained.resolve(RECORD["hub_id"]) / "tokenizer.json").is_file()
    model = Llama.from_pretrained(RECORD["hub_id"], dtype=jnp.float32)
    assert model.config == PRESETS["smollm2-135m"]
    losses = jax.jit(lambda model: model.loss(TOKENS, LABELS, reduction="none"))(model)
    np.testing.assert_allclose(losses[0], RECORD["losses"], rtol=0, atol=1e-3)


def test_fine_tuning_lowers_the_loss_and_the_export_keeps_the_result(tmp_path):
    model = Llama.from_pretrained(RECORD["hub_id"])
    optimizer = nnx.Optimizer(model, optax.adamw(2e-5), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda model: model.loss(TOKENS, LABELS))(model)
        optimizer.update(model, grads)
        return loss

    losses = [float(step(model, optimizer)) for _ in range(4)]
    print("losses", losses)
    assert losses[0] == pytest.approx(np.mean(RECORD["losses"]), rel=0.03)
    assert np.all(np.diff(losses) < 0)
    model.save_pretrained(tmp_path)
    loaded = Llama.from_pretrained(tmp_path)
    chex.assert_trees_all_equal(layers.parameters(loaded), layers.parameters(model))
