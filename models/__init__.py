"""Llama and its relatives in Flax NNX, on fused GEMM epilogues."""

from coda_jax.models.config import LlamaConfig

__all__ = ["LlamaConfig"]
