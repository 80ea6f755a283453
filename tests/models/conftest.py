import jax
import pytest


@pytest.fixture
def exact_float32():
    """Keeps a GPU from rounding the operands of float32 GEMMs."""
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture(autouse=True, scope="package")
def _quick_compilation():
    """On a CPU these tests spend their time in the optimiser of XLA's backend."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", before or jax.default_backend() == "cpu")
    yield
    jax.config.update("jax_disable_most_optimizations", before)
