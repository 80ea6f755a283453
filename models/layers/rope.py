"""The frequencies of rotary position embeddings, and the ways to stretch them to long contexts."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from coda_jax.models import checks

_ORIGINAL_LENGTH = "original_max_position_embeddings"

# For each type, the settings that it requires and those that it may have.
_SETTINGS = {
    "linear": ({"factor"}, set[str]()),
    "llama3": ({"factor", "low_freq_factor", "high_freq_factor", _ORIGINAL_LENGTH}, set[str]()),
    "yarn": (
        {"factor", _ORIGINAL_LENGTH},
        {"attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"},
    ),
}


class RopeScaling(dict[str, Any]):
    """Hugging Face's `rope_scaling` dictionary: validated, immutable and so hashable."""

    @classmethod
    def parse(cls, settings: Mapping[str, Any], max_position_embeddings: int) -> Self | None:
        """Checks `settings`. Returns None if they ask for no scaling."""
        if not isinstance(settings, Mapping):
            raise ValueError(f"rope_scaling must be a dictionary or None, got {settings!r}")
        given = {name: value for name, value in settings.items() if value is not None}
        old_spelling = given.pop("type", "default")
        rope_type = given.pop("rope_type", old_spelling)
        if rope_type == "default":
            if given:
                raise ValueError(f"rope_scaling has {sorted(given)} but no rope_type to use them")
            return None
        if rope_type not in _SETTINGS:
            raise ValueError(
                f"rope_scaling of type {rope_type!r} is not implemented: "
                f"expected one of {list(_SETTINGS)}"
            )
        required, optional = _SETTINGS[rope_type]
        if _ORIGINAL_LENGTH in required:
            given.setdefault(_ORIGINAL_LENGTH, max_position_embeddings)
        if missing := sorted(required - given.keys()):
            raise ValueError(f"rope_scaling of type {rope_type!r} needs {missing}")
        if unknown := sorted(given.keys() - required - optional):
            raise ValueError(f"rope_scaling of type {rope_type!r} does not implement {unknown}")
        special = {"truncate": checks.boolean, _ORIGINAL_LENGTH: checks.positive_integer}
        for name, value in given.items():
            given[name] = special.get(name, checks.positive_number)(f"rope_scaling.{name}", value)
        if rope_type == "llama3" and given["high_freq_factor"] <= given["low_freq_factor"]:
            raise ValueError("rope_scaling.high_freq_factor must exceed low_freq_factor")
        return cls(rope_type=rope_type, **given)

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise dataclasses.FrozenInstanceError("rope_scaling cannot be changed in place")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse


def inverse_frequencies(
    head_dim: int, theta: float, scaling: Mapping[str, Any] | None = None
) -> np.ndarray:
    """The angle per position of each of the `head_dim / 2` pairs, in float32.

    Unscaled, pair `i` turns by `theta ** (-2i / head_dim)`. Every type of scaling blends that with
    a frequency `factor` times lower. They differ in how much of the original each pair keeps.
    """
    frequencies = theta ** -(np.arange(0, head_dim, 2) / head_dim)
    if scaling is None:
        return frequencies.astype(np.float32)
    match scaling["rope_type"]:
        case "llama3":
            turns = scaling[_ORIGINAL_LENGTH] * frequencies / (2 * math.pi)
            low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
            kept = np.clip((turns - low) / (high - low), 0, 1)
        case "yarn":
            kept = _kept_by_yarn(head_dim, theta, scaling)
        case _:
            kept = np.zeros_like(frequencies)
    return (frequencies * (kept + (1 - kept) / scaling["factor"])).astype(np.float32)


def amplitude(scaling: Mapping[str, Any] | None) -> float:
    """The factor on cosine and sine, by which YaRN sharpens attention. It is 1 for other types."""
    if scaling is None or scaling["rope_type"] != "yarn":
        return 1.0
    if "attention_factor" in scaling:
        return scaling["attention_factor"]
    growth = 0.1 * math.log(max(scaling["factor"], 1))
    if "mscale" in scaling and "mscale_all_dim" in scaling:
        return (1 + scaling["mscale"] * growth) / (1 + scaling["mscale_all_dim"] * growth)
    return 1 + growth


def _kept_by_yarn(head_dim: int, theta: float, scaling: Mapping[str, Any]) -> np.ndarray:
    """A ramp over the pairs' indices, from those that turn often in the original context."""

    def pair_that_makes(turns: float) -> float:
        return head_dim / 2 * math.log(scaling[_ORIGINAL_LENGTH] / (2 * math.pi * turns), theta)

    first = pair_that_makes(scaling.get("beta_fast", 32))
    last = pair_that_makes(scaling.get("beta_slow", 1))
    if scaling.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    return 1 - np.clip((np.arange(head_dim // 2) - first) / ((last - first) or 1e-3), 0, 1)
