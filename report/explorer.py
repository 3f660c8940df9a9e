"""The explorer: every position of its sliders, worked out here. The page only looks answers up."""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..core.analysis.forecast import Forecast
from ..core.api.sizing import LawLike, read_forecast
from ..core.arrays import Floats
from ..core.describe import sizing as words
from ..core.describe.forecast import interval_name
from ..core.errors import InputError
from ..core.files import claim, write_file
from ..core.findings import Notice
from ..core.quantities import format_loss, model_text
from ..core.sizing.answer import Answer, solve
from ..core.sizing.blocks import DENSE
from ..core.sizing.question import BUDGETS, Question
from .render import prose, render
from .sliders import Slider, moved, sliders_for

ROWS = {
    "params": "Parameters",
    "tokens": "Training tokens",
    "tokens_per_param": "Tokens per parameter",
    "loss": "Loss",
    "epochs": "Epochs",
    "train_flops": "Training FLOPs",
    "inference_flops": "Serving FLOPs",
    "train_gpu_hours": "Training GPU-hours",
    "inference_gpu_hours": "Serving GPU-hours",
    "train_days": "Training days",
    "train_dollars": "Training cost",
    "inference_dollars": "Serving cost",
}
_WITH_INTERVALS = ("params", "tokens", "tokens_per_param", "loss")
# These warnings take too long to work out for every position, so most positions show their reference's.
_SLOW_WARNINGS = ("wide-interval", "near-floor", "out-of-memory")
_UNBOUNDED = 1e300
_SURFACE_POINTS = 110  # along each of N and D

Numbers = dict[str, Floats]


def write_explorer(start: Answer | LawLike | None, path: str | Path, *, force: bool = False) -> None:
    """Write the explorer alone, for a law, or opening at one answer of `size_model`."""
    claim(Path(path), "explorer", force)
    if not isinstance(start, Answer):
        forecast = read_forecast(start)
        start = solve(
            Question.of(compute=_round(10 * forecast.ranges.get("flops", (0, 1e22))[1], 1)), forecast
        )
    if not start.forecast.law.has_best_size:
        raise InputError("The explorer shows best sizes, and a ladder of runs gives none.")
    if np.ndim(start.params):
        raise InputError("The explorer opens at one answer, not at a grid of them.")
    answer = words.answer_table(start)
    model = model_text(float(start.params), float(start.tokens))
    model += f", for a loss of {format_loss(float(start.loss))}"
    page = render(
        "alone.html",
        headline=answer.title if start.question.kind == "params" else f"{answer.title}: {model}",
        answer=answer,
        explorer=explorer_data(start),
        warnings=list(words.warnings(start)),
    )
    write_file(Path(path), page)


@np.errstate(all="ignore")
def explorer_data(start: Answer) -> dict[str, Any]:
    """At each position there is the answer, and a reference to hold it against.

    The reference serves nothing; for a given model, it is the cheapest one of the same loss.
    """
    question, forecast, (first, second) = start.question, start.forecast, sliders_for(start)
    kind, x, y = question.kind, first.stops, second.stops

    def ask(kind: str, target: Any, **changed: Any) -> Answer:
        return solve(moved(question, kind, target, **changed), forecast, checked=False)

    def asked(target: Any, amount: Any) -> Answer:
        return ask(kind, target, **{second.name: amount})

    mode = "given" if kind == "params" else "budget" if kind in BUDGETS else "match"
    modes = {mode: asked(x[:, None], y)}
    home = second.start if kind == "params" else 0  # the column that is worked out in full
    column = _each_in_full(lambda target: asked(target, y[home]), x, forecast)
    if kind == "params":
        reference = ask("loss", modes[mode].loss).numbers
    else:
        reference = _serving_anyway(modes[mode]) | {
            name: ends[:, None] for name, ends in _ends(column).items()
        }
        if mode == "budget":
            modes["match"] = ask("loss", reference["loss"], served=y)
        elif kind == "match_compute":
            modes["budget"] = ask("compute", x[:, None], served=y)

    full = {(i, home): one for i, one in enumerate(column)}
    if second.start != home:
        line = _each_in_full(lambda target: asked(target, y[second.start]), x, forecast)
        full |= {(i, second.start): one for i, one in enumerate(line)}
    if second.start != home or kind == "params":
        line = _each_in_full(lambda amount: asked(x[first.start], amount), y, forecast)
        full |= {(first.start, j): one for j, one in enumerate(line)}
    tables = {name: dict(answer.numbers) for name, answer in modes.items()}
    if len(full) > len(column):
        for name, ends in _ends(full.values()).items():
            tables[mode][name] = np.full((x.size, y.size), np.nan)
            tables[mode][name][tuple(np.transpose(list(full)))] = ends
    for name in tables.keys() - {mode}:  # with nothing served the question is the same, down to its rounding
        for row in ROWS.keys() & tables[name].keys():
            tables[name][row][:, 0] = tables[mode][row][:, 0]

    titles = (
        ("Cheapest for its loss", "Your model") if kind == "params" else ("Training-optimal", "Serving-aware")
    )
    hidden = ("inference_",) * (kind == "params" and not question.serves)
    return {
        "intervalName": interval_name(forecast.calibrated).lower() if forecast.samples else None,
        "experts": forecast.experts,
        "lossUnit": forecast.loss_unit,
        "costUnit": question.unit,
        "titles": titles,
        "rows": [(x, label) for x, label in ROWS.items() if x in start.numbers and not x.startswith(hidden)],
        "sliders": [_slider(slider) for slider in (first, second)],
        "mode": mode if question.serves or len(modes) == 1 else "match",
        "reference": _readouts(reference),
        "modes": {name: _readouts(table) for name, table in tables.items()},
        "ranges": forecast.ranges,
        "worstLoss": float(forecast.fits.table.frame["loss"].max()) if forecast.fits else None,
        "surface": _surface(start, [reference, *tables.values()]),
        **_warnings(modes, mode, full, home, "" if kind == "params" else f"{titles[0]} model: "),
        "corpus": _corpus_warning(start),
    }


def _slider(slider: Slider) -> dict[str, Any]:
    return {"name": slider.name, "label": slider.label, "stops": slider.stops.tolist(), "start": slider.start}


def _serving_anyway(grid: Answer) -> Numbers:
    """The models that expect to serve nothing, with what each demand would cost them."""
    numbers = {name: x[:, :1] for name, x in grid.numbers.items() if name in ROWS}
    share = grid.forecast.flops(numbers["params"]) / 3
    given: Any = grid.question.inputs
    return numbers | {
        name: share * grid.question.serving(given, name.removeprefix("inference_"))
        for name in numbers
        if name.startswith("inference_")
    }


def _each_in_full(ask: Callable[[Floats], Answer], values: Floats, forecast: Forecast) -> list[Answer]:
    """A single answer for each value, with its intervals. They are solved together, but in batches too
    small to need compiled code, which a first run would wait for."""
    found, step = [], max(1, (DENSE - 1) // (forecast.resamples or 1))
    for batch in (ask(values[at : at + step]) for at in range(0, values.size, step)):
        for i in range(batch.params.size):
            inputs = {
                name: np.asarray(x)[i] if np.ndim(x) else x for name, x in batch.question.inputs.items()
            }
            numbers = {name: x[i] for name, x in batch.numbers.items()}
            one = Answer(forecast=forecast, question=replace(batch.question, inputs=inputs), **numbers)
            vars(one)["intervals"] = {
                name: (low[i], high[i]) for name, (low, high) in batch.intervals.items()
            }
            found.append(one)
    return found


def _ends(answers: Iterable[Answer]) -> Numbers:
    intervals = [answer.intervals for answer in answers]
    return {
        f"{name}_{end}": np.minimum([x[name][side] for x in intervals], _UNBOUNDED)
        for name in _WITH_INTERVALS * bool(intervals[0])
        for side, end in enumerate(("low", "high"))
    }


def _warnings(
    modes: dict[str, Answer], asked: str, full: dict[tuple[int, int], Answer], home: int, whose: str
) -> dict[str, Any]:
    """The warnings of `size_model`: each distinct one, and for every position the places of its own."""
    places: dict[Notice, int] = {}

    def placed(notices: Iterable[Notice]) -> list[int]:
        return [places.setdefault(x, len(places)) for x in notices if x.code != "outruns-corpus"]

    exact = {at: list(words.warnings(one)) if _is_real(one.numbers) else [] for at, one in full.items()}
    borrowed = [
        placed(
            replace(x, message=whose + x.message) if x.code in _SLOW_WARNINGS else x
            for x in notices
            if x.code != "held-back"
        )
        for (_, j), notices in exact.items()
        if j == home
    ]
    grids = {}
    for mode, answer in modes.items():
        held = placed(words.beyond_support(answer))
        grid = grids[mode] = [
            [others + held * stopped for stopped in row]
            for others, row in zip(borrowed, answer.held_back.tolist(), strict=True)
        ]
        for (i, j), notices in exact.items():
            if mode == asked or j == home:
                grid[i][j] = placed(notices)
    return {"warningsAt": grids, "warnings": [{"code": x.code, "html": prose(x.message)} for x in places]}


def _corpus_warning(start: Answer) -> dict[str, Any] | None:
    """Its count of epochs differs at every position, so the page fills that in."""
    family = start.forecast.family
    if not (family and family.corpus_tokens and start.epochs is None):
        return None
    [notice] = words.outruns_corpus(family, 2 * family.corpus_tokens)
    html = re.sub(r"[\d.]+(?= times)", "{epochs}", prose(notice.message))
    return {"code": notice.code, "html": html, "tokens": family.corpus_tokens}


def _surface(start: Answer, tables: list[Numbers]) -> dict[str, Any]:
    """What the page draws valleys from: ln(L − E) over ln N and ln D, and ln FLOPs per token over ln N."""
    forecast, law = start.forecast, start.forecast.law

    def extent(name: str, room: float) -> Floats:
        found = np.concatenate([[start.numbers[name]], *(x[name][_is_real(x)] for x in tables)])
        return np.linspace(np.log(found.min() / room), np.log(found.max() * room), _SURFACE_POINTS)

    log_n, log_d = extent("params", 40), extent("tokens", 100)
    limits: list[Any] = [start.question.inputs.get(name, np.inf) for name in law.inputs[2:]]
    floor, loss = float(law.values["E"]), law.loss(np.exp(log_n)[:, None], np.exp(log_d), *limits)
    heights = np.nan_to_num(np.log(loss - floor), nan=-99, posinf=99, neginf=-99)
    return {
        "floor": floor,
        "logParams": log_n.round(4).tolist(),
        "logTokens": log_d.round(4).tolist(),
        "logCost": np.log(forecast.flops(np.exp(log_n))).round(4).tolist(),
        "heights": heights.round(4).tolist(),
    }


def _is_real(numbers: Numbers) -> Any:
    return (np.minimum(numbers["params"], numbers["tokens"]) >= 1) & np.isfinite(numbers["train_flops"])


def _readouts(numbers: Numbers) -> dict[str, Any]:
    real = _is_real(numbers)
    return {
        name: _plain(np.where(real, x, np.nan))
        for name, x in numbers.items()
        if name in (*ROWS, "saving", "waste") or name.endswith(("_low", "_high"))
    }


def _round(value: float, figures: int) -> float:
    return float(f"{value:.{figures}g}")


def _plain(values: Floats) -> list[list[float | None]]:
    """Short numbers, with None for what has no value."""
    return [[float(f"{x:.6g}") if math.isfinite(x) else None for x in row] for row in values.tolist()]
