"""Which attention a device gets, and that the packed layout's workspace is bounded."""

import contextlib
import functools
import re
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from coda_jax.models.layers import cudnn
from coda_jax.models.layers.attention import Attention, choose_backend
from tests.harness import lower_for_cuda
from tests.models.helpers import normal, pretend_cudnn, pull_back, runs
from tests.numerics import assert_close

BF16 = jnp.dtype(jnp.bfloat16)
GIB = 2**30


@contextlib.contextmanager
def gpu(capability):
    client = types.SimpleNamespace(platform_version="PJRT C API\ncuda 13000")
    device = types.SimpleNamespace(compute_capability=capability, device_kind="GPU", client=client)
    with mock.patch.object(jax, "local_devices", lambda backend=None: [device]):
        yield


def gradient(rows, length, max_documents, heads=(32, 8, 8), head_dim=64, window=None):
    """The gradient of cuDNN's attention, and shapes for its arguments."""

    def total(qkv, segment_ids):
        attend = Attention.prepare("cudnn", length, window, segment_ids, max_documents)
        return attend(*qkv, head_dim).astype(jnp.float32).sum()

    qkv = [jax.ShapeDtypeStruct((rows, length, n * head_dim), BF16) for n in heads]
    return jax.grad(total), qkv, jax.ShapeDtypeStruct((rows, length), jnp.int32)


@pytest.mark.parametrize(
    ("capability", "largest_head", "is_packed"),
    [
        ("8.0", 128, False),
        ("8.9", 128, False),
        ("9.0", 256, True),
        ("10.0", 128, True),
        ("12.0", 128, False),
    ],
)
def test_a_device_gets_only_what_it_can_differentiate(capability, largest_head, is_packed):
    with gpu(capability):
        assert choose_backend(None, BF16, largest_head) == "cudnn"
        assert choose_backend(None, jnp.dtype(jnp.float32), 64) == "xla"
        with pytest.warns(UserWarning, match=f"backward pass .* at most {largest_head}"):
            assert choose_backend(None, BF16, 2 * largest_head) == "xla"
        with pytest.warns(UserWarning, match="no multiple of 8"):
            assert choose_backend("mosaic", BF16, 20) == "xla"
        prepare = functools.partial(Attention.prepare, "cudnn", 128, None, max_documents=4)
        attention = jax.eval_shape(prepare, runs([(1, 100), (2, 28)]))
    assert (attention.spans is not None, attention.mask is None) == (is_packed, is_packed)


def test_a_gpu_before_ampere_gets_xla():
    with gpu("7.5"), pytest.warns(UserWarning, match="compute capability 8"):
        assert choose_backend(None, jnp.dtype(jnp.float16), 64) == "xla"


@pytest.mark.parametrize(
    ("rows", "length", "max_documents", "head_dim", "calls"),
    [
        (8, 2048, 4, 64, 1),
        (8, 2048, 16, 64, 4),
        (8, 2048, 116, 64, 0),
        (520, 128, 128, 64, 0),
        (1, 32_768, 23, 256, 32),
        (1, 32_768, 10**6, 128, 0),
    ],
)
def test_no_call_takes_more_than_2_gib(rows, length, max_documents, head_dim, calls):
    shapes = []

    def record(q, k, v, *, spans, **options):
        shapes.append((spans[0].size, *q.shape[1:]))
        return q

    with mock.patch.object(cudnn, "cudnn_attention", record):
        jax.eval_shape(*gradient(rows, length, max_documents, head_dim=head_dim))
    assert len(shapes) == calls
    # An H100 took 50.8 GiB for 1,600 slots of 2,048 tokens and 32 heads of 64.
    per_element = 50.8 * GIB / (1600 * 2048 * 32 * 64)
    assert all(per_element * np.prod(shape) <= 2 * GIB for shape in shapes)


def test_no_call_has_more_slots_than_a_grid_holds():
    with mock.patch.object(cudnn, "cudnn_attention", side_effect=lambda q, *_, **__: q) as call:
        jax.eval_shape(*gradient(9000, 128, 8, heads=(1, 1, 1), head_dim=8))
    assert [c.kwargs["spans"][0].size for c in call.call_args_list] == [36_000, 36_000]


@pytest.mark.usefixtures("exact_float32")
def test_attention_in_pieces_equals_the_masks(monkeypatch):
    def by_spans(q, k, v, *, scale, window, spans):
        index = jnp.arange(q.shape[1])[None, :, None]
        document = ((spans[1][:, None] >= 0) & (index >= spans[1][:, None])).sum(axis=2)
        same = document[:, None, :, None] == document[:, None, None, :]
        return jax.nn.dot_product_attention(q, k, v, mask=same, scale=scale, is_causal=True)

    # Too small for two heads of one row, so rows, groups and query heads are all divided.
    monkeypatch.setattr(cudnn, "_WORKSPACE_BYTES", 3 * 128 * (8 * 8 + 4))
    monkeypatch.setattr(cudnn, "most_slots", lambda length: 3)
    monkeypatch.setattr(cudnn, "cudnn_attention", by_spans)
    segment_ids = jnp.asarray(runs([(1, 5), (2, 9), (0, 2)], [(1, 7), (2, 9)]))

    def attend(backend, *qkv):
        return Attention.prepare(backend, 16, None, segment_ids, 3)(*qkv, 8, 0.3)

    qkv = [normal(2, 16, 8 * n, seed=i) for i, n in enumerate((6, 3, 3))]
    found, expected = (pull_back(functools.partial(attend, b), *qkv) for b in ("cudnn", "xla"))
    assert_close(found, expected, 2e-5)


@pytest.mark.parametrize("max_documents", [None, 4])
def test_with_no_gpu_the_calls_are_those_that_jax_makes_with_one(max_documents):
    def calls():
        text = lower_for_cuda(*gradient(2, 256, max_documents, window=50)).as_text()
        return re.findall(r"custom_call @(__cudnn\S+?)\(.*?\) (.*)", text)

    with pretend_cudnn():
        expected = calls()
    assert len(expected) == 2 and calls() == expected


@pytest.mark.gpu
@pytest.mark.parametrize("max_documents", [5, 16, 116])
def test_the_1b_shape_takes_at_most_2_gib_of_workspace(max_documents):
    """All of the gradient's temporary memory is counted, so this bounds the workspace."""
    fn, *shapes = gradient(8, 2048, max_documents)
    used = jax.jit(fn).lower(*shapes).compile().memory_analysis().temp_size_in_bytes
    print(f"\nmax_documents {max_documents}: {used / GIB:.2f} GiB")
    assert used <= 2 * GIB


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "max_documents", "workspace"),
    [(520, 128, None), (3, 4, 4 * 128 * (8 * 256 + 4))],
    ids=["over 65,535 slots", "in pieces"],
)
def test_many_documents_give_the_result_of_xla(rows, max_documents, workspace, monkeypatch):
    if workspace:
        monkeypatch.setattr(cudnn, "_WORKSPACE_BYTES", workspace)
    cuts = np.random.default_rng(0).integers(128, size=(rows, 1, max_documents - 1))
    segment_ids = jnp.asarray(1 + (np.arange(128)[None, :, None] >= cuts).sum(axis=2), jnp.int32)

    def attend(backend, *qkv):
        return Attention.prepare(backend, 128, None, segment_ids, max_documents)(*qkv, 64, 0.1)

    qkv = [normal(rows, 128, 64 * n, seed=i).astype(BF16) for i, n in enumerate((4, 2, 2))]
    found = pull_back(functools.partial(attend, "cudnn"), *qkv)
    with jax.default_matmul_precision("highest"):
        exact = pull_back(functools.partial(attend, "xla"), *(a.astype(np.float32) for a in qkv))
    assert_close(found, exact, 2**-6)
