"""The examples in docstrings and in the README run as they are written."""

import doctest
import importlib
import pathlib
import re

import pytest

import coda_jax

ROOT = pathlib.Path(__file__).parent.parent
_HOMES = {getattr(coda_jax, name).__module__ for name in coda_jax.__all__}
PUBLIC = sorted(home for home in _HOMES if home.startswith("coda_jax"))


@pytest.mark.parametrize("name", PUBLIC)
def test_docstrings(name):
    assert not doctest.testmod(importlib.import_module(name)).failed


@pytest.mark.parametrize("page", ["README.md", "docs/ops.md", "docs/loss.md"])
def test_python_blocks(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    exec(compile("\n".join(blocks), page, "exec"), {})


def test_links_between_pages_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", prose):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
