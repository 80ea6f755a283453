"""Finds a pretrained model's files."""

from coda_jax.models.hf.checkpoint import read_config
from coda_jax.models.hf.hub import resolve

__all__ = ["read_config", "resolve"]
