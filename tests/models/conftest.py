import jax
import pytest


@pytest.fixture
def exact_float32():
    """Keeps a GPU from rounding the operands of float32 GEMMs."""
    with jax.default_matmul_precision("highest"):
        yield
