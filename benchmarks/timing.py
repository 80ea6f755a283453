"""Times candidates in turns, under a load that lasts long enough to reach the power limit."""

import contextlib
import math
import statistics
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

Entry = dict[str, Any]
Burst = Callable[[int], float]

_MESSAGE_LENGTH = 600


@contextlib.contextmanager
def recording_failure(entry: Entry) -> Iterator[None]:
    """An exception marks this candidate's entry as failed, and spares the other candidates."""
    try:
        yield
    except Exception as error:
        traceback.print_exception(error, limit=-3, chain=False)
        entry.update(status="failed", message=f"{type(error).__name__}: {error}"[:_MESSAGE_LENGTH])


def settling_seconds(seconds: float) -> float:
    """How long to load the card before turns of `seconds`.

    After a rest it overshoots its power limit, and pays that back about a second later.
    """
    return min(1.5, 5 * seconds)


def seconds_per_call(run: Callable[[int], Any], calls: int) -> float:
    """Times `run(calls)`, which waits for the device, after some calls that are not timed.

    Those let the card's clock settle, which still reflects the candidate before.
    """
    run(max(1, calls // 2))
    start = time.perf_counter()
    run(calls)
    return (time.perf_counter() - start) / calls


def interleave(
    bursts: Mapping[str, Burst], entries: Mapping[str, Entry], seconds: float, rounds: int
) -> None:
    """Adds each candidate's times to its entry. A burst gives the seconds a call for so many calls.

    Every other round goes backwards, so that drift and a neighbour's heat favour no one.
    """
    latest: dict[str, float] = {}
    samples: dict[str, list[float]] = {name: [] for name in bursts}
    for name, burst in bursts.items():
        with recording_failure(entries[name]):
            latest[name] = burst(1)
    for name in list(latest)[:1]:
        with recording_failure(entries[name]):
            bursts[name](1 + int(settling_seconds(seconds) / latest[name]))
    for index in range(rounds):
        for name in list(bursts)[:: -1 if index % 2 else 1]:
            if entries[name]["status"] != "failed":
                with recording_failure(entries[name]):
                    latest[name] = bursts[name](max(2, math.ceil(seconds / latest[name])))
                    samples[name].append(1e3 * latest[name])
    for name, times in samples.items():
        if len(times) == rounds:
            median = statistics.median(times)
            spread = (max(times) - min(times)) / median
            entries[name].update(ms=median, spread=spread, samples_ms=times)
