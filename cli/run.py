"""`isoflop run`."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any

import typer

from ..trainer.placement import Placement
from ..trainer.study.settings import Study, load_study
from .flags import StudyArgument, pick, with_flags
from .output import DetailsFlag, ForceFlag, JsonFlag, err


@contextmanager
def training() -> Iterator[SimpleNamespace]:
    """Progress bars to `watch` with, and a parting word on Ctrl-C once the caller has set the `folder`."""
    from .progress import Bars
    from .warm_up import compiling_fits

    # Ray prints its own news.
    with redirect_stdout(sys.stderr), (bars := Bars()).progress, ExitStack() as meanwhile:
        session = SimpleNamespace(watch=bars.study, folder=None)
        session.on_gpu = lambda: meanwhile.enter_context(compiling_fits())
        try:
            yield session
        except KeyboardInterrupt:
            if session.folder:
                err.print(f"Stopped. Finished work is kept in {session.folder}; the same command continues.")
            raise


@with_flags(Placement)
@with_flags(Study)
def run(
    study: StudyArgument = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The study folder. Default: its own, under studies/.")
    ] = None,
    predicted_a: Annotated[
        float | None, typer.Option(help="The exponent you expect, for the report.")
    ] = None,
    details: DetailsFlag = False,
    force: ForceFlag = False,
    json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Train a study, fit it and write its report. Run it again to continue."""
    settings, placement = load_study(study, **pick(Study, flags)), Placement(**pick(Placement, flags))

    from ..core.errors import check_predicted_a
    from ..trainer.studies import prepare_sweep
    from ..trainer.study.continuing import study_name
    from ..trainer.study.ownership import claim_results, keep_other_results

    check_predicted_a(predicted_a)
    with training() as session:
        sweep, out = prepare_sweep(settings, study_name(study, settings), out, placement, session.on_gpu)
        claim_results(out, force)
        session.folder = out
        sweep.run(out, session.watch, force)

    from ..core import analyze, read_runs
    from .summary import present

    analysis = analyze(read_runs(out), predicted_a=predicted_a)
    if not force:
        keep_other_results(out, analysis.table.source, vars(analysis.options))
    present(analysis, out, json, details)
    if failed := [record for record in sweep.results.values() if record.status == "failed"]:
        advice = "" if all(record.never_runs for record in failed) else " The same command tries them again."
        err.print(f"{len(failed)} cells failed, as said above.{advice}", style="red")
        raise typer.Exit(1)
