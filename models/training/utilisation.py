"""Model FLOPs utilisation (MFU): the arithmetic that a step needs, over what the cards could do."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Self

import jax

from coda_jax.models.architecture import layer_kind
from coda_jax.models.config import LlamaConfig

# Dense bfloat16 TFLOPS, by a pattern for the device's name. The first match counts.
_PEAKS = {
    r"H100 PCIe": 756,
    r"H[12]00 NVL": 835,
    r"H[128]00|GH200": 989,
    r"B200": 2250,
    r"A[18]00": 312,
    r"L40S": 362,
    r"L4": 121,
    r"RTX 4090$": 165,
}


@dataclasses.dataclass(frozen=True)
class Utilisation:
    """The FLOPs of a step's blocks, those of the head for each counted token, and the peak rate."""

    blocks: float
    head: float
    peak: float

    @classmethod
    def of(
        cls,
        config: LlamaConfig,
        trained: Mapping[str, jax.ShapeDtypeStruct],
        frozen: Mapping[str, jax.ShapeDtypeStruct],
        batch_size: int,
        length: int,
        devices: Sequence[jax.Device],
    ) -> Self | None:
        """`trained` and `frozen` are the parameters by name. None if the peak is not known."""
        kind = devices[0].device_kind
        peaks = [peak for name, peak in _PEAKS.items() if re.search(rf"\b({name})\b", kind)]
        if not peaks or "MIG" in kind:
            return None
        # A weight takes part in three products of two FLOPs each, or in two if it is frozen.
        flops = {name: 6 * weight.size for name, weight in trained.items() if weight.ndim == 2}
        flops |= {name: 4 * weight.size for name, weight in frozen.items() if weight.ndim == 2}
        projections = sum(count for name, count in flops.items() if name.startswith("layers."))
        # Attention has two products, each with two more in backward, for each key that is seen.
        width = config.num_attention_heads * config.head_dim
        layers = range(config.num_hidden_layers)
        keys = sum(_mean_keys(length, layer_kind(config, layer).window) for layer in layers)
        head = flops.get("lm_head.weight") or flops["embed_tokens.weight"]
        blocks = batch_size * length * (projections + 12 * width * keys)
        return cls(blocks, head, 1e12 * peaks[0] * len(devices))

    def seconds_at_peak(self, counted_tokens: float) -> float:
        return (self.blocks + self.head * counted_tokens) / self.peak


def _mean_keys(length: int, window: int | None) -> float:
    """How many keys a token of a causal row attends to, on average."""
    window = min(window or length, length)
    return window - window * (window - 1) / (2 * length)
