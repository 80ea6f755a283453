"""Runs of several processes: they join, agree, and stop together."""

import contextlib
import hashlib
import itertools
import json
from collections.abc import Iterator

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils

from coda_jax.models.data.errors import InputError
from coda_jax.models.training.options import ProcessOptions

PATIENCE_SECONDS = 7 * 24 * 3600
"""The limit on a wait for slow work. A process that dies is found by its heartbeat instead."""

_MESSAGE_BYTES = 1024
_barriers = itertools.count()


@contextlib.contextmanager
def joined(options: ProcessOptions) -> Iterator[None]:
    """Joins the other processes, if there are any. JAX waits only 300 s for them."""
    if options.coordinator is not None:
        # That service would catch SIGTERM and keep the process alive.
        jax.config.update("jax_enable_preemption_service", False)
        jax.distributed.initialize(
            options.coordinator,
            options.num_processes,
            options.process_id,
            cluster_detection_method="deactivate",
        )
    try:
        yield
    except (InputError, OSError):
        if options.coordinator is not None:
            # Releases a thread of Orbax that waits for a process whose write failed.
            jax.distributed.shutdown()
        raise


def is_first() -> bool:
    """Whether this is the process that prints, and writes the metrics and the exports."""
    return jax.process_index() == 0


def everyone(condition: bool) -> bool:
    """Whether `condition` holds in all processes. All of them must call this."""
    if jax.process_count() == 1:
        return condition
    return bool(multihost_utils.process_allgather(np.bool_(condition)).all())


@contextlib.contextmanager
def together(*, slow: bool = False) -> Iterator[None]:
    """Raises in every process if the block raises `InputError` or `OSError` in any.

    With `slow`, one process may take days longer than another, which no collective would wait for.
    """
    if jax.process_count() == 1:
        yield
        return
    failure = None
    try:
        yield
    except (InputError, OSError) as error:
        failure = error
    if slow:
        barrier = ocp.multihost.get_barrier_sync_fn()
        barrier(key=f"coda-jax-{next(_barriers)}", timeout_ms=1000 * PATIENCE_SECONDS)
    if everyone(failure is None):
        return
    messages = _gather(str(failure or "").encode()[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES))
    if failure is not None:
        raise failure
    index = next(index for index, message in enumerate(messages) if message.strip())
    raise OSError(f"Process {index} stopped: {messages[index].decode(errors='ignore').strip()}")


def check_agreement(description: object) -> None:
    """Processes whose JSON `description` differs would train on a mixture, or wait for ever."""
    if jax.process_count() == 1:
        return
    digests = _gather(hashlib.sha256(json.dumps(description, sort_keys=True).encode()).digest())
    if others := [str(index) for index, digest in enumerate(digests) if digest != digests[0]]:
        raise InputError(
            f"The options, data or checkpoints of process {', '.join(others)} differ from those of "
            "process 0. Every process needs the same command and files, and one shared --output."
        )


def _gather(data: bytes) -> list[bytes]:
    return [
        row.tobytes() for row in multihost_utils.process_allgather(np.frombuffer(data, np.uint8))
    ]
