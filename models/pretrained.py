"""Finds a pretrained model's files."""

from coda_jax.models.hf.hub import resolve
from coda_jax.models.hf.loading import read_config

__all__ = ["read_config", "resolve"]
