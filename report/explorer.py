"""The explorer: every position of its two sliders, worked out here. The page only looks answers up."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..core.analysis.size import LawLike, basis_of
from ..core.arrays import Floats
from ..core.errors import InputError
from ..core.files import claim, write_file
from ..core.findings import WIDEST_INTERVAL, Notice, interval_name, rounded
from ..core.sizing.answer import Sizing, solve
from ..core.sizing.closed_forms import DENSE, SERVING
from ..core.sizing.question import BUDGETS, Basis, Question
from ..core.sizing.wording import REACH_NAMES, answer_notices, answer_table, beyond_support
from . import wording
from .wording import NUMBER_LABELS

_PUBLISHED_START = 1e23  # FLOPs: where the explorer opens for a law with no runs behind it
_PUBLISHED_BUDGETS = (1e18, 1e26)  # and the ends of its first slider
_START_AHEAD = 10  # for a fit, it opens at this many times the largest run
_SLIDER_AHEAD = 1000  # and its first slider ends at this many
_MOST_STOPS = 60
_FINE, _COARSE = (1, 1.5, 2, 3, 5, 7), (1, 2, 5)  # a slider's stops in each decade
_WITH_INTERVALS = ("params", "tokens", "tokens_per_param", "loss")
# These warnings take too long to work out for every position, so most positions show their reference's.
_SLOW_WARNINGS = ("wide-interval", "near-floor", "out-of-memory")
_UNBOUNDED = 1e300  # JSON has no infinity
_SURFACE_POINTS = 110  # along each of N and D
_TRAINING_PASSES = 3  # a token costs this many times as much to train on as to serve

Numbers = dict[str, Floats]
Position = tuple[int, int]  # of the two sliders: a row and a column in the grid of answers


@dataclass(frozen=True)
class Slider:
    name: str  # an input of the question, or "served" for all that it serves
    stops: Floats
    start: int

    @classmethod
    def of(cls, name: str, stops: Floats, asked: Any) -> "Slider":
        """It starts at a stop of its own for the value that was asked."""
        stops = np.union1d(stops[~np.isclose(stops, asked, rtol=1e-9, atol=0)], asked)
        return cls(name, stops, int(stops.searchsorted(asked)))

    def to_dict(self) -> dict[str, Any]:
        label = wording.SLIDER_LABELS[self.name]
        return {"name": self.name, "label": label, "stops": self.stops.tolist(), "start": self.start}


def write_explorer(start: "Sizing | LawLike | None", path: str | Path, *, force: bool = False) -> None:
    """Write the explorer alone, for a law, or opening at one answer of `size_model`."""
    claim(Path(path), "explorer", force)
    if not isinstance(start, Sizing):
        basis = basis_of(start)
        budget = _START_AHEAD * basis.ranges["flops"][1] if "flops" in basis.ranges else _PUBLISHED_START
        start = solve(Question.of(compute=rounded(budget, 1)), basis)
    if not start.basis.law.has_best_size:
        raise InputError("The explorer shows best sizes, and a ladder of runs gives none.")
    if start.is_grid:
        raise InputError("The explorer opens at one answer, not at a grid of them.")
    answer = answer_table(start)
    page = wording.render(
        "alone.html",
        headline=wording.explorer_headline(start, answer.title),
        answer=answer,
        explorer=explorer_data(start),
        warnings=list(answer_notices(start)),
    )
    write_file(Path(path), page)


@np.errstate(all="ignore")
def explorer_data(start: Sizing) -> dict[str, Any]:
    """At each position there is the answer, and a reference to hold it against.

    The reference serves nothing; for a given model, it is the cheapest one of the same loss. The answer has
    a grid for each mode: it pays for serving from the same "budget", must "match" a loss, or is "given".
    """
    question, basis = start.question, start.basis
    first, second = _sliders(start)
    is_given = question.kind == "params"
    mode = _mode(question)

    def ask(kind: str, target: Any, **changed: Any) -> Sizing:
        return solve(_moved(question, kind, target, **changed), basis, checked=False)

    def answer_at(target: Any, amount: Any) -> Sizing:
        return ask(question.kind, target, **{second.name: amount})

    def full_column(j: int) -> dict[Position, Sizing]:
        answers = _each_in_full(lambda target: answer_at(target, second.stops[j]), first.stops, basis)
        return {(i, j): answer for i, answer in enumerate(answers)}

    def full_row(i: int) -> dict[Position, Sizing]:
        answers = _each_in_full(lambda amount: answer_at(first.stops[i], amount), second.stops, basis)
        return {(i, j): answer for j, answer in enumerate(answers)}

    # Intervals and warnings are slow. They are worked out in full only down the base column, which is the
    # reference's where there is serving, and along the row and column where the sliders start.
    base = second.start if is_given else 0
    base_column = full_column(base)
    full = dict(base_column)
    if second.start != base:
        full |= full_column(second.start)
    if second.start != base or is_given:
        full |= full_row(first.start)

    grids = {mode: answer_at(first.stops[:, None], second.stops)}
    if is_given:
        reference = ask("loss", grids[mode].loss).numbers
    else:
        ends = _interval_ends(base_column.values())
        reference = _serving_anyway(grids[mode]) | {name: x[:, None] for name, x in ends.items()}
        if mode == "budget":
            grids["match"] = ask("loss", reference["loss"], served=second.stops)
        elif question.kind == "match_compute":
            grids["budget"] = ask("compute", first.stops[:, None], served=second.stops)

    tables = {name: dict(grid.numbers) for name, grid in grids.items()}
    if len(full) > len(base_column):
        rows, columns = np.transpose(list(full))
        for name, values in _interval_ends(full.values()).items():
            tables[mode][name] = np.full((first.stops.size, second.stops.size), np.nan)
            tables[mode][name][rows, columns] = values
    for other in tables.keys() - {mode}:  # with nothing served the question is the same, down to its rounding
        for name in NUMBER_LABELS.keys() & tables[other].keys():
            tables[other][name][:, 0] = tables[mode][name][:, 0]

    return {
        "widestInterval": WIDEST_INTERVAL,
        "intervalName": interval_name(basis.calibrated).lower() if basis.samples else None,
        "experts": start.experts,
        "lossUnit": basis.loss_unit,
        "costUnit": question.unit,
        "titles": wording.GIVEN_TITLES if is_given else wording.SERVING_TITLES,
        "sentences": wording.EXPLORER_SENTENCES,
        "rangeNames": REACH_NAMES,
        "rows": _shown_rows(start),
        "sliders": [first.to_dict(), second.to_dict()],
        "mode": mode if question.serves or len(grids) == 1 else "match",
        "reference": _readouts(reference),
        "modes": {name: _readouts(table) for name, table in tables.items()},
        "ranges": basis.ranges,
        "worstLoss": float(basis.runs.table.frame["loss"].max()) if basis.runs else None,
        "surface": _surface(start, [reference, *tables.values()]),
        **_warnings(grids, mode, full, base),
        "corpus": _corpus_warning(start),
    }


def _mode(question: Question) -> str:
    if question.kind == "params":
        return "given"
    return "budget" if question.kind in BUDGETS else "match"


def _sliders(start: Sizing) -> tuple[Slider, Slider]:
    """What the question fixes, over the budgets that its law can speak of; then tokens served, or trained."""
    question, basis = start.question, start.basis
    kind, given = question.kind, question.inputs
    own_flops = float(start.train_flops)
    low, high = _PUBLISHED_BUDGETS
    if basis.runs:
        low, largest = basis.ranges["flops"]
        high = _SLIDER_AHEAD * largest
    budgets = _round_stops(min(low, own_flops), max(high, own_flops), _FINE)
    best = solve(Question.of(compute=budgets, unique_tokens=given.get("unique_tokens")), basis, checked=False)
    real = np.minimum(best.params, best.tokens) >= 1
    sizes = np.append(best.params[real], start.params)
    tokens = np.append(best.tokens[real], start.tokens)

    if kind == "loss":
        stops = np.array([float(f"{loss:.4g}") for loss in best.loss[real]])
    elif kind in ("params", "match_params"):
        stops = _round_stops(sizes.min(), sizes.max(), _FINE)
    else:
        unit_flops = float(question.budget(given | {kind: 1.0})) if kind in BUDGETS else 1.0
        stops = _round_stops(
            budgets[real].min(initial=own_flops) / unit_flops, budgets[-1] / unit_flops, _FINE
        )
    first = Slider.of(kind, stops, given[kind])

    if kind == "params":
        lengths = _round_stops(tokens.min(), 10 * tokens.max(), _COARSE)
        return first, Slider.of("tokens", lengths, given["tokens"])
    served = float(question.tokens_served)
    demands = _round_stops(min(tokens.min() / 10, served or np.inf), max(100 * tokens.max(), served), _COARSE)
    return first, Slider.of("served", np.append(demands, 0.0), served)


def _round_stops(low: float, high: float, leading: tuple[float, ...]) -> Floats:
    """Round numbers from about `low` to `high`."""
    decades = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 1)
    every = np.array([float(f"{digit}e{decade}") for decade in decades for digit in leading])
    stops = every[(low / 1.5 <= every) & (every <= high * 1.5)]
    return stops[:: 1 + len(stops) // _MOST_STOPS]


def _moved(question: Question, kind: str, target: Any, served: Any = None, **changed: Any) -> Question:
    """The question with another target, and the same hardware and limits. Serving keeps its mix."""
    dropped = ("params", "tokens") if question.kind == "params" else (question.kind,)
    inputs = {name: x for name, x in question.inputs.items() if name not in dropped} | {kind: target}
    if served is not None:
        old = {name: np.asarray(inputs.pop(name)) for name in SERVING if name in inputs}
        if question.serves:
            inputs |= {name: x / (question.tokens_served or 1) * served for name, x in old.items()}
        else:
            inputs["inference_tokens"] = served
    serves = any(np.any(inputs.get(name, 0)) for name in SERVING)
    return replace(question, kind=kind, inputs=inputs | changed, serves=serves)


def _serving_anyway(grid: Sizing) -> Numbers:
    """The models that expect to serve nothing, with what each demand would cost them."""
    numbers = {name: x[:, :1] for name, x in grid.numbers.items() if name in NUMBER_LABELS}
    flops_per_token = grid.basis.flops(numbers["params"]) / _TRAINING_PASSES
    given: Any = grid.question.inputs
    return numbers | {
        name: flops_per_token * grid.question.serving(given, name.removeprefix("inference_"))
        for name in numbers
        if name.startswith("inference_")
    }


def _each_in_full(ask: Callable[[Floats], Sizing], values: Floats, basis: Basis) -> list[Sizing]:
    """A single answer for each value, with its intervals.

    They are solved in batches too small to need compiled code, which a first run would wait for.
    """
    step = max(1, (DENSE - 1) // (basis.resamples or 1))
    batches = (ask(values[at : at + step]) for at in range(0, values.size, step))
    return [answer for batch in batches for answer in batch.each()]


def _interval_ends(answers: Iterable[Sizing]) -> Numbers:
    """Under names like `params_low`. A published law has none."""
    intervals = [answer.intervals for answer in answers]
    if not intervals[0]:
        return {}
    return {
        f"{name}_{end}": np.minimum([x[name][side] for x in intervals], _UNBOUNDED)
        for name in _WITH_INTERVALS
        for side, end in enumerate(("low", "high"))
    }


def _shown_rows(start: Sizing) -> list[tuple[str, str]]:
    """The name and label of each number in the table."""
    names = [name for name in NUMBER_LABELS if name in start.numbers]
    if start.question.kind == "params" and not start.question.serves:
        names = [name for name in names if not name.startswith("inference_")]
    return [(name, NUMBER_LABELS[name]) for name in names]


def _warnings(
    grids: dict[str, Sizing], asked_mode: str, full: dict[Position, Sizing], base: int
) -> dict[str, Any]:
    """The warnings of `size_model`: each distinct one, and for every position the places of its own.

    A position that was not worked out in full borrows those of its row's `base` column.
    """
    places: dict[Notice, int] = {}

    def placed(notices: Iterable[Notice]) -> list[int]:
        return [places.setdefault(x, len(places)) for x in notices if x.code != "outruns-corpus"]

    def lent(notice: Notice) -> Notice:
        is_of_reference = asked_mode != "given" and notice.code in _SLOW_WARNINGS
        return wording.about_reference(notice) if is_of_reference else notice

    exact = {at: list(answer_notices(one)) if _is_real(one.numbers) else [] for at, one in full.items()}
    base_column = [notices for (_, j), notices in exact.items() if j == base]
    borrowed = [placed(lent(x) for x in notices if x.code != "held-back") for notices in base_column]
    places_at = {}
    for mode, grid in grids.items():
        unsupported = placed(beyond_support(grid))
        places_at[mode] = [
            [usual + unsupported if is_at_limit else usual for is_at_limit in row]
            for usual, row in zip(borrowed, grid.at_supported_limit.tolist(), strict=True)
        ]
        for (i, j), notices in exact.items():
            if mode == asked_mode or j == base:
                places_at[mode][i][j] = placed(notices)
    distinct = [{"code": notice.code, "html": wording.prose(notice.message)} for notice in places]
    return {"warningsAt": places_at, "warnings": distinct}


def _corpus_warning(start: Sizing) -> dict[str, Any] | None:
    family = start.basis.family
    if family and family.corpus_tokens and start.epochs is None:
        return wording.corpus_warning(family.corpus_tokens)
    return None


def _surface(start: Sizing, tables: list[Numbers]) -> dict[str, Any]:
    """What the page draws valleys from: ln(L − E) over ln N and ln D, and ln FLOPs per token over ln N."""
    basis, law = start.basis, start.basis.law

    def extent(name: str, room: float) -> Floats:
        found = np.concatenate([[start.numbers[name]], *(x[name][_is_real(x)] for x in tables)])
        return np.linspace(np.log(found.min() / room), np.log(found.max() * room), _SURFACE_POINTS)

    log_n, log_d = extent("params", 40), extent("tokens", 100)
    limits: list[Any] = [start.question.inputs.get(name, np.inf) for name in basis.limits]
    floor = float(law.values["E"])
    loss = law.loss(np.exp(log_n)[:, None], np.exp(log_d), *limits)
    heights = np.nan_to_num(np.log(loss - floor), nan=-99, posinf=99, neginf=-99)
    return {
        "floor": floor,
        "logParams": log_n.round(4).tolist(),
        "logTokens": log_d.round(4).tolist(),
        "logCost": np.log(basis.flops(np.exp(log_n))).round(4).tolist(),
        "heights": heights.round(4).tolist(),
    }


def _is_real(numbers: Numbers) -> Any:
    """Where some model answers the question."""
    return (np.minimum(numbers["params"], numbers["tokens"]) >= 1) & np.isfinite(numbers["train_flops"])


def _readouts(numbers: Numbers) -> dict[str, Any]:
    real = _is_real(numbers)
    return {
        name: _as_json(np.where(real, x, np.nan))
        for name, x in numbers.items()
        if name in (*NUMBER_LABELS, "saving", "waste") or name.endswith(("_low", "_high"))
    }


def _as_json(values: Floats) -> list[list[float | None]]:
    """Short numbers, with None for what has no value."""
    return [[float(f"{x:.6g}") if math.isfinite(x) else None for x in row] for row in values.tolist()]
