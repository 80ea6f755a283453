"""What is particular to the families. `test_pretrained.py` compares each with `transformers`."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import coda_jax as coda
from coda_jax.models import LlamaBlock, layers, reference
from coda_jax.models.architecture import attention_scale, layer_kind
from coda_jax.models.hf import config as hf_config
from coda_jax.models.layers import rope
from coda_jax.models.presets import PRESETS
from tests.models.helpers import (
    FIXTURES,
    NEWER_FAMILIES,
    abstract,
    batch,
    build,
    build_block,
    normal,
    runs,
    tiny,
)
from tests.numerics import assert_close

# The field values of published models. Phi-4-mini's two lists of factors are stand-ins.
PUBLISHED = json.loads((FIXTURES / "published.json").read_text())

pytestmark = pytest.mark.filterwarnings("error:ignoring", "ignore:reading only the text model")


def published(name):
    return hf_config.from_json(PUBLISHED[name])


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("gemma-3-270m", 268_098_176),
        ("gemma-3-4b", 3_880_263_168),
        ("olmo-2-1b", 1_484_916_736),
        ("olmo-3-7b", 7_298_011_136),
        ("phi-3-mini", 3_821_079_552),
        ("phi-4-mini", 3_836_021_760),
        ("smollm3-3b", 3_075_098_624),
        ("granite-3.3-2b", 2_533_539_840),
    ],
)
def test_a_published_config_loads_and_is_exported_unchanged(name, size):
    config = published(name)
    params = layers.parameters(abstract(dataclasses.replace(config, num_hidden_layers=1)))
    whole, layer = (sum(a.size for a in jax.tree.leaves(p)) for p in (params, params["layers"]))
    assert whole + (config.num_hidden_layers - 1) * layer == size
    exported = json.loads(json.dumps(hf_config.to_json(config, "bfloat16")))
    assert hf_config.from_json(exported) == config


@pytest.mark.parametrize("name", ["gemma-3-1b", "olmo-2-1b"])
def test_a_preset_is_the_published_config(name):
    assert PRESETS[name] == published(name)


def test_gemma_scales_only_its_global_layers():
    kinds = [layer_kind(published("gemma-3-4b"), i) for i in range(34)]
    assert [i for i, kind in enumerate(kinds) if kind.window is None] == [5, 11, 17, 23, 29]
    assert kinds[0] == (1024, (256, 1e4, None))
    assert kinds[5] == (None, (256, 1e6, {"rope_type": "linear", "factor": 8.0}))


def test_gemmas_scores_follow_its_own_scalar():
    config = tiny(model_type="gemma3_text", head_dim=128, query_pre_attn_scalar=168)
    assert attention_scale(config) == pytest.approx(168**-0.5)


def test_phi4_mini_turns_96_of_128_columns():
    config = published("phi-4-mini")
    encoding = layer_kind(config, 0).rope
    assert (config.head_dim, encoding.size) == (128, 96)
    assert rope.amplitude(encoding.scaling) == pytest.approx(1.1902381)


def test_olmo3_says_which_layers_an_older_rope_theta_reaches():
    with pytest.warns(UserWarning, match="full-attention layers only"):
        config = hf_config.from_json(PUBLISHED["olmo-3-7b"] | {"rope_theta": 1e4})
    assert [layer_kind(config, i).rope.theta for i in (0, 3)] == [5e5, 1e4]


def test_a_new_gemma_norm_has_a_gain_of_one():
    block = LlamaBlock(tiny(model_type="gemma3_text"), rngs=nnx.Rngs(0))
    norms = [a for a in jax.tree.leaves(layers.parameters(block)) if a.ndim == 1]
    assert len(norms) == 6 and not np.any(np.concatenate(norms))


@pytest.mark.usefixtures("exact_float32")
def test_each_packed_document_chooses_its_own_longrope_factors():
    model = build(tiny(**NEWER_FAMILIES["phi3"]))
    tokens, labels = batch(model.config, (1, 13))
    losses = jax.jit(lambda m, *data, **inputs: m.loss(*data, reduction="none", **inputs))
    packed = losses(model, tokens, labels, segment_ids=runs([(1, 6), (2, 7)]))
    apart = [losses(model, tokens[:, part], labels[:, part]) for part in np.s_[:6, 6:]]
    assert_close(packed, np.hstack(apart), 2e-5)


@pytest.mark.usefixtures("exact_float32")
def test_a_block_knows_its_layer_and_flags_too_many_documents_without_rope():
    block, x = build_block(tiny(model_type="smollm3"), layer=3), normal(2, 8, 32)
    segment_ids = runs([(1, 4), (2, 4)], [(1, 4), (2, 2), (0, 2)])
    found = jax.jit(lambda block: block(x, None, segment_ids, max_documents=2))(block)
    plain = jax.jit(lambda p: reference.block(block.config, p, x, None, segment_ids, layer=3))
    assert_close(found[0], plain(layers.parameters(block))[0], 2e-5)
    assert np.isnan(found[1]).all()


@pytest.mark.parametrize(
    ("name", "layer", "precision"),
    [
        ("gemma-3-1b", 0, None),
        ("gemma-3-1b", 5, "fp8"),
        ("olmo-2-1b", 0, "fp8"),
        ("phi-4-mini", 0, None),
        ("smollm3-3b", 3, None),
        ("granite-3.3-2b", 0, None),
    ],
)
def test_a_published_block_is_on_the_kernels_in_both_passes(name, layer, precision):
    options = {"layer": layer, "implementation": "mosaic", "precision": precision}
    block = abstract(published(name), LlamaBlock, **options)
    x = jax.ShapeDtypeStruct((2, 2048, block.config.hidden_size), jnp.bfloat16)
    found = coda.explain(lambda block, x: block(x), block, x)
    products = [launch for launch in found.forward if launch.shape[2] >= 1024]
    expected = "mosaic", precision or "bfloat16"
    assert [(p.implementation, p.precision) for p in products] == [expected] * 6
    assert "mosaic" in [launch.implementation for launch in found.backward]
