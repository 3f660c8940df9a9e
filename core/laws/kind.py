"""What a kind of law is: its columns, its rows, its fit, how it is sized, and how it is said."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, TypeVar

import numpy as np

from ..arrays import Floats, floats
from ..errors import InputError
from ..findings import Notice, Show, Table
from ..sizing.answer import Sizing
from ..sizing.question import Basis, Question
from ..solver.estimates import OUTLIER_SIGMAS, robust_scale

if TYPE_CHECKING:
    import pandas as pd

    from ..analysis.result import Analysis
    from ..forecast.law import Forecast
    from ..runs import Runs

Fit = TypeVar("Fit")
_MOST_STRAYS = 5


@dataclass(frozen=True, kw_only=True)
class LawColumn:
    """A column that a law models, beside parameters, tokens and FLOPs.

    Runs that differ in it are neither seeds, trials nor separate experiments. The table reader finds it, and
    carries it to the run table's frame and curves.
    """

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


class Kind(Generic[Fit]):
    """A subclass overrides `fit`, and whatever else it has. The rest of isoflop only loops over the kinds."""

    key: ClassVar[str]  # in fit.json and `Analysis.laws`
    columns: ClassVar[tuple[LawColumn, ...]] = ()
    options: ClassVar[tuple[str, ...]] = ()  # the arguments of `size_model` that are its own
    title: ClassVar[str] = ""  # of a law of the loss, as in "by the law for experts"
    refusal: ClassVar[str] = ""  # the code of the warning that says why `fit` failed
    stored_as: ClassVar[type | None] = None  # without one, opening fit.json fits it again

    # Its rows and its fit.

    def plain_rows(self, frame: "pd.DataFrame") -> "pd.DataFrame":
        """Without the rows that only this law describes, which the forecast and classic fits leave out."""
        return frame

    def fit(self, runs: "Runs", forecast: "Forecast | None") -> Fit | None:
        """None where the table has nothing of this kind. An InputError says why what it has is too little."""
        raise NotImplementedError

    def check(self, fit: Fit) -> None:
        """Raise ValueError if a fit that was read from a file is not whole."""

    def predict(self, fit: Fit, frame: "pd.DataFrame") -> Floats | None:
        """Each row's loss, if this law describes every row."""
        return None

    def contradicted(self, fit: Fit) -> tuple[int, ...]:
        """The rows that it left out, for every answer to name: see `fit_without_strays`."""
        return ()

    # How a fit is said.

    def facts(self, frame: "pd.DataFrame") -> Iterable[tuple[str, str]]:
        """Of the runs, each with its title."""
        return ()

    def listed_columns(self, after: str) -> dict[str, tuple[str, Show]]:
        """Its columns that follow `after` in the list of runs, with their titles and formats."""
        return {}

    def table(self, fit: Fit) -> Table | None:
        return None

    def notices(self, fit: Fit | None, analysis: "Analysis") -> Iterable[Notice]:
        return ()

    # How it is sized: it answers in place of the forecast, or adds advice to any law's answer.

    def basis(self, fit: Fit, analysis: "Analysis", approach: str | None, repeats: bool) -> Basis | None:
        """Where this law answers. `approach` is the user's choice; `repeats`, that the corpus is limited.

        A law with a further input is taken at one value of it (see `ExpertsLaw.at`), kept in `fixed`.
        """
        return None

    def size(self, question: Question, basis: Basis, options: dict[str, Any]) -> Sizing:
        """For a kind with `options`: the answer where one of them is given, or its law is the `basis`."""
        raise NotImplementedError

    def advise(self, fit: Fit | None, sizing: Sizing) -> Any:
        """What `Sizing.advice_of` gives, and keeps."""
        return None

    # How that advice is said.

    def answer_json(self, sizing: Sizing) -> dict[str, Any]:
        return {}

    def answer_columns(self, sizing: Sizing, intervals: bool) -> dict[str, Any]:
        """In a grid of answers."""
        return {}

    def answer_rows(self, sizing: Sizing) -> Iterable[tuple[str, str, str]]:
        """Each a label, a value and its interval."""
        return ()

    def answer_notes(self, fit: Fit | None, sizing: Sizing) -> Iterable[str]:
        return ()

    def brief_notes(self, fit: Fit | None, sizing: Sizing) -> Iterable[str]:
        """For the few lines of advice that end a fit."""
        return ()

    def answer_notices(self, fit: Fit | None) -> Iterable[Notice]:
        return ()


def fit_without_strays(
    kind: Kind[Fit], fit: "Callable[[pd.DataFrame], Fit]", frame: "pd.DataFrame", least: float
) -> tuple[Fit, tuple[int, ...]]:
    """Leave out the furthest run while it is over `least` in ln loss, and far beyond the others' scatter."""
    found, strays = fit(frame), []
    for _ in range(_MOST_STRAYS):
        predicted = kind.predict(found, frame)
        assert predicted is not None
        errors: Floats = np.abs(np.log(floats(frame["loss"]) / predicted), dtype=np.float64)
        if not errors.max() > max(least, OUTLIER_SIGMAS * robust_scale(errors, 0)):
            break
        is_stray = frame["run"] == frame["run"].iloc[errors.argmax()]
        try:
            found = fit(frame[~is_stray])
        except InputError:  # the rest are too few
            break
        strays += frame["row"][is_stray].tolist()
        frame = frame[~is_stray]
    return found, tuple(strays)
