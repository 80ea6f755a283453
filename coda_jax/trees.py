"""The name of a type that Python cannot express."""

from typing import Any

type PyTree = Any
"""Arrays, or their shapes, in any nest of the containers that JAX knows."""
