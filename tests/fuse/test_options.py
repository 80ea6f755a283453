"""FP8 and its exemptions, the notes that `explain` prints, and bad arguments."""

import inspect
import re

import jax
import jax.numpy as jnp
import optax
import pytest

import coda_jax as coda
from tests.fuse.helpers import results, rms_norm, worst
from tests.harness import BF16, F32, KERNELS, check, normal, weight


def features(p, x):
    h = rms_norm(x, p["gain"])
    with jax.named_scope("routing"):
        share = jax.nn.softmax(h @ p["router"])[:, :1]
    scores = jax.nn.softmax(h @ p["query"] @ (h @ p["key"]).T / 8)
    return x + jax.nn.gelu(share * (scores @ h) @ p["up"]) @ p["down"]


def logits(p, x):
    return rms_norm(features(p, x), p["gain"]) @ p["head"]


def loss(p, x):
    return optax.softmax_cross_entropy_with_integer_labels(logits(p, x).astype(F32), jnp.arange(32))


@pytest.fixture
def args():
    columns = {"router": 16, "query": 48, "key": 48, "up": 128, "head": 256}
    p = {name: weight(64, n) for name, n in columns.items()}
    return p | {"down": weight(128, 64), "gain": normal(64)}, normal(32, 64)


def widths_in_fp8(fn, args, **options):
    found = coda.explain(coda.fuse(fn, "mosaic", "fp8", **options), *args)
    return sorted(one.shape[1] for one in found.forward if one.precision == "fp8" and one.shape[2])


@pytest.mark.parametrize("fn", [features, logits, loss])
def test_fp8_leaves_out_the_head_and_attention(fn, args):
    assert widths_in_fp8(fn, args) == [16, 48, 48, 64, 128]


@pytest.mark.parametrize("exempt", ["router", ["routing"]])
def test_a_part_is_exempt_by_its_weights_key_or_by_its_scope(exempt, args):
    assert widths_in_fp8(features, args, exempt=exempt) == [48, 48, 64, 128]


def test_an_exempt_name_that_matches_nothing_gets_a_warning(args):
    with pytest.warns(UserWarning, match=r"\['ruoter'\], but no product.*'router'"):
        jax.eval_shape(coda.fuse(features, "mosaic", "fp8", exempt="ruoter"), *args)


@pytest.mark.filterwarnings("ignore:this device has no FP8")
def test_fp8_keeps_small_rows_beside_large_ones_under_any_norm():
    def fn(x, w):
        wide = x.astype(F32)
        return (wide / (jnp.linalg.norm(wide, axis=1, keepdims=True) + 1e-6)).astype(x.dtype) @ w

    args = normal(16, 64, dtype=F32).at[0].multiply(1e6).astype(BF16), weight(64, 32)
    error, _ = worst(results(coda.fuse(fn, "xla", "fp8"), *args), results(fn, *args))
    assert 0.02 < error < 0.06  # Two factors of three mantissa bits give 3.7%.


@pytest.mark.parametrize("implementation", KERNELS)
def test_a_fused_block_runs_on_the_kernel(implementation):
    def block(x, gain, up, down):
        z = rms_norm(x, gain) @ up
        return x + jnp.where(jnp.arange(64) % 5 > 0, jax.nn.silu(z[:, ::2]) * z[:, 1::2], 0) @ down

    args = normal(64, 64), normal(64), weight(64, 128), weight(64, 64)
    check(lambda how, *args: coda.fuse(block, how)(*args), block, implementation, *args)


def line(fn, text):
    lines, first = inspect.getsourcelines(fn)
    return f"{__file__}:{first + next(i for i, one in enumerate(lines) if text in one)}"


def test_explain_gives_each_product_its_line_and_its_reason(args):
    def fn(p, x):
        z = jnp.arctan(jax.nn.standardize(x) @ p["query"])
        exact = jnp.dot(z, p["key"].T, precision="highest")
        return jax.nn.log_softmax(exact @ p["head"])

    report = str(coda.explain(coda.fuse(fn, "mosaic", "fp8"), *args))
    first, second, third = report[report.index("\nfuse\n") :].strip().splitlines()[1:]
    at = line(fn, "arctan")
    assert first.startswith(f"  {at}: M 32, N 48, K 64: fused projection; the norm at {at} is not")
    assert first.endswith(f"`atan` at {at} is not, because an epilogue has no such operation")
    assert second.startswith(f"  {line(fn, 'highest')}: M 32, N 64, K 48: left alone, because")
    assert second.endswith("Leave that out to fuse it")
    assert re.search("its softmax is not.*not in FP8, because it is the head", third)


def test_a_product_inside_a_custom_rule_is_reported(args):
    product = jax.custom_vjp(jnp.dot)
    product.defvjp(lambda *a: jax.vjp(jnp.dot, *a), lambda pullback, dy: pullback(dy))
    fused = coda.fuse(lambda p, x: product(x @ p["up"], p["down"]))
    _, note = coda.explain(fused, *args).notes
    assert not note.fused
    assert re.search(r"inside `custom_vjp` at .*test_options.py:\d+.*Move it out", note.reason)


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"f": 3}, TypeError, "takes a function, got int"),
        ({"implementation": "cuda"}, ValueError, "implementation must be one of"),
        ({"precision": "fp4"}, ValueError, "precision must be one of"),
        ({"precision": "fp8", "implementation": "autodiff"}, ValueError, "derived backward"),
        ({"exempt": [1]}, TypeError, "exempt must be a name"),
    ],
)
def test_a_bad_argument_is_refused_at_once(given, error, message):
    with pytest.raises(error, match=message):
        coda.fuse(**{"f": features} | given)
