"""Parsers of the values that the commands' flags take."""

import argparse
from collections.abc import Callable, Sequence


def names(known: Sequence[str]) -> Callable[[str], tuple[str, ...]]:
    def parse(text: str) -> tuple[str, ...]:
        if unknown := [name for name in text.split(",") if name not in known]:
            raise argparse.ArgumentTypeError(f"expected some of {','.join(known)}; got {unknown}")
        return tuple(dict.fromkeys(text.split(",")))

    return parse


def listed(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(","))


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def widths(text: str) -> tuple[tuple[int, int], ...]:
    pairs = [pair.partition("x") for pair in text.split(",")]
    if not all(times for _, times, _ in pairs):
        raise argparse.ArgumentTypeError(f"expected pairs such as 2048x8192, got {text!r}")
    return tuple((positive(width), positive(mlp_width)) for width, _, mlp_width in pairs)
