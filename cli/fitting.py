"""The commands that read a table of runs: `fit`, `next`, `fit-law` and `figures`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from ..core.errors import InputError, flag
from ..core.files import is_kind
from ..core.findings import parse_number
from .fit_steps import (
    check_folder,
    claim_fit,
    claim_law,
    present,
    read_table,
    read_table_to_analyze,
)
from .flags import DetailsFlag, FlagGroup, Flags, ForceFlag, JsonFlag, text_flag
from .output import err, print_json, print_notices, print_tables

if TYPE_CHECKING:
    from ..core import Analysis, OwnLaw

_INCHES = re.compile(r"\s*(\d+\.?\d*)\s*[xX×,]\s*(\d+\.?\d*)\s*(?:in)?\s*")  # width and height


def repeatable(metavar: str, help: str) -> Any:
    return Annotated[list[str] | None, typer.Option(metavar=metavar, help=help)]


def _pairs(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=f"{help} Repeatable, or several with commas between.")


# The options of `read_runs`, under the same names.
TABLE = FlagGroup(
    params=text_flag("COLUMN", "The column of parameters, or a formula: '125M', 'a+b', 'file:lm-{}'."),
    tokens=text_flag("COLUMN", "The column of training tokens, or a formula such as 'step*524288'."),
    flops=text_flag("COLUMN", "The column of training FLOPs."),
    loss=text_flag("COLUMN", "The column of losses."),
    run=text_flag(
        "COLUMN", "The column of run names, which a run's checkpoints share; 'none' makes each row a run."
    ),
    count=text_flag(
        "all|non-embedding",
        "Count every parameter (Chinchilla) or leave out embeddings (Kaplan), with FLOPs to match.",
    ),
    checkpoints=text_flag(
        "final|all",
        "Which of a run's rows the laws use. Without it, the final ones if they can support a law.",
    ),
    where=repeatable(
        "COLUMN=VALUE", "Keep only these rows; also COLUMN!=VALUE, lists (a,b) and patterns (*). Repeatable."
    ),
    min_loss=Annotated[float | None, typer.Option(help="Leave out lower losses (a saturated task).")],
    max_loss=Annotated[float | None, typer.Option(help="Leave out higher losses.")],
    log_pattern=text_flag(
        "PATTERN", "Where the numbers stand in printed lines, like 'it {step} * val {val_loss}'."
    ),
)
_OWN_LAW_TABLE = FlagGroup(
    TABLE,
    loss=text_flag("COLUMN", "What the formula predicts. Default: the loss."),
    checkpoints=text_flag("final|all", "Which of a run's rows the law is fitted to. Default: all."),
)

ResamplesFlag = Annotated[int, typer.Option(help="Refits behind each interval; 0 for none.")]
ObjectiveFlag = Annotated[
    str, typer.Option(metavar="huber|squared|log-squared", help="What the fit minimises.")
]
HoldOutFlag = Annotated[
    list[str] | None,
    typer.Option(
        metavar="RUN", help="Back-test on these runs: a name, a pattern (*) or COLUMN=VALUE. Repeatable."
    ),
]
SeedFlag = Annotated[int, typer.Option(help="Seeds the resamples.")]
FloorFlag = Annotated[float | None, typer.Option(metavar="E", help="Hold the surface's E fixed.")]


def fit(
    source: Annotated[
        list[Path],
        typer.Argument(metavar="TABLE_OR_DIR...", help="Tables of runs, a folder of them, or study folders."),
    ],
    *,
    reading: Annotated[Flags, TABLE],
    resamples: ResamplesFlag = 4000,
    seed: SeedFlag = 0,
    objective: ObjectiveFlag = "huber",
    tied: Annotated[
        bool, typer.Option("--tied", help="Give the surface one exponent, alpha = beta.")
    ] = False,
    floor: FloorFlag = None,
    valley_method: Annotated[
        str, typer.Option(metavar="local|parabola|spline", help="How a valley's bottom is found.")
    ] = "local",
    valley_resampling: Annotated[
        str, typer.Option(metavar="noise|runs", help="What the IsoFLOP interval redraws.")
    ] = "noise",
    base_law: Annotated[
        str | None, typer.Option(metavar="PRESET|fitted", help="The surface under the repeated-data law.")
    ] = None,
    predicted_a: Annotated[
        float | None, typer.Option(help="The exponent you expect, to show beside the measured ones.")
    ] = None,
    at: Annotated[
        str | None,
        typer.Option(metavar="FLOPS", help="Answer for this budget. Default: 10× the largest run."),
    ] = None,
    hold_out: HoldOutFlag = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write fit.json and report.html here.")
    ] = None,
    details: DetailsFlag = False,
    force: ForceFlag = False,
    json: JsonFlag = False,
) -> None:
    """Fit scaling laws to a table of runs."""
    check_folder(out)
    budget = None if at is None else parse_number(at)
    table = read_table_to_analyze(source, plots=out is not None, **reading)

    from ..core import analyze  # late, so that a first use starts compiling sooner

    analysis = analyze(
        table,
        resamples=resamples,
        seed=seed,
        objective=cast(Any, objective),  # analyze checks the choices
        tied=tied,
        E=floor,
        valley_method=cast(Any, valley_method),
        valley_resampling=cast(Any, valley_resampling),
        base_law=base_law,
        predicted_a=predicted_a,
        hold_out=hold_out or (),
    )
    if out is not None:
        claim_fit(analysis, out, force)
    present(analysis, out, json, details, at=budget)


def next_(
    source: Annotated[
        list[Path],
        typer.Argument(metavar="TABLE_OR_DIR...", help="The runs so far, as `isoflop fit` takes them."),
    ],
    spend: Annotated[str, typer.Option(metavar="FLOPS", help="What the new runs may cost together.")],
    at: Annotated[
        str | None,
        typer.Option(metavar="FLOPS", help="The budget to forecast. Default: ten times any run."),
    ] = None,
    candidates: Annotated[
        Path | None, typer.Option(metavar="TABLE", help="Choose among these runs, given by size and tokens.")
    ] = None,
    max_runs: Annotated[int, typer.Option(help="The most runs to list.")] = 8,
    *,
    reading: Annotated[Flags, TABLE],
    json: JsonFlag = False,
) -> None:
    """List the runs that would narrow a forecast most for their cost."""
    from ..core.analysis.next_runs import next_runs, plan_tables

    budget = parse_number(spend)
    target = None if at is None else parse_number(at)
    table = read_table(source, **reading)
    plan = next_runs(table, spend=budget, at=target, candidates=candidates, max_runs=max_runs)
    if json:
        print_json(plan.to_dict())
    else:
        print_tables(*plan_tables(plan))
    print_notices(plan.warnings)


def fit_law(
    table: Annotated[Path, typer.Argument(help="A table of runs, or a study folder.")],
    formula: Annotated[
        str, typer.Argument(help="Such as 'E + A/params^alpha', or the name of a law of the library.")
    ],
    bounds: Annotated[
        list[str] | None, _pairs("NAME=LOW:HIGH", "A constant and its bounds; NAME=VALUE holds it.")
    ] = None,
    columns: Annotated[list[str] | None, _pairs("NAME=COLUMN", "The column that a name stands for.")] = None,
    *,
    reading: Annotated[Flags, _OWN_LAW_TABLE],
    hold_out: HoldOutFlag = None,
    objective: ObjectiveFlag = "huber",
    resamples: ResamplesFlag = 1000,
    seed: SeedFlag = 0,
    at: Annotated[list[str] | None, _pairs("NAME=VALUE", "Predict here.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Write law.json and law.html here.")] = None,
    force: ForceFlag = False,
    json: JsonFlag = False,
) -> None:
    """Fit a formula of your own, with no starting values."""
    from ..core import fit_law as fit_table

    check_folder(out)
    limits = {name: _parse_bound(text) for name, text in _parse_pairs("bounds", bounds).items()}
    point = {name: parse_number(text) for name, text in _parse_pairs("at", at).items()}
    law = fit_table(
        formula,
        table,
        limits,
        columns=_parse_pairs("columns", columns),
        resamples=resamples,
        seed=seed,
        objective=cast(Any, objective),
        hold_out=hold_out or (),
        **reading,
    )
    _present_law(law, point, out, force, json)


def _parse_pairs(name: str, texts: list[str] | None) -> dict[str, str]:
    """The NAME=VALUE pairs of the flag with this name."""
    pairs = {}
    for item in (item for text in texts or () for item in text.split(",")):
        key, _, value = item.partition("=")
        if not (key.strip() and value):
            raise InputError(f"{flag(name)} takes NAME=…, with commas between several; not {key + value!r}.")
        pairs[key.strip()] = value.strip()
    return pairs


def _parse_bound(text: str) -> Any:
    """LOW:HIGH, or the one value at which a constant is held."""
    ends = tuple(parse_number(end) for end in text.split(":"))
    return ends[0] if len(ends) == 1 else ends


def _present_law(law: "OwnLaw", point: dict[str, float], out: Path | None, force: bool, json: bool) -> None:
    from ..core.analysis.own_law import law_tables, prediction_table

    prediction = [prediction_table(law, point)] if point else []  # it refuses a bad point before any saving
    if out is not None:
        claim_law(law, out, force)
        law.save(out / "law.json", force=True)
    if json:
        result = law.to_dict()
        if point:
            interval = [float(end) for end in law.predict_interval(point)] if law.samples else None
            result["prediction"] = {"loss": float(law.predict(point)), "interval": interval}
        print_json(result)
    else:
        print_tables(*law_tables(law), *prediction)
    print_notices(law.warnings)
    if out is not None:
        from ..report import write_report

        write_report(law, out / "law.html", at=point or None, force=True)
        err.print(f"Wrote {out / 'law.json'} and {out / 'law.html'}")


def figures(
    source: Annotated[Path, typer.Argument(help="A fit.json, a law.json, a study, or a table of runs.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Write a file for each plot here.")],
    format: Annotated[str, typer.Option(metavar="pdf|svg|png", help="The kind of file.")] = "pdf",
    size: Annotated[
        str, typer.Option(metavar="WIDTHxHEIGHT", help="In inches. The default fills one column of a paper.")
    ] = "3.25x2.4",
    force: ForceFlag = False,
) -> None:
    """Save the plots of a fit, for a paper or a talk.

    A table is fitted with the default options. For others, draw what `isoflop fit --out DIR` saves.
    """
    from ..report.outputs import check_format, save_figures

    check_folder(out)
    format = format.lower().removeprefix(".")
    check_format(format)
    inches = _INCHES.fullmatch(size)
    if not inches:
        raise InputError(f"--size takes a width and a height in inches, like 3.25x2.4, not {size!r}.")
    width, height = map(float, inches.groups())
    paths = save_figures(_load_or_fit(source), out, format, size=(width, height), force=force)
    if not paths:
        raise InputError(f"The runs in {source} support no plot. `isoflop fit` says why.")
    err.print(f"Wrote {', '.join(path.name for path in paths)} in {out}")


def _load_or_fit(source: Path) -> "Analysis | OwnLaw":
    """A study's saved fit is preferred, for the options that it was made with, until the study gains runs."""
    from ..core import analyze, load_analysis, load_law
    from ..core.analysis.result import is_saved_fit

    if is_saved_fit(source):
        return load_analysis(source)
    law = source / "law.json" if source.is_dir() and not (source / "runs.csv").exists() else source
    if law.is_file() and is_kind(law, "saved law"):
        return load_law(law)
    table = read_table([source])
    saved = source / "fit.json"
    if saved.is_file() and is_kind(saved, "saved fit"):
        found = load_analysis(saved)
        if all(found.table.source.get(key) == table.source.get(key) for key in ("sha256", "confirmations")):
            return found
    return analyze(table)
