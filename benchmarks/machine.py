"""What a result was measured on."""

import datetime
import importlib.metadata
import platform
from typing import Any

import jax


def describe() -> dict[str, Any]:
    device = jax.devices()[0]
    versions = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "flax")}
    backend = " ".join(device.client.platform_version.split())
    return {
        "card": device.device_kind,
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "versions": {"python": platform.python_version(), "backend": backend, **versions},
    }
