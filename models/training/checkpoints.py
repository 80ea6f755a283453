"""Orbax checkpoints of a run.

Each is a folder named after its step, with two items. `run` is JSON: the format's version and the
run's settings. `state` holds `params`, `adam_mu` and `adam_nu`, each a dict from a parameter's
name to an array. Nothing in it depends on the devices or on the layout of Optax's state.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp

from coda_jax.models.data.errors import InputError
from coda_jax.models.training.step import TrainState

FORMAT_VERSION = 1


class Checkpoints:
    """Saves in the background. A checkpoint appears whole or not at all, before old ones go."""

    def __init__(self, folder: Path, keep: int) -> None:
        self._folder = folder.absolute()
        options = ocp.CheckpointManagerOptions(
            preservation_policy=ocp.checkpoint_managers.LatestN(keep),
            cleanup_tmp_directories=True,
        )
        self._manager = ocp.CheckpointManager(self._folder, options=options)

    def latest_step(self) -> int | None:
        return self._manager.latest_step()

    def save(self, step: int, state: TrainState, settings: dict[str, Any]) -> None:
        items = ocp.args.Composite(
            run=ocp.args.JsonSave({"version": FORMAT_VERSION, "settings": settings}),
            state=ocp.args.StandardSave(_stored(state)),
        )
        with self._writing():
            self._manager.save(step, args=items, force=True)

    def settings(self, step: int) -> dict[str, Any]:
        with self._reading(step):
            items = ocp.args.Composite(run=ocp.args.JsonRestore())
            run = self._manager.restore(step, args=items)["run"]
            version = run["version"]
        if version != FORMAT_VERSION:
            raise InputError(
                f"{self._folder / str(step)} has format version {version}, and this release of "
                f"coda-jax reads version {FORMAT_VERSION}. Upgrade coda-jax."
            )
        return run["settings"]

    def restore(self, step: int, like: TrainState) -> TrainState:
        """The state after `step`, with the shapes and the shardings that `like` describes."""
        with self._reading(step):
            items = ocp.args.Composite(state=ocp.args.StandardRestore(_stored(like)))
            stored = self._manager.restore(step, args=items)["state"]

        def counter(leaf: Any) -> Any:
            if not isinstance(leaf, jax.ShapeDtypeStruct):
                return leaf
            return jax.make_array_from_callback(
                (), leaf.sharding, lambda _: np.asarray(step, leaf.dtype)
            )

        # Beside its moments, the optimizer holds only counters of the steps taken.
        opt_state = optax.tree.set(like.opt_state, mu=stored["adam_mu"], nu=stored["adam_nu"])
        return TrainState(stored["params"], jax.tree.map(counter, opt_state))

    def close(self) -> None:
        """Waits for the last checkpoint to be written."""
        with self._writing():
            self._manager.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            raise OSError(f"A checkpoint cannot be written in {self._folder}: {error}") from error

    @contextlib.contextmanager
    def _reading(self, step: int) -> Iterator[None]:
        try:
            yield
        except jax.errors.JaxRuntimeError:
            raise
        except Exception as error:  # Orbax raises plain `Exception` for a damaged array.
            raise InputError(
                f"The checkpoint {self._folder / str(step)} cannot be read: {error}\n"
                "Move it away to resume from the one before it."
            ) from error


def _stored(state: TrainState) -> dict[str, Any]:
    return {
        "params": state.params,
        "adam_mu": optax.tree.get(state.opt_state, "mu"),
        "adam_nu": optax.tree.get(state.opt_state, "nu"),
    }
