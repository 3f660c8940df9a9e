"""`isoflop ask` and `isoflop tell`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..trainer.study.settings import Study
from .flags import pick, with_flags
from .output import ForceFlag, JsonFlag, err, print_json, printable

if TYPE_CHECKING:
    from ..trainer.runners.outputs import Job


@with_flags(Study)
def ask(
    study: Annotated[
        str | None, typer.Argument(metavar="[STUDY]", help="As for run, or the folder of an earlier ask.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The study folder. Default: its own, under studies/.")
    ] = None,
    force: ForceFlag = False,
    json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Collect the results so far, and list the jobs for you to launch. It runs nothing."""
    from ..trainer.asking import next_jobs

    jobs, folder = next_jobs(study, out, force, pick(Study, flags))
    if json:
        print_json({"folder": str(folder), "done": not jobs, "jobs": [job.to_dict() for job in jobs]})
    elif jobs and jobs[0].command:
        print(*(printable(_shell_line(job)) for job in jobs), sep="\n")
    elif jobs:
        names = [name for name in jobs[0].values if name not in ("out", "run")]
        for job in jobs:
            values = (f"{name}={shlex.quote(str(job.values[name]))}" for name in (*names, "out"))
            print(printable(" ".join([job.kind, *values])))
    if jobs:
        again = sum(not job.new for job in jobs)
        listed = f", of which {again} were listed before" if again else ""
        err.print(f"{len(jobs)} jobs{listed}. As they end, run: isoflop ask {shlex.quote(str(folder))}")
    else:
        err.print(f"The study is finished. For its report, run: isoflop fit {shlex.quote(str(folder))}")


def _shell_line(job: "Job") -> str:
    """With its directory, unless that is here. A script that is given no folder prints into its job's."""
    from ..trainer.runners.outputs import LOG_FILE

    line = shlex.join(job.command)
    if not any(str(job.out) in word for word in job.command):
        line += f" >> {shlex.quote(str(job.out / LOG_FILE))} 2>&1"
    is_here = not job.directory or Path(job.directory).resolve() == Path.cwd().resolve()
    return line if is_here else f"cd {shlex.quote(str(job.directory))} && {line}"


def tell(
    job: Annotated[Path, typer.Argument(metavar="OUT", help="A job's own folder, as ask gave it.")],
    loss: Annotated[
        str | None, typer.Option(metavar="X", help="Held out; nan if it diverged. Default: from its log.")
    ] = None,
    params: Annotated[str | None, typer.Option(metavar="N", help="The model's real parameters.")] = None,
    tokens: Annotated[str | None, typer.Option(metavar="D", help="The tokens that it trained on.")] = None,
    flops: Annotated[str | None, typer.Option(metavar="C", help="Its training FLOPs.")] = None,
    force: ForceFlag = False,
) -> None:
    """Say that a job has ended, and how. A job that writes result.json needs none of this."""
    from ..trainer import asking

    asking.tell(job, loss, params=params, tokens=tokens, flops=flops, force=force)
