"""A table's fits and checks, in tables and sentences."""

import math
from typing import Any

from ..analysis.result import Fits
from ..findings import Table
from ..fits.results import ExpertsFit, LawFit, RepeatedFit, Valley
from ..laws.form import LawForm
from ..laws.repeated import DECAY, RepeatedLaw
from ..quantities import format_count, format_flops, span
from .forecast import interval_name
from .runs import SHARES, numbers_in

APPROACH_NAMES = {"envelope": "envelope", "isoflop": "IsoFLOP", "surface": "surface"}
PUBLISHED_EXPONENTS = {
    "Chinchilla, envelope": 0.50,
    "Chinchilla, IsoFLOP": 0.49,
    "Chinchilla, surface": 0.46,
    "Kaplan": 0.73,
}
VARIABLES = {"params": "N", "tokens": "D", "flops": "C"}


def formula(law: LawForm, variable: str | None = None) -> str:
    text = law.formula.replace("/x^", f"/{VARIABLES.get(str(variable))}^")
    return text.format(**{name: f"{x:.4g}" for name, x in law.values.items()})


def fit_tables(fits: Fits, most_valleys: int = 12) -> dict[str, Table]:
    """By name, for what the runs support."""
    found = {
        "valleys": _valleys(fits, most_valleys) if fits.is_sweep else None,
        "exponents": _exponents(fits) if len(fits.measured) > 1 else None,
        "surface": _surface(fits),
        "repeated": _repeated(fits.repeated) if fits.repeated else None,
        "experts": _experts(fits.experts) if fits.experts else None,
        "trends": _trends(fits) if fits.trends else None,
        "checks": _checks(fits),
    }
    return {name: table for name, table in found.items() if table}


def check_messages(fits: Fits) -> dict[str, str]:
    """A sentence for each check that could be made."""
    found, messages = fits.diagnostics, {"agreement": _agreement(fits)}
    if noise := found.seed_noise:
        messages["seed_noise"] = (
            f"Seeds move the loss by {noise.spread:.2%} (one standard deviation, from {noise.cells} repeated "
            f"run{'s' * (noise.cells > 1)}), so a difference under "
            f"{2 * math.sqrt(2) * noise.spread:.1%} may be seed noise."
        )
    if test := found.backtest:
        messages["backtest"] = (
            f"Fitted to the runs below {format_flops(test.below)} FLOPs, the surface misses the other "
            f"{test.rows} losses by {test.loss_error:.1%} on average ({test.worst_loss_error:.1%} at worst), "
            f"and picks {_size(test.params)} parameters at {format_flops(test.flops)} FLOPs where all "
            f"runs pick {_size(test.params_from_all)}."
        )
    if found.sensitivity:
        first, *others = found.sensitivity.variants
        furthest = max(others, key=lambda variant: abs(math.log(variant.params / first.params)))
        messages["sensitivity"] = (
            f"The answer moves most {furthest.name}: a from {first.a:.3f} to {furthest.a:.3f}, and "
            f"tokens per parameter at {format_flops(found.sensitivity.flops)} FLOPs from "
            f"{_ratio(first.tokens_per_param)} to {_ratio(furthest.tokens_per_param)}."
        )
    return messages


def next_sizes(valley: Valley) -> str:
    """Which sizes would bracket a valley."""
    smaller, larger = format_count(valley.sizes[0] / 2), format_count(valley.sizes[-1] * 2)
    if valley.extend == "both":
        return f"add other sizes, such as {smaller} and {larger}"
    return f"add {valley.extend} sizes, such as {smaller if valley.extend == 'smaller' else larger}"


def _size(params: float) -> str:
    return "under 1" if params < 1 else "over 1e15" if params > 1e15 else format_count(params)


def _ratio(ratio: float) -> str:
    return "under 0.001" if ratio < 1e-3 else "over 1B" if ratio > 1e9 else format_count(ratio)


def _agreement(fits: Fits) -> str:
    exponents, found = {name: fit.a for name, fit in fits.frontiers.items()}, fits.agreement
    if len(exponents) < 2:
        only = (
            f"Only the {APPROACH_NAMES[next(iter(exponents))]} fit gives"
            if exponents
            else "No approach gives"
        )
        return f"{only} an exponent, so there is nothing to compare."
    extent = f"a runs from {min(exponents.values()):.3f} to {max(exponents.values()):.3f}"
    if found.agree is None:
        return f"Over the approaches {extent}; without intervals, that may or may not be noise."
    if found.agree:
        return f"The approaches agree within their intervals: {extent}."
    pairs = (" and ".join(f"{APPROACH_NAMES[x]} ({exponents[x]:.3f})" for x in pair) for pair in found.apart)
    return f"The approaches disagree by more than their noise: {'; '.join(pairs)}."


def _exponents(fits: Fits) -> Table:
    frontiers, show = fits.frontiers, "{:.3f}".format
    rows = [
        (name, show(fit.a), span(fit.intervals.get("a"), show))
        if (fit := frontiers.get(key))
        else (name, "none", "")
        for key, name in APPROACH_NAMES.items()
    ]
    notes = [_agreement(fits)]
    if fits.surface and abs(frontiers["surface"].a - fits.surface.a) >= 5e-4:
        notes.append(f"The surface's is in this table's FLOPs. Under C = 6ND it is {fits.surface.a:.3f}.")
    if fits.predicted_a is not None:
        rows.append(("you predicted", show(fits.predicted_a), ""))
        notes += filter(None, [_prediction(fits)])
    return Table(
        "Exponent a in N* ∝ C^a", ("Approach", "a", interval_name(False)), rows if frontiers else (), notes
    )


def _prediction(fits: Fits) -> str:
    spans = {APPROACH_NAMES[key]: fit.intervals["a"] for key, fit in fits.frontiers.items() if fit.intervals}
    if (a := fits.predicted_a) is None or not spans:
        return ""
    inside = [name for name, (low, high) in spans.items() if low <= a <= high]
    if len(inside) in (0, len(spans)):
        return f"Your prediction lies {'inside' if inside else 'outside'} every interval."
    return f"Your prediction lies inside the {' and '.join(inside)} interval{'s' * (len(inside) > 1)} only."


def _valleys(fits: Fits, most: int) -> Table:
    """The fullest valleys, with any share that the study records for each one's best run."""
    fullest = set(sorted(fits.valleys, key=lambda valley: -len(valley.sizes))[:most])
    valleys, frame = [valley for valley in fits.valleys if valley in fullest], fits.fitted_rows
    header = ["FLOPs", "Sizes", "Loss", "Best size", "Rough range"]
    rows = [
        [format_flops(valley.flops or 0), str(len(valley.sizes)), f"{valley.loss:#.4g}"]
        + (
            [format_count(valley.params), span(valley.interval, format_count)]
            if valley.bracketed
            else ["unbracketed", next_sizes(valley)]
        )
        for valley in valleys
    ]
    for name, title in SHARES.items():
        if len(values := numbers_in(frame, name)):
            runs = frame.assign(share=values).dropna(subset="share")
            header.append(title)
            for row, valley in zip(rows, valleys, strict=True):
                row.append(_best_share(runs, valley))
    shown = f" (the {most} fullest of {len(fits.valleys)})" * (len(fits.valleys) > most)
    return Table(f"Valleys{shown}", header, rows)


def _best_share(runs: Any, valley: Valley) -> str:
    size = valley.sizes[valley.losses.index(min(valley.losses))]
    shares = runs["share"][
        (runs["params"] == size) & (runs["flops"] / (valley.flops or 1)).between(0.8, 1.25)
    ]
    return f"{shares.mean():.1%}" if len(shares) else ""


def constant_rows(fit: LawFit, on_bound: tuple[str, ...]) -> list[tuple[str, str, str]]:
    return [
        (name, f"{x:.6g}" + ", on its bound" * (name in on_bound), span(fit.intervals.get(name)))
        for name, x in fit.values.items()
    ]


def _surface(fits: Fits) -> Table | None:
    if not (fit := fits.surface):
        return None
    residual = f"residuals {fits.diagnostics.residual:.2%} (root mean square)"
    return Table(
        "Surface L = E + A/N^alpha + B/D^beta",
        ("", "Value", "Rough range"),
        constant_rows(fit, fit.on_bound),
        [f"Objective ({fits.options.objective}) {fit.objective:.9e}; {residual}."],
    )


def _repeated(fit: RepeatedFit) -> Table:
    def show(value: float) -> str:
        return f"{value:.5g}" if value < 0.99 * DECAY.high else "no limit"

    rows = [
        [name, show(fit.values[x]), span(fit.intervals.get(x), show), f"{RepeatedLaw().values[x]:.3g}"]
        for x, name in {"rd_star": "R*_D, for tokens", "rn_star": "R*_N, for parameters"}.items()
    ]
    own = fit.base_name == "fitted"
    base = f"a surface fitted with them, {formula(fit.law.base)}" if own else f"the {fit.base_name} surface"
    notes = [f"On {base}; objective (huber) {fit.objective:.7g}."]
    return Table("Repeated data", ("", "Value", "Rough range", "Muennighoff et al."), rows, notes)


def _experts(fit: ExpertsFit) -> Table:
    rows = [row for row in constant_rows(fit, ()) if fit.tokens_vary or row[0] not in ("B", "beta")]
    text = fit.law.formula.replace(" + {B}/D^{beta}", " + {B}/D^{beta}" * fit.tokens_vary)
    return Table(
        "Experts", ("", "Value", "Rough range"), rows, [text.replace("{", "").replace("}", "") + "."]
    )


def _trends(fits: Fits) -> Table:
    rows = [
        [
            formula(trend.law, key),
            *(span(trend.intervals.get(name), "{:.3g}".format) for name in ("E", "alpha")),
        ]
        for key, trend in fits.trends.items()
    ]
    return Table(
        "Best loss against one variable", ("Law", "Floor, rough range", "Exponent, rough range"), rows
    )


def _checks(fits: Fits) -> Table | None:
    messages, found = check_messages(fits), fits.diagnostics.sensitivity
    notes = [messages.get("seed_noise", "Seed noise is unknown: no run was repeated.")]
    if not found:
        return Table("Checks", notes=notes) if "seed_noise" in messages else None
    header = f"At {format_flops(found.flops)} FLOPs", "a", "Best size", "Tokens per parameter"
    rows = [(x.name, f"{x.a:.3f}", _size(x.params), _ratio(x.tokens_per_param)) for x in found.variants]
    return Table("Checks on the surface", header, rows, [*notes, *filter(None, [messages.get("backtest")])])
