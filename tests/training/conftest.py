import shutil
from types import SimpleNamespace

import jax
import pytest

from tests.training.runs import run, saved_steps


@pytest.fixture(scope="session")
def baseline(tmp_path_factory):
    """The small run on one device, uninterrupted."""
    folder = tmp_path_factory.mktemp("baseline")
    state = run(output=folder, save_every=2, keep=4, export=folder / "model")
    return SimpleNamespace(folder=folder, state=jax.device_get(state))


@pytest.fixture
def halfway(baseline, tmp_path):
    """The baseline's folder with only the checkpoints of steps 2 and 4."""
    folder = shutil.copytree(baseline.folder, tmp_path / "run")
    for step in (6, 8):
        shutil.rmtree(folder / "checkpoints" / str(step))
    assert saved_steps(folder) == [2, 4]
    return folder
