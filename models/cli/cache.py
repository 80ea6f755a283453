"""Keeps compiled programs between commands, so that a rerun or a resume starts sooner."""

import os

import jax


def use_compilation_cache() -> None:
    """Gives JAX's persistent cache a folder, unless `JAX_COMPILATION_CACHE_DIR` names one."""
    if jax.config.jax_compilation_cache_dir is None:
        caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        jax.config.update("jax_compilation_cache_dir", os.path.join(caches, "coda-jax", "compiled"))
