"""Times candidates in turns, under a load that lasts long enough to reach the card's power limit.

The tuner and the benchmark both use it. Short bursts would rank candidates by their place in the
queue, since the card's clock takes about a tenth of a second to settle under a new load.
"""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping

type Run = Callable[[int], object]
"""Makes so many calls, and waits for the device."""

type Burst = Callable[[int], float | None]
"""Gives the seconds for each of so many calls, or None to withdraw its candidate."""


def settling_seconds(seconds: float) -> float:
    """How long to load the card before turns of `seconds`.

    After a rest it overshoots its power limit, and pays that back about a second later.
    """
    return min(1.5, 5 * seconds)


def seconds_per_call(run: Run, calls: int) -> float:
    """Times `run(calls)`, after half as many calls that are not timed.

    Those let the card's clock settle, which still reflects the candidate before.
    """
    run(max(1, calls // 2))
    start = time.perf_counter()
    run(calls)
    return (time.perf_counter() - start) / calls


def take_turns[K](bursts: Mapping[K, Burst], seconds: float) -> Iterator[dict[K, float]]:
    """Yields rounds without end. In each, every candidate is timed for about `seconds`.

    A round gives each candidate's seconds per call. Every other one goes backwards, so that drift
    and a neighbour's heat favour no one.
    """
    latest: dict[K, float] = {}

    def turn(key: K, calls: int) -> None:
        if (found := bursts[key](calls)) is None:
            latest.pop(key, None)
        else:
            latest[key] = found

    for key in bursts:
        turn(key, 1)
    for key in list(latest)[:1]:
        turn(key, 1 + int(settling_seconds(seconds) / latest[key]))
    for direction in itertools.cycle((1, -1)):
        for key in list(latest)[::direction]:
            turn(key, max(2, math.ceil(seconds / latest[key])))
        yield dict(latest)
