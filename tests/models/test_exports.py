"""Loads exports in `transformers` and PEFT. `TORCH_PYTHON` names an interpreter that has them."""

import json
import os
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from coda_jax.models import Llama
from tests.models.fixtures import seeded
from tests.models.helpers import (
    FIXTURES,
    NEWER_FAMILIES,
    RECORDS,
    adapted,
    assert_as_recorded,
    build,
    tiny,
    write_checkpoint,
)
from tests.numerics import assert_close

TOKENS = seeded.tokens(97, 41)
ADAPTERS = {
    "llama-biased": {"train": ("o_proj.bias", "norm")},
    "gemma3": {"targets": ("q_proj", "layers.1.mlp")},
    "gemma3-text": {"targets": ("all-linear", "embed_tokens", "lm_head")},
    "olmo3": {},
    "phi4-mini-long": {"rslora": True},
    "smollm3": {"targets": "layers.1", "train": "*layernorm"},
    "granite": {"targets": ("all-linear", "lm_head")},
    "qwen3": {"train": "embed_tokens"},
}

pytestmark = [
    pytest.mark.skipif("TORCH_PYTHON" not in os.environ, reason="needs TORCH_PYTHON"),
    pytest.mark.usefixtures("exact_float32"),
    pytest.mark.filterwarnings("ignore:reading only the text model"),
]


def in_transformers(models):
    """Checks the logits that each folder gives there, and returns its losses and gradients."""
    command = [os.environ["TORCH_PYTHON"], FIXTURES / "make.py", *models]
    lines = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()
    logits = jax.jit(lambda model: model(TOKENS[None, :-1])[0])
    found = {folder.name: logits(model) for folder, model in models.items()}
    assert_close(found, {folder.name: np.load(folder / "logits.npy") for folder in models}, 1e-4)
    return dict(zip(models, map(json.loads, lines), strict=True))


def read(folder, family):
    write_checkpoint(folder, family)
    return Llama.from_pretrained(folder, dtype=jnp.float32)


def test_every_family_gives_the_same_logits(tmp_path):
    models = {tmp_path / family: read(tmp_path / family, family) for family in RECORDS}
    # Made here, with what a published config would have spelled out left to the defaults.
    new = {name: {"model_type": name} for name in NEWER_FAMILIES} | {"llama": {"hidden_size": 30}}
    models |= {tmp_path / f"new-{name}": build(tiny(**changes)) for name, changes in new.items()}
    for folder, model in models.items():
        model.save_pretrained(folder)
    in_transformers(models)


def test_adapters_and_their_merges_give_the_same_logits_and_gradients(tmp_path):
    models = {}
    for family, options in ADAPTERS.items():
        model = adapted(read(tmp_path / family, family), **options)
        model.save_adapter(tmp_path / f"{family}-adapter")
        model.save_pretrained(tmp_path / f"{family}-merged")
        models |= {tmp_path / f"{family}-{form}": model for form in ("adapter", "merged")}
    records = in_transformers(models)
    # PEFT trains two copies of a tied table, and no bias of an adapted module.
    for family in ADAPTERS.keys() - {"qwen3", "llama-biased"}:
        folder = tmp_path / f"{family}-adapter"
        assert_as_recorded(models[folder], records[folder] | {"tokens": TOKENS})
