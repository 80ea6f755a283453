import pytest

from tests.data.tokenizers import STYLES, make_tokenizer


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """A tokenizer's folder for each style of template."""
    return {style: make_tokenizer(tmp_path_factory.mktemp(style), style) for style in STYLES}
