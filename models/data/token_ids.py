"""Reads records that are already tokenized."""

import numpy as np

from coda_jax.models.data.documents import TokenIds
from coda_jax.models.data.records import Field, Record, field, optional_field
from coda_jax.models.labels import IGNORED

MASKS = ("completion_mask", "assistant_masks", "loss_mask")
"""Fields with 1 for each token that counts."""


def read_token_ids(place: str, record: Record, name: str) -> TokenIds:
    """Labels are as `transformers` has them: each token's own id, or -100."""
    ids = _integers(field(record, name))
    masks = [_mask(mask, ids) for key in MASKS if (mask := optional_field(record, key))]
    real = np.ones(len(ids), bool)
    if attention := optional_field(record, "attention_mask"):
        real = _mask(attention, ids)
    if labelled := optional_field(record, "labels"):
        labels = _integers(labelled, len(ids))
        masks.append(labels != IGNORED)
        if (wrong := np.flatnonzero(masks[-1] & real & (labels != ids))).size:
            raise ValueError(
                f"label {wrong[0] + 1} is {labels[wrong[0]]}, and its token is {ids[wrong[0]]}. "
                f"Each label must be its own token's id or {IGNORED}: do not shift the labels."
            )
    return TokenIds(place, ids[real], np.all(masks, axis=0)[real] if masks else None)


def _integers(field: Field, length: int | None = None) -> np.ndarray:
    items = field.items()
    if not all(isinstance(item, int) and abs(item) < 1 << 62 for item in items):
        raise ValueError(f"the field {field.name!r} must be a flat array of whole numbers.")
    if length is not None and len(items) != length:
        raise ValueError(f"the field {field.name!r} has {len(items)} items for {length} tokens.")
    return np.array(items, np.int64)


def _mask(field: Field, ids: np.ndarray) -> np.ndarray:
    mask = _integers(field, len(ids))
    if not np.isin(mask, (0, 1)).all():
        raise ValueError(f"the field {field.name!r} must hold only 0 and 1.")
    return mask.astype(bool)
