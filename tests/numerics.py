"""Relative error, the one measure that the numerical tests use."""

import chex
import jax
import numpy as np


def relative_error(actual, expected, smallest_norm=1e-300):
    """‖actual − expected‖ / ‖expected‖ in float64; infinite if `actual` is not finite."""
    chex.assert_equal_shape([actual, expected])
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    if not np.isfinite(actual).all():
        return np.inf
    return float(np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), smallest_norm))


def errors(actual, expected, **options):
    """The relative error of each leaf, by its path."""
    chex.assert_trees_all_equal_structs(actual, expected)
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    return {jax.tree_util.keystr(path): relative_error(a, e, **options) for (path, a), e in pairs}


def assert_close(actual, expected, tolerance):
    found = errors(actual, expected)
    assert found, "there is nothing to compare"
    assert all(error <= tolerance for error in found.values()), found
