"""What an answer rests on: a law with its name, its uncertainty, its FLOP count and its data's extent."""

import os
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ..errors import InputError
from ..law import PRESETS, Floats, Law, RepeatedLaw
from ..quantities import format_count, format_flops, parse_number
from .flops import FlopCount
from .nearest import Family, study_family
from .optimum import require_positive

if TYPE_CHECKING:
    from ..analysis_result import Analysis
    from ..fits.results import SurfaceFit

LawLike: TypeAlias = "str | os.PathLike[str] | Law | RepeatedLaw | Analysis | Basis"
Spans = dict[str, tuple[float, float]]

CONSTANTS = ("E", "A", "B", "alpha", "beta", "rd_star", "rn_star")
# The extent of the runs behind each published law: Besiroglu et al.'s extraction of Chinchilla's,
# and Muennighoff et al.'s repeated-data runs.
_CHINCHILLA_RUNS: Spans = {
    "flops": (1.40e18, 1.30e22),
    "params": (5.73e7, 1.62e10),
    "tokens": (8.19e8, 3.18e11),
    "tokens_per_param": (0.456, 341),
}
_REPEATED_RUNS: Spans = {
    "flops": (4.26e15, 9.26e21),
    "params": (7.10e6, 8.67e9),
    "tokens": (1e8, 9e11),
    "tokens_per_param": (0.0912, 63_800),
}
_PUBLISHED = {
    "epoch": ("Besiroglu et al. 2024, a refit of Chinchilla's runs", _CHINCHILLA_RUNS),
    "chinchilla": ("Hoffmann et al. 2022, as printed", _CHINCHILLA_RUNS),
    "sardana": ("Sardana et al. 2023", _CHINCHILLA_RUNS),
    "muennighoff": ("Muennighoff et al. 2023", _REPEATED_RUNS),
}
AHEAD = 10  # times the largest budget
APART = 1.5  # a factor between two approaches' sizes that is worth saying, if their intervals say so too
NO_FLOOR = "These runs do not show where the loss levels off, so a loss predicted beyond them may be too low."
FIXED_SURFACE = (
    "Only the worth of repeats was fitted, on a published surface. Intervals leave out that surface's error."
)
# The fit's own warnings that bear on a size read off its surface.
_CARRIED = ("on-bound", "poor-fit", "disagreement", "backtest", "sensitive")


@dataclass(frozen=True, kw_only=True, eq=False)
class Basis:
    name: str
    source: str
    repeated: RepeatedLaw  # its decay constants matter only where unique tokens are limited
    samples: dict[str, Floats] = field(default_factory=dict, repr=False)  # by the names in CONSTANTS
    flops: FlopCount = field(default_factory=FlopCount)
    spans: Spans = field(default_factory=dict)
    loss_unit: str = "nats per token"
    family: Family = field(default_factory=Family)
    warnings: dict[str, str] = field(default_factory=dict)

    @property
    def law(self) -> Law:
        return self.repeated.base

    @property
    def constants(self) -> tuple[float, ...]:
        return *astuple(self.law), self.repeated.rd_star, self.repeated.rn_star

    @property
    def draws(self) -> list[Floats] | None:
        """Each constant over the resampled laws."""
        if not self.samples:
            return None
        values = (self.samples.get(name, x) for name, x in zip(CONSTANTS, self.constants, strict=True))
        return list(np.broadcast_arrays(*values))

    def reach(self, numbers: dict[str, Floats]) -> dict[str, Floats]:
        values = {**numbers, "flops": numbers["train_flops"]}
        return {name: values[name] / np.clip(values[name], *span) for name, span in self.spans.items()}

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "source": self.source,
            **dict(zip(CONSTANTS, self.constants, strict=True)),
            "flops": vars(self.flops),
            "loss_unit": self.loss_unit,
            "range": self.spans,
        }


def basis_of(law: "LawLike | None", *, repeats: bool = False) -> Basis:
    """From a preset's name, five numbers, a law, an analysis or the path of a saved one.

    `repeats` asks for the law that describes a limited corpus, where there is a choice.
    """
    if law is None:
        law = "muennighoff" if repeats else "epoch"
    if isinstance(law, Basis):
        return law
    if isinstance(law, str) and (name := law.strip().lower()) in PRESETS:
        source, spans = _PUBLISHED[name]
        basis = Basis(name=name, source=source, spans=spans, repeated=RepeatedLaw(PRESETS[name]))
        return _borrowing(basis) if repeats and name != "muennighoff" else basis
    if isinstance(law, str | os.PathLike):
        law = _read(os.fspath(law))
    if isinstance(law, Law | RepeatedLaw):
        repeated = RepeatedLaw(law) if isinstance(law, Law) else law
        basis = Basis(name="the given law", source="its constants", repeated=repeated)
        require_positive(**dict(zip(CONSTANTS, basis.constants, strict=True)))
        return _borrowing(basis) if repeats and isinstance(law, Law) else basis
    if not hasattr(law, "frontiers"):
        raise InputError(
            f"A law is a preset's name, a Law, an Analysis or a path, not a {type(law).__name__}."
        )
    return _fitted(law, repeats)


def _read(text: str) -> "Law | Analysis":
    if text and (path := Path(text).expanduser()).exists():
        from ..analysis_file import load_analysis

        return load_analysis(path)
    if len(parts := text.split(",")) == 5:
        return Law(*map(parse_number, parts))
    raise InputError(
        f"There is no law or file named {text!r}. Give a preset ({', '.join(PRESETS)}), "
        f"a fit.json or its folder, or five numbers: E,A,B,alpha,beta."
    )


def _borrowing(basis: Basis) -> Basis:
    message = (
        "The worth of a repeated token is Muennighoff et al.'s, measured on other runs than this law's. "
        "A table with a unique_tokens column measures your own."
    )
    return replace(basis, warnings=basis.warnings | {"borrowed-decay": message})


def _fitted(analysis: "Analysis", repeats: bool) -> Basis:
    table, frame, surface = analysis.table, analysis.table.frame, analysis.surface
    name = f"the fit of {table.source.get('name', 'your runs')}"
    if not table.counts:
        raise InputError(
            f"In {name}, parameters or tokens are not real counts, so it gives no size. "
            f"Fit a table that has the counts themselves."
        )
    # Where some runs repeat their data, only the law that allows for it describes fresh data too.
    if analysis.repeated:
        law, samples = analysis.repeated.law, analysis.repeated.samples
        own = analysis.repeated.base_name == "fitted"
        source = (
            f"the repeated-data law on {'its own' if own else f'the {analysis.repeated.base_name}'} surface"
        )
        carried: tuple[str, ...] = ("on-bound",) if analysis.repeated.on_bound else ()
    elif surface and surface.identified:
        law, samples, carried = RepeatedLaw(surface.law), surface.samples, _CARRIED
        source = f"the surface of {frame['run'].nunique():,} runs"
    else:
        why = [
            notice.message for notice in analysis.warnings if notice.code in ("no-surface", "unidentified")
        ]
        raise InputError(f"There is no surface to size from in {name}. {' '.join(why)}".strip())

    warnings: dict[str, str] = {}
    for notice in analysis.warnings:
        if notice.code in carried:
            warnings[notice.code] = f"{warnings.get(notice.code, '')} {notice.message}".strip()
    if surface and not analysis.repeated and floorless(surface):
        warnings["no-floor"] = NO_FLOOR
    if not analysis.repeated and (conflict := against_valleys(analysis)):
        warnings["valleys-differ"] = conflict
    if analysis.repeated and analysis.repeated.base_name != "fitted":
        warnings["fixed-surface"] = FIXED_SURFACE
    family = study_family(frame)
    basis = Basis(
        name=name,
        source=source,
        repeated=law,
        samples=samples,
        flops=flop_count(frame, family),
        spans=spans_of(frame),
        loss_unit=table.loss_unit,
        family=family or Family(),
        warnings=warnings,
    )
    return _borrowing(basis) if repeats and not analysis.repeated else basis


def against_valleys(analysis: "Analysis") -> str | None:
    """How three or more valleys contradict the surface, if they do. They measure what it only infers."""
    line, surface = analysis.isoflop, analysis.frontiers.get("surface")
    if not (line and line.samples and surface) or sum(valley.bracketed for valley in line.budgets) < 3:
        return None
    flops = AHEAD * float(analysis.table.frame["flops"].max())
    measured, inferred = float(line.params(flops)), float(surface.params(flops))
    low, high = map(float, line.params_interval(flops))
    if min(low, measured / APART) <= inferred <= max(high, measured * APART):
        return None
    return (
        f"At {format_flops(flops)} FLOPs the IsoFLOP valleys give {format_count(measured)} parameters, and "
        f"this surface {inferred / measured:.2g}× that. The valleys assume less, so prefer their size."
    )


def floorless(surface: "SurfaceFit") -> bool:
    """Whether E = 0 is plausible. One that was held at zero is the user's knowledge, not a doubt."""
    low, high = surface.intervals.get("E", (surface.law.E, surface.law.E))
    return low < 1e-3 * high


def flop_count(frame: Any, family: Family | None) -> FlopCount:
    """A table's own count; a study's follows its family of models beyond the sizes it trained."""
    return (
        family.flop_count()
        if family
        else FlopCount.through(frame["params"], frame["flops"] / frame["tokens"])
    )


def spans_of(frame: Any) -> Spans:
    columns = {name: frame[name] for name in ("flops", "params", "tokens")}
    columns["tokens_per_param"] = frame["tokens"] / frame["params"]
    return {name: (float(x.min()), float(x.max())) for name, x in columns.items()}
