"""A kernel is compiled in the background once it is lowered, and not again with its program."""

import concurrent.futures

import jax

import coda_jax as coda
from coda_jax.pallas_kernels import precompile
from tests.harness import BF16, h100s, shapes_on


def test_each_kernel_is_compiled_once_and_before_its_program(monkeypatch, capfd):
    [device], pool = h100s(), concurrent.futures.ThreadPoolExecutor(1)
    monkeypatch.setattr(precompile, "_device", lambda: device)
    monkeypatch.setattr(precompile, "_pool", pool)
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")

    def layers(x):
        for epilogue in (jax.nn.relu, jax.numpy.tanh) * 2:
            x = coda.gemm(x, x, epilogue, implementation="mosaic")
        return x

    sharding = jax.NamedSharding(jax.sharding.Mesh([device], ("data",)), jax.P())
    lowered = jax.jit(layers).lower(shapes_on(sharding, jax.ShapeDtypeStruct((64, 64), BF16)))
    pool.shutdown()
    assert capfd.readouterr().out.count("Function properties for coda_") == 2
    lowered.compile()
    assert "Function properties for coda_" not in capfd.readouterr().out
