"""Finding a model by its hub id, against a stand-in for the hub and a cache made here."""

import json

import huggingface_hub
import pytest

from coda_jax.models import Llama
from coda_jax.models.hf import hub
from tests.models.helpers import build, tiny

COMMIT = "0123456789" * 4


@pytest.fixture
def offline(tmp_path, monkeypatch):
    """The folder that the cache would have for `owner/name`, on a machine with no network."""

    def unreachable(*args, **kwargs):
        raise ConnectionError("no network")

    monkeypatch.setattr(huggingface_hub, "list_repo_files", unreachable)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    return tmp_path / "models--owner--name"


def test_offline_a_cache_with_only_the_weights_and_the_config_loads(offline):
    build(tiny()).save_pretrained(offline / "snapshots" / COMMIT)
    listed = ("config.json", "model.safetensors", "tokenizer.json")
    tree = {"format_version": 1, "files": {name: {"size": 1, "blob_id": "0"} for name in listed}}
    for path, text in (("refs/main", COMMIT), (f"trees/{COMMIT}.json", json.dumps(tree))):
        (offline / path).parent.mkdir()
        (offline / path).write_text(text)
    assert Llama.from_pretrained("owner/name").config == tiny()


def test_offline_with_no_cache_the_cause_is_named(offline):
    with pytest.raises(OSError, match=r"owner/name is not a folder.*no network"):
        hub.resolve("owner/name")


def test_only_the_files_asked_for_are_fetched_and_all_from_one_commit(offline, monkeypatch):
    names = ["additional_chat_templates/tools.jinja", "model.safetensors", "tokenizer.json"]
    snapshot, fetched = offline / "snapshots" / COMMIT, []

    def download(hub_id, name, revision):
        fetched.append((name, revision))
        return str(snapshot / name)

    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda hub_id, revision: names)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert hub.resolve("owner/name", hub.TOKENIZER_FILES) == snapshot
    assert fetched == [(names[0], None), (names[2], COMMIT)]


def test_a_model_that_is_refused_is_not_downloaded(offline, monkeypatch):
    snapshot, fetched = offline / "snapshots" / COMMIT, []
    snapshot.mkdir(parents=True)
    (snapshot / "config.json").write_text('{"model_type": "gpt2"}')

    def download(hub_id, name, revision):
        fetched.append(name)
        return str(snapshot / name)

    names = ["config.json", "model.safetensors"]
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda hub_id, revision: names)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(ValueError, match="gpt2"):
        Llama.from_pretrained("owner/name")
    assert fetched == ["config.json"]
