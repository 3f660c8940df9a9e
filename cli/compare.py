"""`isoflop compare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..core.errors import InputError
from ..core.quantities import parse_number
from . import fit
from .output import DetailsFlag, ForceFlag, JsonFlag, err, print_json
from .results import check_folder, claim_comparison

if TYPE_CHECKING:
    from ..core import Analysis, Comparison


def _only(letter: str) -> Any:
    return typer.Option(metavar="COLUMN=VALUE", help=f"As --where, for {letter} alone.")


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
    params: fit.ParamsFlag = None,
    tokens: fit.TokensFlag = None,
    flops: fit.FlopsFlag = None,
    loss: fit.LossFlag = None,
    run: fit.RunFlag = None,
    count: fit.CountFlag = None,
    checkpoints: fit.CheckpointsFlag = None,
    where: fit.WhereFlag = None,
    where_a: Annotated[list[str] | None, _only("A")] = None,
    where_b: Annotated[list[str] | None, _only("B")] = None,
    min_loss: fit.MinLossFlag = None,
    max_loss: fit.MaxLossFlag = None,
    log_pattern: fit.LogPatternFlag = None,
    resamples: fit.ResamplesFlag = 4000,
    seed: fit.SeedFlag = 0,
    floor: fit.FloorFlag = None,
    same_loss: Annotated[
        bool,
        typer.Option("--same-loss", help="Both losses measure the same thing, whatever the data's names."),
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
    from ..core import analyze, load_analysis
    from ..core import compare as compare_analyses
    from ..core.analysis.file import is_saved_fit
    from ..core.comparison.compare import names_of

    check_folder(folder)
    budget = None if at is None else parse_number(at)
    flags: dict[str, Any] = {
        "params": params,
        "tokens": tokens,
        "flops": flops,
        "loss": loss,
        "run": run,
        "count": count,
        "log_pattern": log_pattern,
    }
    limits: dict[str, Any] = {"checkpoints": checkpoints, "min_loss": min_loss, "max_loss": max_loss}

    def analysis(letter: str, path: Path, own: list[str] | None) -> "Analysis":
        conditions = [*(where or []), *(own or [])]
        try:
            if not is_saved_fit(path):
                table = fit.read_table([path], where=conditions, **flags, **limits)
                return analyze(table, resamples=resamples, seed=seed, E=floor)
            if conditions or any(x is not None for x in (*flags.values(), *limits.values(), floor)):
                raise InputError(
                    f"{path} is a saved fit, whose columns, filters and floor are settled. Name its table "
                    "instead, or give those flags to `isoflop fit --out DIR` and compare two saved fits."
                )
            return load_analysis(path)
        except InputError as error:
            raise InputError(f"In {letter}: {error}") from error

    options: dict[str, Any] = {
        "same_loss": same_loss,
        "resamples": resamples,
        "seed": seed,
        "at": budget,
        "by": by,
    }
    if by is not None or len(paths) == 1:
        if where_a or where_b:
            raise InputError("--where-a and --where-b are for two tables. With --by, filter with --where.")
        options |= {"where": where, "E": floor}
        comparison = compare_analyses(*paths, **options | flags | limits)
    else:
        own = {0: where_a, 1: where_b}
        sides = [analysis(chr(65 + i) if i < 26 else str(x), x, own.get(i)) for i, x in enumerate(paths)]
        names = names_of([*sides])
        names = [str(x) if names.count(name) > 1 else name for x, name in zip(paths, names, strict=True)]
        comparison = compare_analyses(*sides, names=names, **options)
    if folder is not None:
        claim_comparison(comparison, folder, force)
    _present(comparison, folder, json, details)


def _present(comparison: "Comparison", folder: Path | None, json: bool, details: bool) -> None:
    from ..core.describe.comparison import summary, tables, verdict
    from ..core.describe.runs import summary_table
    from ..core.findings import Table
    from .summary import print_notices, print_tables

    if folder is not None:
        comparison.save(folder / "comparison.json", force=True)
    if json:
        print_json(comparison.to_dict())
    elif not details:
        print_tables(*summary(comparison))
    else:
        sides = (
            summary_table(x.analysis, f"{letter} is {x.name}: ")
            for letter, x in zip("AB", comparison.sides, strict=True)
        )
        print_tables(*sides, *tables(comparison), Table("Verdict", notes=verdict(comparison)))
    print_notices(comparison.warnings)
    if folder is not None:
        from ..report import write_comparison

        write_comparison(comparison, folder / "comparison.html", force=True)
        err.print(f"Wrote {folder / 'comparison.json'} and {folder / 'comparison.html'}")
