"""The `compare` command."""

from pathlib import Path
from string import ascii_uppercase
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..core.errors import InputError
from ..core.findings import parse_number
from .fit_steps import check_folder, claim_comparison, read_table_to_analyze
from .fitting import TABLE, FloorFlag, ResamplesFlag, SeedFlag, repeatable
from .flags import DetailsFlag, Flags, ForceFlag, JsonFlag
from .output import err, print_json, print_notices, print_tables

if TYPE_CHECKING:
    from ..core import Analysis, Comparison

_COMPARED_TABLES = TABLE.with_added(
    after="where",
    where_a=repeatable("COLUMN=VALUE", "As --where, for A alone."),
    where_b=repeatable("COLUMN=VALUE", "As --where, for B alone."),
)


def compare(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="A [B C...]", help="Study folders, tables of runs or saved fits. A is the baseline."
        ),
    ],
    by: Annotated[
        str | None,
        typer.Option(metavar="COLUMN[=A,B]", help="Split one table into candidates by this column's values."),
    ] = None,
    *,
    reading: Annotated[Flags, _COMPARED_TABLES],
    resamples: ResamplesFlag = 4000,
    seed: SeedFlag = 0,
    floor: FloorFlag = None,
    same_loss: Annotated[
        bool,
        typer.Option("--same-loss", help="The losses measure the same thing, whatever the tables say."),
    ] = False,
    at: Annotated[
        str | None,
        typer.Option(metavar="FLOPS", help="The budget to rank at. Default: 10× the largest run."),
    ] = None,
    details: DetailsFlag = False,
    folder: Annotated[
        Path | None,
        typer.Option("--out", metavar="DIR", help="Write comparison.json and comparison.html here."),
    ] = None,
    force: ForceFlag = False,
    json: JsonFlag = False,
) -> None:
    """Rank studies or tables by the compute that they need for the same loss."""
    from ..core import compare as compare_analyses
    from ..core.comparison.compare import names_of

    check_folder(folder)
    budget = None if at is None else parse_number(at)
    options: dict[str, Any] = {"same_loss": same_loss, "resamples": resamples, "seed": seed, "at": budget}
    own_filters = {0: reading.pop("where_a"), 1: reading.pop("where_b")}  # by a table's place
    if by is not None or len(paths) == 1:
        if any(own_filters.values()):
            raise InputError("--where-a and --where-b are for two tables. With --by, filter with --where.")
        comparison = compare_analyses(*paths, by=by, E=floor, **(options | reading))
    else:
        sides = []
        for place, path in enumerate(paths):
            label = ascii_uppercase[place] if place < len(ascii_uppercase) else str(path)
            where = [*(reading["where"] or []), *(own_filters.get(place) or [])]
            try:
                sides.append(_analyze_side(path, reading | {"where": where or None}, resamples, seed, floor))
            except InputError as error:
                raise InputError(f"In {label}: {error}") from error
        names = names_of([*sides])
        names = [
            str(path) if names.count(name) > 1 else name for path, name in zip(paths, names, strict=True)
        ]
        comparison = compare_analyses(*sides, names=names, **options)
    if folder is not None:
        claim_comparison(comparison, folder, force)
    _present_comparison(comparison, folder, json, details)


def _analyze_side(path: Path, reading: Flags, resamples: int, seed: int, floor: float | None) -> "Analysis":
    from ..core import analyze, load_analysis
    from ..core.analysis.result import is_saved_fit

    if not is_saved_fit(path):
        table = read_table_to_analyze([path], plots=False, **reading)
        return analyze(table, resamples=resamples, seed=seed, E=floor)
    if any(value is not None for value in (*reading.values(), floor)):
        raise InputError(
            f"{path} is a saved fit, whose columns, filters and floor are settled. Name its table "
            "instead, or give those flags to `isoflop fit --out DIR` and compare two saved fits."
        )
    return load_analysis(path)


def _present_comparison(comparison: "Comparison", folder: Path | None, json: bool, in_full: bool) -> None:
    from ..core.analysis.listing import runs_table
    from ..core.comparison.wording import LONGEST_NAME, details, summary

    if folder is not None:
        comparison.save(folder / "comparison.json", force=True)
    if json:
        print_json(comparison.to_dict())
    elif not in_full:
        print_tables(summary(comparison, LONGEST_NAME))
    else:
        sides = (
            runs_table(side.analysis, f"{letter} is {side.name}: ")
            for letter, side in zip("AB", comparison.sides, strict=True)
        )
        print_tables(*sides, *details(comparison), summary(comparison, LONGEST_NAME))
    print_notices(comparison.warnings)
    if folder is not None:
        from ..report import write_comparison

        write_comparison(comparison, folder / "comparison.html", force=True)
        err.print(f"Wrote {folder / 'comparison.json'} and {folder / 'comparison.html'}")
