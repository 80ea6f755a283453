"""The ops that call the library: a stage with its epilogue, and the loss head."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from coda_jax import operands
from coda_jax.fuse.epilogue import Code
from coda_jax.fuse.lowering import OperandKind, Slot
from coda_jax.fuse.steps import Op, plain, typed_like
from coda_jax.fuse.views import View
from coda_jax.gemm import gemm
from coda_jax.ops import RMSNorm
from coda_jax.ops.loss import linear_cross_entropy
from coda_jax.runtime.implementation import Implementation, Precision
from coda_jax.runtime.sharding import over_rows, whole

type Args = Sequence[Any]


class Read(NamedTuple):
    """A view of one of a step's inputs."""

    number: int
    view: View

    def __call__(self, args: Args) -> jax.Array:
        return self.view(plain(args[self.number]))


class Vector(NamedTuple):
    """`coefficient` times each input to its power: a gain or a bias, in float32."""

    size: int
    coefficient: float
    powers: tuple[tuple[Read, float], ...]

    def __call__(self, args: Args) -> jax.Array:
        parts = [whole(read(args)).astype(jnp.float32) for read, _ in self.powers]
        parts = [x if p == 1 else x**p for x, (_, p) in zip(parts, self.powers, strict=True)]
        if self.coefficient != 1 or not parts:
            parts.append(jnp.full(self.size, self.coefficient, jnp.float32))
        result = parts[0]
        for part in parts[1:]:
            result *= part
        return result


@dataclasses.dataclass(frozen=True)
class Linear:
    """`(rmsnorm(x) * gain + sum(shifts)) @ w` for each weight, or with no `eps`, `x @ w`.

    `x` is the step's first input.
    """

    weights: tuple[Read, ...]
    transposed: bool
    eps: float | None
    gain: Vector
    shifts: tuple[Vector, ...]

    def x(self, args: Args) -> Any:
        return plain(args[0]) if self.eps is None else args[0]

    def norm(self, args: Args) -> RMSNorm | None:
        return None if self.eps is None else RMSNorm(self.gain(args), self.eps)

    def weight(self, way: int, args: Args) -> jax.Array:
        number, view = self.weights[way]
        w = jnp.asarray(plain(args[number]))
        if any(jax.typeof(w).sharding.spec) and (w.shape != view.shape or not view.is_reshape):
            w = whole(w.astype(plain(args[0]).dtype))  # A view may cut across devices.
        return view(w)

    def biases(self, w: jax.Array, args: Args) -> list[jax.Array]:
        """What the norm's shifts add to each column."""
        axis = int(self.transposed)
        spread = (jnp.expand_dims(shift(args), 1 - axis) for shift in self.shifts)
        return [(shift * w.astype(jnp.float32)).sum(axis) for shift in spread]


class Operand(NamedTuple):
    """Its pieces, side by side and then zeros, fill each group of `width` lanes."""

    kind: OperandKind
    pieces: tuple[Read, ...]
    width: int
    shape: tuple[int, ...]

    def __call__(self, args: Args) -> operands.Operand:
        pieces = [read(args) for read in self.pieces]
        x = pieces[0] if len(pieces) == 1 else jnp.concatenate(pieces, axis=-1)
        if self.width > 1 and x.shape[-1] < self.width:
            x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, self.width - x.shape[-1])])
        x = (whole(x) if self.kind == "per_column" else x).reshape(self.shape)
        return getattr(operands, self.kind)(x)


@dataclasses.dataclass(frozen=True)
class Stage(Op):
    """One call of `gemm`. If its result is a value of the user's as it is, `aval` is its type."""

    is_stage: ClassVar[bool] = True

    name: str
    linear: Linear
    code: Code
    slots: tuple[Slot, ...]
    operands: tuple[Operand, ...]
    group: int | None
    dtype: Any
    aval: Any
    implementation: Implementation | None
    precision: Precision | None

    @property
    def adds_residual(self) -> bool:
        return any(operand.kind == "tile" for operand in self.operands)

    def __call__(self, *args: Any) -> Sequence[Any]:
        linear, ways = self.linear, len(self.linear.weights)
        weights = [linear.weight(way, args) for way in range(ways)]
        biases = [sum(linear.biases(w, args)) for w in weights] if linear.shifts else []

        def epilogue(*given: jax.Array) -> jax.Array:
            values = list(given[: len(given) - len(biases)])
            for way, bias in enumerate(given[len(values) :]):
                values[way] += bias
            leaves = [
                values[at] if lanes is None else lax.slice_in_dim(values[at], *lanes, axis=1)
                for at, lanes in self.slots
            ]
            return jnp.broadcast_to(self.code(*leaves)[0], values[0].shape)

        y = gemm(
            linear.x(args),
            weights[0] if ways == 1 else (weights[0], weights[1]),
            epilogue,
            *(operand(args) for operand in self.operands),
            *map(operands.per_column, biases),
            norm=linear.norm(args),
            group=self.group,
            out_dtype=self.dtype,
            transposed=linear.transposed,
            implementation=self.implementation,
            precision=self.precision,
            name=self.name,
        )
        return [y if self.aval is None else typed_like(y, self.aval)]


@dataclasses.dataclass(frozen=True)
class Logits:
    """`cap * tanh((scale * linear + sum(biases)) / cap)`, or with no `cap`, what is inside."""

    linear: Linear
    scale: float
    biases: tuple[Vector, ...]
    cap: float | None
    labels: Read
    vocabulary: int

    def weight_and_bias(self, args: Args) -> tuple[jax.Array, jax.Array | None]:
        w = self.linear.weight(0, args)
        w = w if self.scale == 1 else w.astype(jnp.float32) * self.scale
        biases = [bias(args) for bias in self.biases] + self.linear.biases(w, args)
        return w, sum(biases[1:], biases[0]) if biases else None

    def clipped_labels(self, args: Args) -> jax.Array:
        return jnp.clip(self.labels(args).astype(jnp.int32), 0, self.vocabulary - 1)


@dataclasses.dataclass(frozen=True)
class Head(Op):
    """Each row's negative log-likelihood, and with `finds_best`, its best column."""

    logits: Logits
    finds_best: bool
    implementation: Implementation | None

    @property
    def stands_alone(self) -> bool:
        return True

    def __call__(self, *args: Any) -> Sequence[Any]:
        linear, (w, bias) = self.logits.linear, self.logits.weight_and_bias(args)
        result = linear_cross_entropy(
            linear.x(args),
            w,
            self.logits.clipped_labels(args),
            norm=linear.norm(args),
            reduction="none",
            bias=bias,
            soft_cap=self.logits.cap,
            return_stats=self.finds_best,
            transposed=linear.transposed,
            implementation=self.implementation,
        )
        return [result[0], result[1].best] if self.finds_best else [result]


@dataclasses.dataclass(frozen=True)
class OneLogit(Op):
    """Each row's logit of its label, or with `summed`, the sum of its logits. It takes no GEMM."""

    logits: Logits
    summed: bool

    def __call__(self, *args: Any) -> Sequence[Any]:
        logits, norm = self.logits, self.logits.linear.norm(args)
        axis = 0 if logits.linear.transposed else 1

        def compute(x: jax.Array, labels: jax.Array, w: jax.Array, bias: Any, norm: Any) -> Any:
            def column(array: jax.Array, axis: int) -> jax.Array:
                if self.summed:
                    return lax.broadcast(array.sum(axis, dtype=jnp.float32), labels.shape)
                return jnp.moveaxis(array, axis, 0)[labels].astype(jnp.float32)

            x = x.astype(jnp.float32) if norm is None else _normalised(x, norm)
            z = (x * column(w, axis)).sum(-1) + (0 if bias is None else column(bias, 0))
            return z if logits.cap is None else logits.cap * jnp.tanh(z / logits.cap)

        rows = plain(args[0]), logits.clipped_labels(args)
        return [over_rows(compute, rows, (*logits.weight_and_bias(args), norm))]


def _normalised(x: jax.Array, norm: RMSNorm) -> jax.Array:
    x = x.astype(jnp.float32)
    r = lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + norm.eps)
    return x * r * lax.broadcast(norm.weight, x.shape[:-1])
