"""`isoflop fit`."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from ..core.errors import InputError
from .output import JsonFlag


def _column(what: str) -> Any:
    return typer.Option(metavar="COLUMN", help=f"The column of {what}.")


def fit(
    source: Annotated[
        list[Path],
        typer.Argument(
            metavar="TABLE_OR_DIR...", help="A table of runs or a study folder, or several shards."
        ),
    ],
    params: Annotated[str | None, _column("parameters")] = None,
    tokens: Annotated[str | None, _column("training tokens, or a product such as 'step*524288'")] = None,
    flops: Annotated[str | None, _column("training FLOPs")] = None,
    loss: Annotated[str | None, _column("losses")] = None,
    run: Annotated[
        str | None, _column("run names, which a run's checkpoints share; 'none' makes each row a run")
    ] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN=VALUE",
            help="Keep only these rows; also COLUMN!=VALUE, lists (a,b) and patterns (*). Repeatable.",
        ),
    ] = None,
    min_loss: Annotated[float | None, typer.Option(help="Leave out lower losses (a saturated task).")] = None,
    max_loss: Annotated[float | None, typer.Option(help="Leave out higher losses.")] = None,
    resamples: Annotated[int, typer.Option(help="Refits behind each interval; 0 for none.")] = 4000,
    seed: Annotated[int, typer.Option(help="Seeds the resamples.")] = 0,
    objective: Annotated[
        str, typer.Option(metavar="huber|squared|log-squared", help="What the surface minimises.")
    ] = "huber",
    tied: Annotated[
        bool, typer.Option("--tied", help="Give the surface one exponent, alpha = beta.")
    ] = False,
    floor: Annotated[float | None, typer.Option(metavar="E", help="Hold the surface's E fixed.")] = None,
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
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write fit.json and report.html here.")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Fit scaling laws to a table of runs."""
    from ..core import read_runs
    from ..core.analysis import analyze
    from .summary import present

    if out is not None and out.exists() and not out.is_dir():
        raise InputError(f"--out takes a folder, and {out} is a file.")
    table = read_runs(
        source[0] if len(source) == 1 else source,
        params=params,
        tokens=tokens,
        flops=flops,
        loss=loss,
        run=run,
        where=_conditions(where or []),
        min_loss=min_loss,
        max_loss=max_loss,
    )
    if table.frame.empty:
        reasons = Counter(exclusion.reason for exclusion in table.excluded).most_common(3)
        why = "; ".join(f"{count} because {reason}" for reason, count in reasons)
        raise InputError(f"No rows are left to fit. Left out: {why or 'none; the table is empty'}.")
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
    )
    present(analysis, out, json)


def _conditions(texts: list[str]) -> dict[str, str | list[str]]:
    conditions: dict[str, list[str]] = {}
    for text in texts:
        column, equals, value = text.partition("=")
        if not (column and equals):
            raise InputError(f"--where takes COLUMN=VALUE, such as dataset=c4; not {text!r}.")
        conditions.setdefault(column, []).append(value)
    return {column: values[0] if len(values) == 1 else values for column, values in conditions.items()}
