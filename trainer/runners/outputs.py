"""A job for a user's trainer, what it is asked to do, and what comes back."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..study.folder import Rhythm

LOG_FILE = "console.out"
COUNTING_STEPS = 20
REQUEST_FILE = ".request.json"  # beside a job that the user launches, for `tell` to hold its log against
TOLD = "told"  # a key of result.json: its numbers are the user's word, and are not held against the log
_TAIL_BYTES, _TAIL_LINES = 2000, 12


@dataclass(frozen=True, kw_only=True)
class Request:
    """What a job's log is held against."""

    steps: int
    by_steps: bool = True  # whether the script is told its steps, and not only its tokens
    counting: bool = False  # if so, it is run to learn what follows
    last_step: float | None = None  # at which its log should end, where the log counts in a way of its own
    params: float | None = None
    tokens: float | None = None
    flops: float | None = None
    validates_at_end: bool = True  # as far as is known
    # Of a script that states its tokens: "same" if its log is known to count the steps that it is given,
    # "other" if it is known not to, and "unknown". Any other's log must count them.
    log_counts: str = "same"
    context: int | None = None  # the length of a sequence, where the script is known to use it
    pattern: str | None = None


@dataclass(frozen=True, kw_only=True)
class Job:
    """One run of a user's trainer. A "count" is a few steps, to learn a size's parameters and FLOPs."""

    run: str
    kind: str  # "cell", "probe", "count", "timing" or "confirmation"
    out: Path
    values: dict[str, Any]  # of the placeholders
    command: list[str]
    directory: str | None  # where the command runs
    new: bool  # whether it has not been handed out before
    request: Request = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        command = {"command": self.command or None, "directory": self.directory if self.command else None}
        return {"run": self.run, "kind": self.kind, "new": self.new} | command | self.values


@dataclass(frozen=True, kw_only=True)
class Counted:
    """What a counting run shows of a script, besides its counts."""

    last_step: float  # in its log; zero if that has no steps
    validates_at_end: bool
    tokens_are: str = "logged"  # by step; or "stated" at the end; or a "setting"; or "told" by the user
    stops_short: bool = False  # by its log
    batch_size: float | None = None  # where the log gives the whole of it


@dataclass(frozen=True, kw_only=True)
class Outcome:
    problem: str = ""  # why it failed
    unfinished: bool = False  # the problem is only that it has not got to its end
    stopped_short: bool = False  # and more than that, its log shows that it trained for less than it should
    overspent: bool = False  # it cost far more than it should, and so would the others
    rhythm: Rhythm | None = None  # of its validations, if the last came before its end
    loss: float | None = None  # NaN if it diverged
    held_out: bool = True
    share: float = 1.0  # of the steps that it was asked for, at which its loss was measured
    counts: dict[str, float] = field(default_factory=dict)  # those that it reports
    metrics: dict[str, float] = field(default_factory=dict)  # its other losses and scores
    curve: list[tuple[float, float]] = field(default_factory=list)  # share of the run, loss
    counted: Counted | None = None
    notes: tuple[str, ...] = ()  # for the user to hear once
    tail: str = ""  # of its output
    seconds: float = 0.0


def output_end(out: Path, size: int = 2**16) -> str:
    with suppress(OSError), (out / LOG_FILE).open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - size))
        return file.read().decode(errors="replace")
    return ""


def log_tail(out: Path) -> str:
    lines = output_end(out, _TAIL_BYTES).splitlines()
    return "\n".join([line for line in lines if line.strip()][-_TAIL_LINES:])
