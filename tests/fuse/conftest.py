"""The programs here stand for users' code, which relies on NumPy's broadcasting."""

import jax
import pytest


@pytest.fixture(autouse=True)
def _allow_rank_promotion():
    with jax.numpy_rank_promotion("allow"):
        yield
