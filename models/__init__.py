"""Llama and its relatives in Flax NNX, on fused GEMM epilogues."""

from coda_jax.models.config import LlamaConfig
from coda_jax.models.layers.block import LlamaBlock
from coda_jax.models.llama import Llama

__all__ = ["Llama", "LlamaBlock", "LlamaConfig"]
