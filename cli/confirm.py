"""`isoflop confirm`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..trainer.placement import Placement
from ..trainer.study.settings import Study
from .flags import pick, with_flags
from .output import ForceFlag, JsonFlag, print_json
from .run import training


@with_flags(Placement, only=("device", "workers", "ray", "timeout", "checkpoint_every"))
@with_flags(Study, only=("data", "validation", "command", "directory", "log_pattern", "same_script"))
def confirm(
    study: Annotated[Path, typer.Argument(metavar="STUDY", help="A study folder.")],
    at: Annotated[
        str | None, typer.Option(metavar="FLOPS", help="Default: ten times the largest budget.")
    ] = None,
    force: ForceFlag = False,
    json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Record a study's forecast, and test it by training the model that it recommends."""
    from ..core import analyze, load_analysis, read_runs
    from ..core.describe.confirmation import confirmation_table
    from ..core.errors import InputError
    from ..trainer.studies import confirm_study
    from ..trainer.study.ownership import claim_results, keep_other_results
    from .summary import print_tables, save

    if study.is_dir():
        claim_results(study, force)
    with training() as session:
        session.folder = study
        found = confirm_study(study, at, watch=session.watch, **pick(Study, flags), **pick(Placement, flags))

    try:
        predicted_a = load_analysis(study).predicted_a
    except (InputError, OSError):
        predicted_a = None
    analysis = analyze(read_runs(study), predicted_a=predicted_a)
    if not force:
        keep_other_results(study, analysis.table.source, vars(analysis.options))
    if json:
        print_json(found.to_dict())
    elif table := confirmation_table([found]):
        print_tables(table)
    save(analysis, study)
    if found.loss is None:
        raise typer.Exit(1)
