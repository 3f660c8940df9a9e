"""The run table: what every fit starts from."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from ..findings import COUNT_NAMES, Notice
from ..laws import LAW_COLUMNS

COUNTS = ("params", "tokens", "flops")
MEASURES = (*COUNTS, "loss")
CURVE_COLUMNS = ("run", *MEASURES, "trunk", *(column.name for column in LAW_COLUMNS))
NOUNS = COUNT_NAMES | {"loss": "loss"}


@dataclass(frozen=True, slots=True)  # a tuning sweep leaves out most of its rows
class Exclusion:
    """A row left out. `row` counts data rows from 1, the header aside."""

    row: int
    reason: str
    run: str = ""  # its name, where the table has names


@dataclass(frozen=True, kw_only=True, eq=False)
class TuningTrials:
    """Every run of a table that tried several settings at one size and token count, beaten or not."""

    # `point` (shared by the trials of one size and token count), `params`, `tokens`, `loss` (infinite
    # where the run diverged), and those of `lr`, `batch_size` and `weight_decay` that the table has.
    frame: pd.DataFrame
    columns: dict[str, str]  # the table's names for those settings
    batch_unit: str  # "sequences" or "tokens"
    context: int | None  # tokens in a sequence, where the table shows it


@dataclass(frozen=True, kw_only=True, eq=False)
class RunTable:
    """Clean rows, and an account of how they were made.

    `frame` has one row a measurement: `row` (as in `Exclusion`), `run` (text; checkpoints of one run
    share it), and `params`, `tokens`, `flops` and `loss`, finite and positive. If the source gives only
    one count, the other two are NaN. Where it gives them there are also `budget` (only if it is to be
    used), the `LAW_COLUMNS`, `seed` and `trunk` (shared by runs that began as one), and then the source's
    other columns. One whose name has a meaning here is called `table_NAME`.
    """

    frame: pd.DataFrame
    excluded: tuple[Exclusion, ...] = ()
    notices: tuple[Notice, ...] = ()
    curves: pd.DataFrame | None = None  # the loss curves, where `frame` has only their ends
    trials: TuningTrials | None = None
    loss_unit: str = "nats per token"
    counts: bool = True  # False where params or tokens cannot be real counts (logarithms, say)
    source: dict[str, Any] = field(default_factory=dict)  # name, sha256, columns, count and filters, as JSON
