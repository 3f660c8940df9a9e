"""Numbers as people type and read them: 1e22, 70B, 1.4T."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from .errors import InputError

SUFFIXES = {"K": 1e3, "M": 1e6, "B": 1e9, "G": 1e9, "T": 1e12}
COUNT_NAMES = {"params": "parameters", "tokens": "tokens", "flops": "FLOPs"}
Show = Callable[[float], str]


def parse_number(text: str) -> float:
    """A finite number, with an optional K, M, B (or G) or T after it."""
    digits = text.strip().upper()
    scale = SUFFIXES.get(digits[-1:])
    try:
        value = float(digits[:-1]) * scale if scale else float(digits)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise InputError(f"{text!r} is not a number. Write it like 1e22, 70B or 1.4T.")
    return value


def format_count(value: float) -> str:
    """Parameters or tokens to three figures: 886K, 70B, 1.4T."""
    value = float(f"{value:.3g}")
    for suffix in "TBMK":
        if SUFFIXES[suffix] <= value < 1e15:
            return f"{value / SUFFIXES[suffix]:.3g}{suffix}"
    return format_flops(value)


def format_flops(value: float) -> str:
    """Three figures with a short exponent: 5.76e23."""
    return f"{value:.3g}".replace("e+0", "e").replace("e+", "e")


def format_amount(value: float, name: str) -> str:
    """Of "params", "tokens", "flops" or any other column."""
    return format_count(value) if name in ("params", "tokens") else format_flops(value)


def format_duration(seconds: float) -> str:
    """0.4 s, 42 s, 3.5 min, 8.0 h, 2.1 days."""
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"


def format_loss(value: float) -> str:
    return f"{value:#.4g}"


def format_dollars(value: float) -> str:
    return f"${value:,.2f}" if 0.01 <= value < 100 else f"${format_count(value)}"


def format_times(value: float) -> str:
    return f"{float(f'{value:.3g}'):,g}×" if value < 999_000 else f"{format_flops(value)}×"


def format_share(value: float) -> str:
    return f"{value:.1%}"


def rounded(value: float, figures: int) -> float:
    return float(f"{value:.{figures}g}")


def counted(count: int, noun: str) -> str:
    """1 run, or 2,000 runs."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def model_text(params: float, tokens: float) -> str:
    return f"{format_count(params)} parameters on {format_count(tokens)} tokens"


def span(interval: Sequence[Any] | None, show: Show = "{:.4g}".format) -> str:
    """From one end to the other, or one figure where they read the same."""
    return " to ".join(dict.fromkeys(show(x) if math.isfinite(x) else "unbounded" for x in interval or ()))


def extent(values: Any, show: Show) -> str:
    return span((values.min(), values.max()), show)


def interval_name(calibrated: bool) -> str:
    """Only an interval that was checked against real runs is called 95%: see `Forecast.calibrated`."""
    return "95% interval" if calibrated else "Rough range"


def interval_text(interval: Sequence[Any] | None, show: Show, calibrated: bool = False) -> str:
    """What follows a figure in a sentence: " (95%: 1.2 to 1.3)", " (roughly 1.2 to 1.3)" or nothing."""
    ends = span(interval, show)
    if " to " not in ends:
        return ""
    return f" (95%: {ends})" if calibrated else f" (roughly {ends})"
