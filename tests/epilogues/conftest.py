"""An epilogue is unrolled over its tile, so the smallest tile is much the quickest to check."""

import pytest

import coda_jax as coda
from coda_jax.pallas_kernels import rule


@pytest.fixture
def smallest_tile(monkeypatch):
    def choose(problem):
        bases = (coda.GemmConfig(64, n, cluster=(1, 1)) for n in (64, 128, 192, 256))
        return next(config for base in bases if (config := rule.fitted(problem, base)))

    monkeypatch.setattr(rule, "choose", choose)


@pytest.fixture(autouse=True)
def _interpret_on_the_smallest_tile(request):
    if "interpret" in request.node.name:
        request.getfixturevalue("smallest_tile")
