"""The examples in docstrings and on every page run as they are written."""

import doctest
import importlib
import pathlib
import re

import pytest
from flax import nnx

import coda_jax
from coda_jax.models import Llama, LlamaConfig

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
STAND_IN = LlamaConfig(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=1,
    num_attention_heads=2,
    tie_word_embeddings=True,
)
_HOMES = {getattr(coda_jax, name).__module__ for name in coda_jax.__all__}
PUBLIC = sorted(home for home in _HOMES if home.startswith("coda_jax"))


@pytest.mark.parametrize("name", PUBLIC)
def test_docstrings(name):
    assert not doctest.testmod(importlib.import_module(name)).failed


def python_blocks(page):
    """The page's Python as one program, with each line at its own number."""
    parts = re.split(r"(?ms)^```python\n(.*?)^```", page.read_text())
    prose, code = parts[::2], parts[1::2]
    gaps = ("\n" * (1 + text.count("\n")) for text in prose)
    return "".join(gap + block for gap, block in zip(gaps, code, strict=False))


@pytest.mark.parametrize("page", list(filter(python_blocks, PAGES)), ids=lambda page: page.name)
def test_python_blocks(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program = python_blocks(page)
    # A folder wins over a hub id of the same name, so a small model stands in for each download.
    for hub_id in set(re.findall(r'from_pretrained\(\s*"(HuggingFaceTB/[^"]+)"', program)):
        Llama(STAND_IN, rngs=nnx.Rngs(0)).save_pretrained(hub_id)
    exec(compile(program, str(page), "exec"), {"__name__": "__main__"})


def test_links_between_pages_lead_somewhere():
    for page in PAGES:
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", prose):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
