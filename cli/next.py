"""`isoflop next`."""

from pathlib import Path
from typing import Annotated

import typer

from ..core.quantities import parse_number
from .fit import (
    CheckpointsFlag,
    CountFlag,
    FlopsFlag,
    LogPatternFlag,
    LossFlag,
    MaxLossFlag,
    MinLossFlag,
    ParamsFlag,
    RunFlag,
    TokensFlag,
    WhereFlag,
    read_table,
)
from .output import JsonFlag, print_json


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
    json: JsonFlag = False,
) -> None:
    """List the runs that would narrow a forecast most for their cost."""
    from ..core.api.next_runs import next_runs
    from ..core.describe.next_runs import plan_tables
    from .summary import print_notices, print_tables

    budget, target = parse_number(spend), None if at is None else parse_number(at)
    columns = {"params": params, "tokens": tokens, "flops": flops, "loss": loss, "run": run, "count": count}
    table = read_table(
        source,
        **columns,
        checkpoints=checkpoints,
        where=where,
        min_loss=min_loss,
        max_loss=max_loss,
        log_pattern=log_pattern,
    )
    plan = next_runs(table, spend=budget, at=target, candidates=candidates, max_runs=max_runs)
    if json:
        print_json(plan.to_dict())
    else:
        print_tables(*plan_tables(plan))
    print_notices(plan.warnings)
