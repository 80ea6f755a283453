"""Writes JAX's elementwise primitives in terms of the operations that the kernel has."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.typing import DTypeLike

from coda_jax.ir import graph
from coda_jax.ir.atoms import array_type
from coda_jax.ir.elementwise import OPS
from coda_jax.ir.graph import BOOL, FLOAT, INT, Node
from coda_jax.ir.roles import Refused

_FLOATS = (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)


def node_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype in which values of `dtype` are computed."""
    if jnp.issubdtype(dtype, jnp.floating):
        return FLOAT
    return BOOL if dtype == BOOL else INT


def _convert(x: Node, to: np.dtype) -> Node:
    dtype = node_dtype(to)
    if dtype == BOOL and x.dtype != BOOL:  # Mosaic's own conversion keeps only the lowest bit.
        return graph.apply("ne", x, graph.constant(0, x.dtype), dtype=BOOL)
    if x.dtype != dtype:
        x = graph.apply("convert", x, params=(dtype,), dtype=dtype)
    return graph.apply("round_to", x, params=(to,)) if dtype == FLOAT and to.itemsize < 4 else x


def _power(x: Node, y: Node) -> Node:
    if y.op == "constant" and y.params[0] in range(-8, 9):
        return graph.apply("integer_pow", x, params=(int(y.params[0]),))
    return graph.apply("pow", x, _convert(y, FLOAT))


def _is_benign_divisor(node: Node) -> bool:
    return node.op == "constant" and 1e-30 < abs(node.params[0]) < 1e30


def elementwise(eqn: core.JaxprEqn, *args: Node) -> Node:
    """The result of an equation that maps each element on its own."""
    name = eqn.primitive.name
    is_select = name == "select_n" and args[0].dtype == BOOL and len(args) == 3
    if not (is_select or name in OPS or name in ("add_any", "clamp", "convert_element_type")):
        raise Refused("it is not an elementwise map or a reduction that the kernel has")
    result = array_type(eqn.outvars[0]).dtype
    if result not in (*_FLOATS, np.int32, np.int64, BOOL):
        raise Refused(f"it computes in {result}, not in a 16- or 32-bit float, int32 or bool")
    dtype = node_dtype(result)

    def apply(op: str, *operands: Node, params: tuple = ()) -> Node:
        return graph.apply(op, *operands, params=params, dtype=dtype)

    match name:
        case "convert_element_type":
            return _convert(args[0], result)
        case "select_n":
            return apply("where", args[0], args[2], args[1])
        case "clamp":
            return apply("min", apply("max", args[1], args[0]), args[2])
        case "integer_pow":
            return apply(name, *args, params=(eqn.params["y"],))
        case "pow":
            return _power(*args)
        case "div" if dtype == FLOAT and _is_benign_divisor(args[1]):
            return apply("mul", args[0], graph.constant(1 / args[1].params[0]))
        case "max" | "min" if dtype == BOOL:
            return apply("or" if name == "max" else "and", *args)
        case "round" if eqn.params["rounding_method"] != lax.RoundingMethod.TO_NEAREST_EVEN:
            raise Refused("only rounding to the nearest even number is supported")
    return apply(name.removesuffix("_any"), *args)
