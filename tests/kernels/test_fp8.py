"""The GEMM kernel on FP8 factors, with FP8 and transposed results, and with a 16-bit tail."""

import numpy as np
import pytest

from coda_jax import GemmConfig
from coda_jax.pallas_kernels.problem import FP8, Pair, Problem, TileOut
from tests.harness import BF16, F16, KERNELS
from tests.kernels.direct import BYTE, BYTE_T, FULL, HALF, compare, fp8_problem

HALF_T = TileOut(np.dtype(BF16), transposed=True)
RAGGED = {
    "both-ways": (
        fp8_problem(200, 136, (264,), loads=2, stores=(BYTE, BYTE, BYTE_T, BYTE_T)),
        GemmConfig(128, 128, 2, chunk=64, out_slots=1),
    ),
    "paired": (
        fp8_problem(77, 100, (128, 72), ways=2, stores=(FULL, HALF_T, BYTE_T)),
        GemmConfig(64, 128, 3, False, (1, 1), chunk=32),
    ),
    "wide-chunk": (
        fp8_problem(1, 136, (1,), stores=(BYTE, BYTE_T)),
        GemmConfig(64, 128, 2, cluster=(1, 1), chunk=128),
    ),
    "tail": (
        fp8_problem(200, 136, (256,), ways=2, stores=(FULL,), tail=Pair(64, np.dtype(BF16))),
        GemmConfig(64, 128, 2),
    ),
    "long-tail": (
        fp8_problem(136, 72, (72, 128), stores=(HALF, BYTE_T), tail=Pair(80, np.dtype(F16))),
        GemmConfig(64, 64, 3, False, (1, 2), chunk=16),
    ),
}


@pytest.mark.parametrize("implementation", KERNELS)
@pytest.mark.parametrize("name", RAGGED)
def test_ragged_fp8(name, implementation):
    compare(*RAGGED[name], implementation)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dtype": FP8}, r"only as \[n, k\]"),
        ({"tail": Pair(64, np.dtype(BF16))}, "follows FP8"),
        ({"tiles_out": (TileOut(FP8, 0, transposed=True),)}, "cannot overwrite"),
    ],
)
def test_what_the_kernel_cannot_do_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        Problem(64, 64, (64,), **{"dtype": np.dtype(BF16), **fields})
