"""Small models with seeded weights, and the functions that the tests compare."""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax._src.cudnn import fused_attention_stablehlo

from coda_jax.models import Llama, LlamaBlock, LlamaConfig, layers, reference
from tests.models.fixtures import seeded

TINY = {
    "vocab_size": 97,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}


def tiny(**changes):
    return LlamaConfig(**TINY | changes)


def abstract(config, cls=Llama, **options):
    return nnx.eval_shape(lambda: cls(config, **options, rngs=nnx.Rngs(0)))


def build(config, cls=Llama, *, dtype=jnp.float32, **options):
    """A module whose norm weights and biases are not trivial."""
    module = abstract(config, cls, dtype=dtype, **options)
    params = layers.parameters(module)
    leaves, structure = jax.tree.flatten(params)
    pairs = zip(layers.names(params), leaves, strict=True)
    arrays = [seeded.tensor(name, leaf.shape).astype(leaf.dtype) for name, leaf in pairs]
    nnx.update(module, jax.device_put(structure.unflatten(arrays)))
    return module


def build_block(config, **options):
    return build(config, LlamaBlock, **options)


def bind(module, params):
    """A copy of `module` that has `params`."""
    graph, state = nnx.split(module)
    return nnx.merge(graph, jax.tree.unflatten(jax.tree.structure(state), jax.tree.leaves(params)))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def batch(config, shape, seed=0):
    """Tokens and labels."""
    return tuple(seeded.tokens(config.vocab_size, shape, 2 * seed + i) for i in range(2))


def runs(*rows):
    """Segment ids from each row's `(id, length)` pairs."""
    return np.array([np.repeat(*zip(*row, strict=True)) for row in rows], np.int32)


def pull_back(fn, *args):
    """The output of `fn`, and its arguments' gradients under a random cotangent."""

    def run(*args):
        out, pullback = jax.vjp(fn, *args)
        # Rounded to bfloat16, so that every dtype gets the same numbers.
        cotangent = normal(*out.shape, seed=99).astype(jnp.bfloat16).astype(out.dtype)
        return {"out": out, "grads": pullback(jnp.asarray(cotangent))}

    return jax.jit(run)(*args)


def block_results(block, x, *inputs):
    return pull_back(lambda p, x: bind(block, p)(x, *inputs), layers.parameters(block), x)


def reference_block_results(block, x, *inputs):
    def apply(params, x):
        return reference.block(block.config, params, x, *inputs)

    with exact_if(x.dtype):
        return pull_back(apply, layers.parameters(block), x)


def token_losses(model, tokens, labels, **inputs):
    """Each token's loss, and the parameters' gradients."""

    def losses(params):
        return bind(model, params).loss(tokens, labels, reduction="none", **inputs)

    return pull_back(losses, layers.parameters(model))


def reference_token_losses(model, tokens, labels, *, dtype=jnp.float32, **inputs):
    losses = functools.partial(
        reference.loss, model.config, tokens=tokens, labels=labels, dtype=dtype, **inputs
    )
    with exact_if(dtype):
        return pull_back(functools.partial(losses, reduction="none"), layers.parameters(model))


def exact_if(dtype):
    """Keeps a GPU from rounding the operands of float32 GEMMs."""
    return jax.default_matmul_precision("highest" if dtype == jnp.float32 else None)


@contextlib.contextmanager
def pretend_cudnn():
    """Lets cuDNN's attention be traced on a machine that has no cuDNN."""
    with mock.patch.multiple(
        fused_attention_stablehlo,
        check_cudnn_version=lambda: 91_000,
        check_compute_capability=lambda capability: True,
    ):
        yield
