"""The data pipeline of `coda-jax train`.

    files → records → documents → tokens on disk → rows → batches

These modules are internal. docs/data.md and docs/chat.md describe what the command reads.
"""
