"""The columns that some law models, beside parameters, tokens and FLOPs.

Runs that differ in such a column are neither seeds, trials nor separate experiments. The reader carries
it to the run table's frame and curves, under the name that is declared here.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ..arrays import Floats


@dataclass(frozen=True, kw_only=True)
class LawColumn:
    name: str  # in the run table
    heading: str  # a pattern for the whole of a heading that means it, as lower-case words
    # Whether a column can be this one, given its numbers in all rows and its filled cells in those in use.
    accepts: Callable[[Floats, Floats], bool]
    # A column of the model is fixed within a run, and the loss is smooth in its logarithm.
    # One of the data can make the loss rise with compute.
    describes: Literal["model", "data"]
    blank: float | None  # what an empty cell stands for; None for the run's own tokens
    dtype: type[np.generic] = np.float64
    settings: tuple[str, ...] = ()  # columns that apply only to runs whose value is above `blank`
    totals: tuple[str, ...] = ()  # columns of a study that add nothing where every value is `blank`


def _are_token_counts(values: Floats, in_use: Floats) -> bool:
    finite = values[np.isfinite(values)]
    return bool(len(finite) and np.quantile(finite, 0.5, method="lower") >= 1000)


def _are_positive_integers(values: Floats, in_use: Floats) -> bool:
    return bool(len(in_use) and np.all((in_use >= 1) & (in_use < 2**31) & (in_use == np.round(in_use))))


UNIQUE_TOKENS = LawColumn(
    name="unique_tokens", heading="unique tokens", accepts=_are_token_counts, describes="data", blank=None
)
EXPERTS = LawColumn(
    name="experts",
    heading=(
        r"(?:(?:config|model|moe|args) )*"
        r"(?:(?:n|num|number of|total) ?)?(?:local |routed )?(?:experts|expert count)"
    ),
    accepts=_are_positive_integers,
    describes="model",
    blank=1,  # a dense model
    dtype=np.int64,
    settings=("top_k", "capacity"),
    totals=("total_params",),
)
LAW_COLUMNS = (UNIQUE_TOKENS, EXPERTS)
