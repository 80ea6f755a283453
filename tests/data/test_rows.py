"""Rows and their order."""

import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coda_jax.models.data import rows as rows_module
from coda_jax.models.data.order import RowOrder, permute
from coda_jax.models.data.rows import FILLER, IGNORED, Rows
from coda_jax.models.data.tokenizer import ByteTokenizer
from tests.data.helpers import load

END = ByteTokenizer.end


def make_store(folder, texts):
    path = folder / "a.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return load(path).store


def test_documents_of_5_and_11_tokens_give_14_targets(tmp_path):
    rows = Rows(make_store(tmp_path, ["abcd", "0123456789"]), 16, "isolated")
    batch = rows.take(np.array([0, FILLER]))
    assert len(rows) == 1
    assert batch["tokens"][0, :15].tolist() == [*b"abcd", END, *b"0123456789"]
    assert batch["labels"][0].tolist() == [*b"bcd", END, IGNORED, *b"123456789", END, IGNORED]
    assert batch["segment_ids"][0].tolist() == [1] * 5 + [2] * 11
    assert (batch["labels"][1] == IGNORED).all()


@settings(deadline=None, derandomize=True, max_examples=60, database=None)
@given(
    texts=st.lists(st.text("abcdefgh", min_size=1, max_size=20), min_size=1, max_size=12),
    length=st.integers(1, 17),
    packing=st.sampled_from(["stream", "isolated", "none"]),
)
def test_every_target_appears_once(tmp_path_factory, texts, length, packing):
    store = make_store(tmp_path_factory.mktemp("rows"), texts)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rows_module, "_CHUNK", 3)
        rows = Rows(store, length, packing)
        bound = rows.max_documents()
    batch = rows.take(np.arange(len(rows)))
    tokens, counted = batch["tokens"], batch["labels"] != IGNORED

    stream = [token for text in texts for token in (*text.encode(), END)]
    pairs = itertools.pairwise(stream)
    expected = [pair for pair in pairs if packing == "stream" or pair[0] != END]
    assert list(zip(tokens[counted], batch["labels"][counted], strict=True)) == expected
    if packing == "isolated":
        np.testing.assert_array_equal(np.diff(batch["segment_ids"]), tokens[:, :-1] == END)
        assert batch["segment_ids"].max() <= bound
    if packing == "none":
        assert END not in tokens


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 17, 64, 257])
def test_permute_is_a_permutation(size):
    assert sorted(permute(i, size, "key") for i in range(size)) == list(range(size))


def test_each_pass_covers_the_rows_that_are_not_held_out():
    order, other = RowOrder(100, 5, seed=0), RowOrder(100, 5, seed=1)
    first, second = order.training_rows(0, 190).reshape(2, 95).tolist()
    held_out = order.held_out_rows(0, 9).tolist()
    assert sorted(first + held_out) == sorted(second + held_out) == list(range(100))
    assert second != first != other.training_rows(0, 95).tolist()
    assert other.held_out_rows(0, 9).tolist() == held_out
    assert order.training_rows(90, 100).tolist() == first[90:] + second[:5]


def test_the_order_is_that_of_checkpoint_version_1():
    assert RowOrder(10**12, 64, seed=7).training_rows(5, 8).tolist() == [
        105957798112,
        469739088955,
        99050248273,
    ]
