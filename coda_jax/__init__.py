"""CODA for JAX."""
