"""`isoflop fit`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from ..core.errors import InputError
from ..core.quantities import parse_number
from .output import DetailsFlag, ForceFlag, JsonFlag
from .results import check_folder, claim_fit

if TYPE_CHECKING:
    from ..core.tables.table import RunTable


def _column(what: str) -> Any:
    return typer.Option(metavar="COLUMN", help=f"The column of {what}.")


ParamsFlag = Annotated[str | None, _column("parameters, or a formula: '125M', 'a+b', 'file:lm-{}'")]
TokensFlag = Annotated[str | None, _column("training tokens, or a formula such as 'step*524288'")]
FlopsFlag = Annotated[str | None, _column("training FLOPs")]
LossFlag = Annotated[str | None, _column("losses")]
RunFlag = Annotated[
    str | None, _column("run names, which a run's checkpoints share; 'none' makes each row a run")
]
CountFlag = Annotated[
    str | None,
    typer.Option(
        metavar="all|non-embedding",
        help="Count every parameter (Chinchilla) or leave out embeddings (Kaplan), with FLOPs to match.",
    ),
]
CheckpointsFlag = Annotated[
    str | None,
    typer.Option(
        metavar="final|all",
        help="Which of a run's rows the laws use. Without it, the final ones if they can support a law.",
    ),
]
WhereFlag = Annotated[
    list[str] | None,
    typer.Option(
        metavar="COLUMN=VALUE",
        help="Keep only these rows; also COLUMN!=VALUE, lists (a,b) and patterns (*). Repeatable.",
    ),
]
MinLossFlag = Annotated[float | None, typer.Option(help="Leave out lower losses (a saturated task).")]
MaxLossFlag = Annotated[float | None, typer.Option(help="Leave out higher losses.")]
LogPatternFlag = Annotated[
    str | None,
    typer.Option(
        metavar="PATTERN", help="Where the numbers stand in printed lines, like 'it {step} * val {val_loss}'."
    ),
]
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
    params: ParamsFlag = None,
    tokens: TokensFlag = None,
    flops: FlopsFlag = None,
    loss: LossFlag = None,
    run: RunFlag = None,
    count: CountFlag = None,
    checkpoints: CheckpointsFlag = None,
    where: WhereFlag = None,
    min_loss: MinLossFlag = None,
    max_loss: MaxLossFlag = None,
    log_pattern: LogPatternFlag = None,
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
    from ..core import analyze
    from .summary import present
    from .warm_up import compile_both_solvers

    check_folder(out)
    budget = None if at is None else parse_number(at)
    table = read_table(
        source,
        params=params,
        tokens=tokens,
        flops=flops,
        loss=loss,
        run=run,
        count=count,
        checkpoints=checkpoints,
        where=where,
        min_loss=min_loss,
        max_loss=max_loss,
        log_pattern=log_pattern,
    )
    compile_both_solvers()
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


def read_table(paths: list[Path], **flags: Any) -> "RunTable":
    """`read_runs` from the flags above. A table with no rows left is an error."""
    from ..core.tables.read import read_runs

    table = read_runs(paths, **flags)
    if table.frame.empty:
        reasons = Counter(exclusion.reason for exclusion in table.excluded).most_common(3)
        why = "; ".join(f"{count} because {reason}" for reason, count in reasons)
        raise InputError(f"No rows are left to fit. Left out: {why or 'none; the table is empty'}.")
    return table
