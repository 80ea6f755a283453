import warnings

import pytest

from tests.fuse.helpers import assert_same
from tests.fuse.programs import program


@pytest.mark.parametrize("seed", range(6))
def test_values_and_gradients_are_those_of_the_unfused_program(seed):
    function, args = program(seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "coda.fuse fused nothing")
        assert_same(function, *args)
