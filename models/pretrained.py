"""Finds a pretrained model's files."""

from coda_jax.models.hf.checkpoint import read_config, resolve

__all__ = ["read_config", "resolve"]
