"""The GEMM kernel on FP8 factors, with FP8 and transposed results, and with a 16-bit tail."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from coda_jax import GemmConfig
from coda_jax.pallas_kernels.hopper import rule
from coda_jax.pallas_kernels.problem import FP8, Depth, Problem, TileIn, TileOut
from tests.harness import BF16, F16, KERNELS, compile_kernels
from tests.kernels.direct import BYTE, BYTE_T, FULL, HALF, compare, fp8_problem, launcher, operands

HALF_T = TileOut(np.dtype(BF16), transposed=True)
RAGGED = {
    "both-ways": (
        fp8_problem(200, 136, (264,), loads=2, stores=(BYTE, BYTE, BYTE_T, BYTE_T)),
        GemmConfig(128, 128, 2, chunk=64, out_slots=1),
    ),
    "paired": (
        fp8_problem(77, 100, (128, 72), accumulators=2, stores=(FULL, HALF_T, BYTE_T)),
        GemmConfig(64, 128, 3, False, (1, 1), chunk=32),
    ),
    "wide-chunk": (
        fp8_problem(1, 136, (1,), stores=(BYTE, BYTE_T)),
        GemmConfig(64, 128, 2, cluster=(1, 1), chunk=128),
    ),
    # Results that are one swizzle wide, under tiles that reach past them.
    "few-columns": (fp8_problem(200, 64, (128,), stores=(HALF, BYTE)), GemmConfig(128, 128, 2)),
    "few-rows": (fp8_problem(40, 136, (128,), stores=(HALF_T, BYTE_T)), GemmConfig(128, 128, 2)),
    "tail": (
        fp8_problem(
            200, 136, (256,), accumulators=2, stores=(FULL,), tail=Depth(64, np.dtype(BF16))
        ),
        GemmConfig(64, 128, 2),
    ),
    # The copy engine fills K up to whole steps.
    "odd-width": (
        fp8_problem(
            136, 136, (144, 576), accumulators=2, stores=(HALF,), tail=Depth(64, np.dtype(BF16))
        ),
        GemmConfig(64, 128, 2),
    ),
    # It also stops at the last row, and at a transposed result's last column.
    "odd-height": (
        fp8_problem(203, 192, (144,), loads=1, stores=(HALF, BYTE), tail=Depth(64, np.dtype(BF16))),
        GemmConfig(64, 128, 2),
    ),
    "short-transposes": (
        fp8_problem(208, 192, (128,), stores=(HALF_T, BYTE_T)),
        GemmConfig(128, 128, 2),
    ),
    "long-tail": (
        fp8_problem(136, 72, (72, 128), stores=(HALF, BYTE_T), tail=Depth(80, np.dtype(F16))),
        GemmConfig(64, 64, 3, False, (1, 2), chunk=16),
    ),
}


@pytest.mark.parametrize("implementation", KERNELS)
@pytest.mark.parametrize("name", RAGGED)
def test_ragged_fp8(name, implementation):
    compare(*RAGGED[name], implementation)


def layer(width, hidden, head):
    """The FP8 kernels of a Llama layer, for 16,384 tokens."""
    problem, table = functools.partial(fp8_problem, 16384), TileIn(np.dtype(BF16), repeated=True)
    return {
        "rope": problem(width, (width,), group=head, tiles_in=(table,), reductions=()),
        "v": problem(width // 4, (width,)),
        "o": problem(width, (width,), loads=1),
        "swiglu": problem(hidden, (width,), accumulators=2, stores=(HALF,) * 3),
        "down": problem(width, (hidden,), loads=1),
        "pullback": problem(hidden, (width,), loads=2, stores=(BYTE, BYTE, BYTE_T, BYTE_T)),
        "norm-pullback": problem(width, (hidden, hidden), loads=2),
    }


LAYERS = {"1b": layer(2048, 8192, 64), "8b": layer(4096, 14336, 128)}
TAIL = Depth(64, np.dtype(BF16))
# More tiles than multiprocessors, and more steps than stages.
MANY_TILES = {"m": 4100, "n": 19 * 128, "ks": (456, 384)}
TILED = fp8_problem(**MANY_TILES, loads=1, stores=(BYTE, BYTE_T), tail=TAIL)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "config",
    rule.ranked(TILED, 132),
    ids=lambda c: f"{c.tile_m}x{c.tile_n}-{c.pingpong}-{c.cluster}",
)
def test_each_fp8_tiling_of_the_rule(config):
    compare(TILED, config, "mosaic")


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAYERS["1b"])
@pytest.mark.parametrize("model", LAYERS)
def test_each_fp8_config_of_a_layer(model, name):
    problem = LAYERS[model][name]
    compare(dataclasses.replace(problem, **MANY_TILES), rule.choose(problem, 132), "mosaic")


def test_fp8_kernels_compile_with_no_spills_and_no_serialised_wgmma(capfd):
    def abstract(*shape, dtype, scale=1.0):
        return jax.ShapeDtypeStruct(shape, dtype)

    problems = [LAYERS["1b"]["pullback"], dataclasses.replace(LAYERS["1b"]["swiglu"], tail=TAIL)]
    calls = [launcher(p, rule.choose(p, 132), "mosaic", f"coda_{p.accumulators}") for p in problems]
    arrays = [operands(problem, abstract) for problem in problems]
    spills = compile_kernels(capfd, lambda a, b: (calls[0](a), calls[1](b)), *arrays)
    assert list(spills.values()) == [0, 0]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dtype": FP8}, r"only as \[n, k\]"),
        ({"tail": Depth(64, np.dtype(BF16))}, "follows FP8"),
        ({"tiles_out": (TileOut(FP8, 0, transposed=True),)}, "cannot overwrite"),
    ],
)
def test_what_the_kernel_cannot_do_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        Problem(64, 64, (64,), **{"dtype": np.dtype(BF16), **fields})
