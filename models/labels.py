"""Which tokens count towards a loss."""

import jax
import numpy as np

IGNORED = -100
"""The label of a token that has no target."""

PADDING = 0
"""The segment id of a token that belongs to no document."""


def counted[Array: (jax.Array, np.ndarray)](
    labels: Array, segment_ids: Array | None = None, ignore_index: int = IGNORED
) -> Array:
    """True for each token that has a label and is not padding.

    >>> import numpy as np
    >>> counted(np.array([5, -100, 7]), np.array([1, 1, 0])).tolist()
    [True, False, False]
    """
    has_label = labels != ignore_index
    return has_label if segment_ids is None else has_label & (segment_ids != PADDING)
