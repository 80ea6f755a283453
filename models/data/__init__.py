"""The data pipeline of `coda-jax train`: files → documents → tokens on disk → rows → batches.

These modules are internal. The command and its files are described in docs/data.md.
"""
