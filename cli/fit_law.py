"""`isoflop fit-law`."""

from pathlib import Path
from typing import Annotated, Any, cast

import typer

from ..core.errors import InputError
from ..core.quantities import parse_number
from . import fit
from .output import ForceFlag, JsonFlag, err, print_json
from .results import check_folder, claim_law


def _pairs(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=f"{help} Repeatable, or several with commas between.")


def fit_law(
    table: Annotated[Path, typer.Argument(help="A table of runs, or a study folder.")],
    formula: Annotated[
        str, typer.Argument(help="Such as 'E + A/params^alpha', or the name of a law of the library.")
    ],
    bounds: Annotated[
        list[str] | None, _pairs("NAME=LOW:HIGH", "A constant and its bounds; NAME=VALUE holds it.")
    ] = None,
    columns: Annotated[list[str] | None, _pairs("NAME=COLUMN", "The column that a name stands for.")] = None,
    loss: Annotated[str, typer.Option(metavar="COLUMN", help="What the formula predicts.")] = "loss",
    run: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Rows that share it are resampled together.")
    ] = None,
    where: fit.WhereFlag = None,
    log_pattern: fit.LogPatternFlag = None,
    hold_out: fit.HoldOutFlag = None,
    objective: fit.ObjectiveFlag = "huber",
    resamples: fit.ResamplesFlag = 1000,
    seed: fit.SeedFlag = 0,
    at: Annotated[list[str] | None, _pairs("NAME=VALUE", "Predict here.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Write law.json and law.html here.")] = None,
    force: ForceFlag = False,
    json: JsonFlag = False,
) -> None:
    """Fit a formula of your own, with no starting values."""
    from ..core import fit_law as fit_table
    from ..core.describe.own_law import law_tables, prediction_table
    from .summary import print_notices, print_tables

    check_folder(out)
    limits = {
        name: tuple(map(parse_number, text.split(":"))) for name, text in _named("bounds", bounds).items()
    }
    point = {name: parse_number(text) for name, text in _named("at", at).items()}
    found = fit_table(
        formula,
        table,
        {name: cast(Any, ends[0] if len(ends) == 1 else ends) for name, ends in limits.items()},
        loss=loss,
        columns=_named("columns", columns),
        run=run,
        where=where,
        log_pattern=log_pattern,
        resamples=resamples,
        seed=seed,
        objective=cast(Any, objective),
        hold_out=hold_out or (),
    )
    predicted = [prediction_table(found, point)] if point else []
    if out is not None:
        claim_law(found, out, force)
        found.save(out / "law.json", force=True)
    if json:
        ends = [float(x) for x in found.predict_interval(point)] if point and found.samples else None
        print_json(
            found.to_dict()
            | ({"prediction": {"loss": float(found.predict(point)), "interval": ends}} if point else {})
        )
    else:
        print_tables(*law_tables(found), *predicted)
    print_notices(found.warnings)
    if out is not None:
        from ..report import write_report

        write_report(found, out / "law.html", at=point or None, force=True)
        err.print(f"Wrote {out / 'law.json'} and {out / 'law.html'}")


def _named(flag: str, texts: list[str] | None) -> dict[str, str]:
    pairs = [item.partition("=") for text in texts or () for item in text.split(",")]
    if bad := [name + value for name, equals, value in pairs if not (name.strip() and equals and value)]:
        raise InputError(f"--{flag} takes NAME=…, with commas between several; not {bad[0]!r}.")
    return {name.strip(): value.strip() for name, _, value in pairs}
