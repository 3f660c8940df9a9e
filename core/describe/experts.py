"""The law for experts, benchmark scores, and what they add to an answer."""

from collections.abc import Iterator

from ..analysis.result import Fits
from ..findings import Notice, listing
from ..quantities import format_count, format_loss, format_share, span
from ..sizing.answer import Answer

_MISJUDGED = 0.02  # of the loss


def expert_rows(sizing: Answer) -> list[tuple[str, str, str]]:
    if sizing.total_params is None:
        return []
    return [
        ("Experts", f"{sizing.experts:,}", ""),
        ("Parameters with every expert", format_count(float(sizing.total_params)), ""),
    ]


def expert_notes(sizing: Answer) -> Iterator[str]:
    if others := sorted(sizing.other_experts[:4], key=lambda x: x.experts or 0):
        each = (
            f"{x.experts} at {format_count(float(x.params))} for a loss of {format_loss(float(x.loss))}"
            for x in others
        )
        yield f"The next best numbers of experts: {'; '.join(each)}."
    if sizing.experts and (fits := sizing.forecast.fits) and fits.experts:
        assumed = (
            " The total assumes one expert a token in every MLP, since the table has no total parameters."
        )
        yield "Parameters are the active ones." + assumed * fits.experts.total_assumed


def score_notes(sizing: Answer) -> Iterator[str]:
    if sizing.scores:
        each = (
            f"{name} {format_share(float(x.value))}"
            + f" ({span(x.interval, '{:.0%}'.format)})" * bool(x.interval)
            for name, x in sizing.scores.items()
        )
        yield f"Scores, with rough ranges: {', '.join(each)}."
    if at_chance := [
        x.name for x in (sizing.forecast.fits.tasks if sizing.forecast.fits else ()) if not x.by_loss
    ]:
        yield f"No forecast for {listing(at_chance, 6)}: the runs do not yet rise above chance."


def _runs_with(experts: float) -> str:
    return f"the runs with {experts:g} experts" if experts > 1 else "the dense runs"


def _misjudged_gain(fits: Fits) -> Iterator[Notice]:
    """The law's gain from experts shrinks with compute, where that of small runs can grow."""
    frame = fits.table.frame
    dearest = frame[frame["flops"] >= frame["flops"].max() / 1.5]
    if dearest["experts"].nunique() < 2 or (errors := fits.errors(dearest)) is None:
        return
    best = dearest.assign(law=dearest["loss"] / (1 + errors)).groupby("experts")[["loss", "law"]].min()
    measured, fitted = best.iloc[-1] / best.iloc[0] - 1
    if abs(measured - fitted) > max(_MISJUDGED, 3 * (fits.diagnostics.residual or 0)):
        yield Notice(
            "experts-gain",
            f"At the largest budget, {best.index[-1]:g} experts change the best loss of "
            f"{_runs_with(best.index[0])} by {measured:+.1%}, where the law for experts has {fitted:+.1%}. "
            "So it misjudges their worth here. A comparison by experts fits each count apart.",
        )


def expert_notices(fits: Fits) -> Iterator[Notice]:
    if not fits.experts:
        return
    usual = fits.fitted_rows["experts"].fillna(1).iloc[0]
    yield Notice(
        "experts",
        f"The runs have {listing([str(x) for x in fits.experts.counts], 12)} experts. Sizes come from "
        f"a law for all of them. The back-test and the other fits use only {_runs_with(usual)}.",
    )
    yield from _misjudged_gain(fits)
    if fits.experts.undetermined:
        yield Notice(
            "undetermined",
            f"The runs do not determine {', '.join(fits.experts.undetermined)} in the law for experts.",
        )
