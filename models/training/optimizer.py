"""AdamW with clipping, warm-up and decay."""

from typing import Any

import jax
import optax

from coda_jax.models.training.recipe import Optimization

_FINAL_FRACTION = 0.1


def make_schedule(recipe: Optimization) -> optax.Schedule:
    """The learning rate after a given number of finished steps. It is never zero."""
    peak, warmup = recipe.learning_rate, recipe.warmup_steps
    span = max(recipe.steps - warmup - 1, 1)
    decay = {
        "cosine": optax.cosine_decay_schedule(peak, span, alpha=_FINAL_FRACTION),
        "linear": optax.linear_schedule(peak, peak * _FINAL_FRACTION, span),
        "constant": optax.constant_schedule(peak),
    }[recipe.schedule]
    if warmup == 0:
        return decay
    rise = optax.linear_schedule(peak / (warmup + 1), peak, warmup)
    return optax.join_schedules([rise, decay], [warmup])


def make_optimizer(recipe: Optimization) -> optax.GradientTransformation:
    clip = optax.clip_by_global_norm(recipe.clip_norm) if recipe.clip_norm else optax.identity()
    adamw = optax.adamw(
        make_schedule(recipe), b1=0.9, b2=0.95, weight_decay=recipe.weight_decay, mask=_matrices
    )
    return optax.chain(clip, adamw)


def _matrices(params: Any) -> Any:
    return jax.tree.map(lambda param: param.ndim >= 2, params)
