"""The two products that an accumulator's cotangent `d_acc` enters.

dx = d_acc @ W.T      held back as `Pending`, for the epilogue of the stage that made `x`
dW = x.T @ d_acc      run at once, or when `x` has been rebuilt

For an adapter's `B`, one kernel gives both at once.
"""

import collections
import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import jax
from jax import lax
from jax.extend.core import Var

from coda_jax.autodiff import factors
from coda_jax.autodiff.cotangents import Cotangent, Pending
from coda_jax.ir.atoms import array_type
from coda_jax.runtime import dispatch, fp8, low_rank
from coda_jax.runtime.product import FIRST, Factor, Pair, scale_rows
from coda_jax.stages.stage import Stage


@dataclasses.dataclass(frozen=True, eq=False)
class Use:
    """One product `x @ w` of a stage.

    Attributes:
      w: None if the weight needs no gradient.
      saved_x: None if `x` will be rebuilt, or is not needed.
      saved_w: None if `x` needs no gradient.
      r: The stage's detached row scale, which `d_acc` then lacks.
      r_identity: Equal for equal `r`.
      ranks: The weight's, if it is an adapter's `B`.
    """

    stage: Stage
    is_fp8: bool
    x: Var
    w: Var | None
    saved_x: Factor | None
    saved_w: Factor | None
    r: jax.Array | None
    r_identity: Hashable
    ranks: range | None


class _Uncast(NamedTuple):
    use: Use
    d_acc: jax.Array
    top: jax.Array


def scales_for(uses: Sequence[Use], tops: Sequence[jax.Array]) -> list[jax.Array]:
    """FP8 scales for cotangents that meet in one `x`, which let them share an accumulator."""
    weights = [use.saved_w for use in uses if use.saved_w is not None]
    return fp8.joint_scales(tops, weights) if weights else list(map(fp8.tensor_scale, tops))


class Gradients:
    """Every value's cotangent so far."""

    def __init__(self) -> None:
        self.of: collections.defaultdict[Var, Cotangent] = collections.defaultdict(Cotangent)
        self._uncast: dict[Hashable, list[_Uncast]] = {}

    def add(self, use: Use, d_acc: jax.Array) -> None:
        """Takes the cotangent of a product that is not FP8."""
        if use.w is not None and (both := _adapter_gradients(use, d_acc)):
            self.of[use.x].arrays.append(both[0])
            self.of[use.w].arrays.append(both[1])
        else:
            self.add_factors(use, Factor(d_acc), Factor(d_acc, FIRST))

    def add_for_fp8(self, use: Use, d_acc: jax.Array, tops: jax.Array) -> None:
        """Takes a cotangent with its rows' maxima. It is cast when its siblings are known too."""
        key = use.x, use.r_identity, use.stage.implementation
        top = fp8.as_stored(tops, d_acc.dtype)
        self._uncast.setdefault(key, []).append(_Uncast(use, d_acc, top))

    def cast_for(self, variables: Iterable[Var]) -> None:
        """Casts the waiting cotangents that the gradients of `variables` need."""
        wanted = set(variables)
        for key, group in list(self._uncast.items()):
            if any(use.x in wanted or use.w in wanted for use, _, _ in group):
                self._cast(self._uncast.pop(key))

    def _cast(self, group: Sequence[_Uncast]) -> None:
        uses, _, tops = zip(*group, strict=True)
        origin, joint = "the gradient's maximum, from its epilogue", object()
        for (use, d_acc, top), shared in zip(group, scales_for(uses, tops), strict=True):
            scales = (shared if use.saved_w else None, fp8.tensor_scale(top) if use.w else None)
            copies = fp8.cast(
                d_acc,
                *scales,
                rows=use.stage.rows,
                implementation=use.stage.implementation,
            )
            self.add_factors(use, *fp8.as_factors(copies, scales, origin), joint)

    def add_factors(
        self, use: Use, for_x: Factor | None, for_w: Factor | None, joint: Hashable = None
    ) -> None:
        """Takes `d_acc` as a factor of each product. FP8 ones that share a scale share `joint`."""
        if for_x is not None and (weight := use.saved_w) is not None:
            if use.stage.rows.axes:  # Or XLA would keep the forward's gathered weight alive.
                for_x, weight = lax.optimization_barrier((for_x, weight))
            pair, scale = Pair(for_x.times(use.r), (weight,)), (joint, use.r_identity)
            self.of[use.x].products.append(Pending(pair, use.stage.implementation, scale))
        if for_w is None or (w := use.w) is None:
            return

        def add(x: Factor) -> None:
            self.of[w].arrays.append(_weight_gradient(use, x, for_w, array_type(w)))

        if use.saved_x is None:
            self.of[use.x].waiting.append(lambda x: add(_rebuilt(use, x)))
        else:
            add(use.saved_x)


def _rebuilt(use: Use, x: jax.Array) -> Factor:
    x = use.stage.rows.fit(x, 1)
    kept = factors.quantised(use.stage, x, use.r, None, (False, True))[1] if use.is_fp8 else None
    return kept or Factor(x, FIRST)


def _with_row_scale(use: Use, x: jax.Array) -> jax.Array:
    return x if use.r is None else scale_rows(x, use.r).astype(x.dtype)


def _adapter_gradients(use: Use, d_acc: jax.Array) -> tuple[jax.Array, jax.Array] | None:
    """The cotangents of `x` and `w`, if both are wanted and the adapters' kernel can give them."""
    stage, u, b = use.stage, use.saved_x, use.saved_w
    if use.ranks is None or u is None or b is None:
        return None
    if not (kernel := low_rank.kernel_for(use.ranks, stage.dtype, stage.implementation)):
        return None
    du, db = low_rank.gradients(
        d_acc,
        _with_row_scale(use, u.values),
        b.values if stage.transposed else b.values.T,
        ranks=use.ranks,
        rows=stage.rows,
        implementation=kernel,
    )
    du = du if use.r is None else scale_rows(du, use.r)
    return du, (db if stage.transposed else db.T).astype(stage.dtype)


def _weight_gradient(use: Use, x: Factor, d_acc: Factor, like: jax.core.ShapedArray) -> jax.Array:
    stage, name = use.stage, f"{use.stage.program.name}_weight_gradient"
    if not use.is_fp8:
        x = x.with_values(_with_row_scale(use, x.values))
    # XLA would join the products that share `x` into one, at the price of copying each `d_acc`.
    x, d_acc = lax.optimization_barrier((x, d_acc))
    left, right = (d_acc, x) if stage.transposed else (x, d_acc)
    if use.is_fp8:
        total = dispatch.multiply_transposed(name, left, right, stage.rows, stage.implementation)
        return total.astype(like.dtype)
    mesh = stage.rows.mesh or like.sharding.mesh  # A NumPy array has none of its own.
    sharding = jax.NamedSharding(mesh, like.sharding.spec) if mesh.explicit_axes else None
    return dispatch.multiply(name, left, right, like.dtype, sharding=sharding)
