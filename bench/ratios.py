"""The Markdown table that ends `make bench`."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Timing:
    work: str
    baseline: str | None  # its label; None for a case of ours
    case: str
    seconds: float
    notes: dict = field(default_factory=dict)


def figure(value):
    """Two significant digits, or the whole number where that has more."""
    return f"{value:,.0f}" if value >= 9.95 else f"{value:#.2g}"


def duration(seconds):
    for unit, size in ("s", 1), ("ms", 1e-3):
        if seconds >= size:
            return f"{figure(seconds / size)} {unit}"
    return f"{figure(seconds * 1e6)} µs"


def ratio(our_seconds, their_seconds):
    if our_seconds <= their_seconds:
        return f"{figure(their_seconds / our_seconds)}× as fast"
    return f"{figure(our_seconds / their_seconds)}× as long"


def table(timings):
    """A row for each case of ours against each baseline that does the same work."""
    rows = [["Work", "isoflop", "Baseline", "Ratio", "Notes"], ["---"] * 5]
    for work in dict.fromkeys(timing.work for timing in timings):
        ours = [timing for timing in timings if timing.work == work and not timing.baseline]
        baselines = [timing for timing in timings if timing.work == work and timing.baseline]
        for own in ours:
            start = [f"{work}: {own.case}" if len(ours) > 1 else work, duration(own.seconds)]
            if not baselines:
                rows.append([*start, "", "", _notes(own)])
            for other in baselines:
                against = [f"{duration(other.seconds)} ({other.baseline})", ratio(own.seconds, other.seconds)]
                rows.append([*start, *against, _notes(own, other)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _notes(*timings):
    return "; ".join(
        f"{name} {value}" + (f" ({timing.baseline})" if timing.baseline else "")
        for timing in timings
        for name, value in timing.notes.items()
    )
