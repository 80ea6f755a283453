import shutil
from types import SimpleNamespace

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from tests.training.runs import run, saved_steps


@pytest.fixture(autouse=True)
def _share_compiled_programs(tmp_path_factory):
    """Most of these tests compile the same few steps."""
    settings = {
        "jax_compilation_cache_dir": str(tmp_path_factory.getbasetemp() / "compiled"),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    before = {name: getattr(jax.config, name) for name in settings}

    def use(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    use(settings)
    yield
    use(before)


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
