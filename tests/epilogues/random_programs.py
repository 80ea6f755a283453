"""Random epilogues and chains. Each draws its structure as it runs, the same for the same seed."""

import functools
import random

import jax
import jax.numpy as jnp
from jax import lax

import coda_jax as coda


@jax.custom_jvp
def _with_its_own_rule(x):
    return 0.5 * x


_with_its_own_rule.defjvp(lambda xs, ts: (0.5 * xs[0], jnp.cos(xs[0]) * ts[0]))

SMOOTH = [
    *(jnp.tanh, jnp.sin, jnp.negative, jax.nn.silu, jax.nn.gelu, jax.nn.sigmoid, jax.nn.softplus),
    *(jax.nn.elu, _with_its_own_rule, lax.stop_gradient),
    functools.partial(jax.nn.gelu, approximate=False),
    lambda x: jnp.log1p(x * x),
    lambda x: jax.nn.relu(x) ** 2 / 2,
    lambda x: x * 1.0 + 0.25,
]
KINKED = [jax.nn.relu, jnp.abs, jax.nn.leaky_relu, lambda x: jnp.clip(x, -0.5, 1.0)]
BINARY = [jnp.add, jnp.subtract, lambda a, b: a * b / 2, lambda a, b: a / (1 + b * b)]
REDUCTIONS = [jnp.mean, jnp.max, jnp.min, lambda x, **axes: jnp.sum(x, **axes) / 8]
OPERANDS = ["tile", "per_row", "per_column", "scalar", "row_index", "column_index"]


def _within_group(rng, tile, other, unary):
    (a, b), (c, d) = jnp.split(tile, 2, axis=1), jnp.split(other, 2, axis=1)
    reduce = functools.partial(rng.choice(REDUCTIONS), axis=1, keepdims=True)
    return rng.choice(
        [
            lambda: jnp.concatenate([a * c - b * d, b * c + a * d], axis=1) / 2,
            lambda: jnp.concatenate([unary(b), a + reduce(d)], axis=1),
            lambda: jnp.roll(tile, 8, axis=1) + other,
            lambda: jnp.pad(tile[:, 8:], ((0, 0), (0, 8)), constant_values=0.5),
            lambda: other * unary(reduce(tile)),
            lambda: jax.nn.softmax(tile, axis=1) * 8,
        ]
    )()


def random_epilogue(seed, kinds, ways, grouped, results, kinked):
    """A function of `ways` accumulators and operands of `kinds`, with a result for each axis of
    `results`: "tile", or the axis to reduce."""

    def epilogue(*args):
        rng = random.Random(seed)
        unaries = SMOOTH + KINKED * kinked
        binaries = BINARY + [jnp.maximum, jnp.minimum] * kinked
        tiles, shape = list(args[:ways]), args[0].shape
        others = [x if x.dtype == jnp.float32 else (x % 5 - 2) / 2 for x in args[ways:]]
        if "per_row" in kinds and rng.random() < 0.6:  # A deferred norm, spelled once or twice.
            row = others[kinds.index("per_row")]
            tiles = [z * lax.rsqrt(row * row + 0.5) for z in tiles * rng.choice([1, 1, 2])]
        if len(tiles) > 1:
            tiles.append(rng.choice(binaries)(tiles[0], tiles[-1]))

        for _ in range(rng.randrange(5)):
            unary, binary, last = rng.choice(unaries), rng.choice(binaries), tiles[-1]
            other = rng.choice(others * 2 + tiles)
            match rng.choice(
                ["unary", "binary", "binary", "where", "vector"] + ["group"] * 3 * grouped
            ):
                case "unary":
                    tiles.append(unary(last))
                case "binary":
                    tiles.append(binary(*rng.sample([last, other], 2)))
                case "where" if others:
                    tiles.append(jnp.where(rng.choice(args[ways:]) > 0.3, last, other))
                case "vector" if others:
                    others.append(binary(unary(rng.choice(others)), rng.choice(others)))
                    tiles.append(last + others[-1])
                case "group":
                    tiles.append(_within_group(rng, last, jnp.broadcast_to(other, shape), unary))

        def result(axis):
            tile = jnp.broadcast_to(rng.choice(tiles * 3 + others), shape)
            if axis == "tile":
                return tile
            if axis == 1 and rng.random() < 0.2:
                return coda.row_logsumexp(tile)[:, None]
            if grouped and axis != 0 and rng.random() < 0.3:
                tile = tile[:, 8:]
            reduced = rng.choice(REDUCTIONS)(tile, axis=axis, keepdims=True)
            return rng.choice(unaries)(reduced) if rng.random() < 0.3 else reduced

        return tiles[-1], *map(result, results)

    return epilogue


def random_chain(seed, gemm, take, dtype, kinked):
    """One to three stages. `take(shape, scale, dtype)` supplies each input."""
    rng = random.Random(seed)
    rows = rng.choice([(1,), (5,), (2, 7), (32,), (32,), (77,)])
    made = {"tile": [take((*rows, rng.choice([8, 32, 40])), 1.0, dtype)]}
    made |= {"per_row": [], "per_column": [], "scalar": [], "repeated": []}
    returned = []

    def array(kind, shape, scale=1.0):
        """A value that an earlier stage made or used, if one fits, or else a new input."""
        fitting = [x for x in made[kind] if x.shape == shape]
        if fitting and rng.random() < 0.8:
            return rng.choice(fitting)
        made[kind].append(take(shape, scale, rng.choice([dtype, jnp.float32])))
        return maybe_frozen(made[kind][-1])

    def maybe_frozen(x):
        return lax.stop_gradient(x) if rng.random() < 0.15 else x

    sources = [maybe_frozen(made["tile"][0])]
    for _ in range(rng.randint(1, 3)):
        x = rng.choice([sources[-1]] * 2 + sources)
        x = jnp.sin(x) if rng.random() < 0.15 else x
        group = rng.choice([None, None, None, 16, 32])
        n = group * rng.randint(1, 3) if group else rng.choice([1, 32, 32, 40, 72])
        ways, transposed, k = rng.choice([1, 1, 2]), rng.random() < 0.3, x.shape[-1]
        shape = (n, k) if transposed else (k, n)
        ws = tuple(maybe_frozen(take(shape, k**-0.5, dtype)) for _ in range(ways))

        shapes = {"tile": (*rows, n), "per_row": rows, "per_column": (n,), "scalar": ()}
        shapes["repeated"] = (*rows, group)
        kinds = rng.choices(OPERANDS + ["per_row"] + ["repeated"] * bool(group), k=rng.randrange(4))
        operands = [
            getattr(coda, kind)(*([array(kind, shapes[kind])] if kind in shapes else []))
            for kind in kinds
        ]
        axes = rng.choices(["tile", 0, 1, 1, None], k=rng.randrange(3))
        epilogue = random_epilogue(rng.random(), kinds, ways, bool(group), axes, kinked)
        options = {"group": group, "transposed": transposed, "recompute": rng.random() < 0.3}
        if rng.random() < 0.15:
            options["add_to"] = array("tile", shapes["tile"]).astype(x.dtype)
        results = gemm(x, ws if ways == 2 else ws[0], epilogue, *operands, **options)

        for axis, y in zip(["tile", *axes], results, strict=True):
            kind = {"tile": "tile", 0: "per_column", 1: "per_row", None: "scalar"}[axis]
            if group and axis in (1, None):  # One value for each group.
                y = y.reshape(*shapes[kind], -1).mean(-1)
            made[kind].append(y.reshape(shapes[kind]))
            sources += [made[kind][-1]] * (kind == "tile")
            returned += [made[kind][-1]] * (rng.random() < 0.4)
    return [*returned, sources[-1]]
