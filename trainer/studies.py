"""Joining a study to the runner that will train it."""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core.errors import InputError, option
from ..core.files import write_file
from ..core.study_format import Confirmation
from .data import NONE
from .machine import Placement, cache_folder, digest
from .options import positive
from .runners.workers import LocalRunner
from .study.grid import DataSummary
from .study.ownership import UNNAMED, as_begun, check_corpus, default_folder, stored_study, study_name
from .study.plan import StudyPlan, make_plan
from .study.settings import Study, load_study
from .study.sweep import Runner, Status, Sweep
from .study.training import check_memory

if TYPE_CHECKING:
    from ..core.tables.table import RunTable
    from .runners.launchers import Launcher

_GIVEN_AGAIN = ("data", "validation", "model", "command", "directory", "log_pattern", "same_script")


def _launcher(study: Study, placement: Placement) -> "Launcher":
    from .runners.launchers import LocalLauncher

    if study.command == NONE:
        raise InputError("This study has no command, so you launch its jobs. Continue it with isoflop ask.")
    if placement.ray:
        from .runners.ray import RayLauncher

        return RayLauncher(study.directory, placement)
    return LocalLauncher(study.directory, placement)


def _approval(study: Study, folder: Path) -> Path:
    """Exists if this user has run this command for this folder, which cannot vouch for itself."""
    return (
        cache_folder() / "commands" / digest([study.command, study.ladder, study.directory, folder.resolve()])
    )


def choose_runner(
    study: Study, placement: Placement, on_gpu: Callable[[], object] | None = None, folder: Path | None = None
) -> Runner:
    if study.command:
        from .runners.command import CommandRunner

        return CommandRunner(study, partial(_launcher, study, placement), folder)
    for_commands = {
        "ladder": study.ladder,
        "directory": study.directory,
        "log_pattern": study.log_pattern,
        "same_script": study.same_script,
        "timeout": placement.timeout,
    }
    for name, value in for_commands.items():
        if value:
            raise InputError(f"{option(name)} needs {option('command')}.")
    if placement.ray:
        from .runners.ray import RayRunner

        return RayRunner(study, placement, on_gpu)
    return LocalRunner(study, placement, on_gpu)


def plan_study(study: Study, *, device: str | None = None, workers: int | None = None) -> StudyPlan:
    """List a study's cells and predict its time, from a moment's timing of a few sizes on random tokens."""
    # Deep models are timed on a few of their layers.
    check_memory(study, [replace(size, n_layer=min(size.n_layer, 2)) for size in study.sizes or ()], device)
    with closing(choose_runner(study, Placement(device=device, workers=workers))) as runner:
        return make_plan(study, runner)


def prepare_sweep(
    study: Study,
    name: str,
    out: str | Path | None,
    placement: Placement,
    on_gpu: Callable[[], object] | None = None,
) -> tuple[Sweep, Path]:
    """A study's sweep, as its folder would have it continued, and that folder. Nothing is written yet."""
    if not placement.ray:
        check_memory(study, study.sizes or (), placement.device)
    runner_for = cache(lambda study: choose_runner(study, placement, on_gpu))  # so that a corpus is read once

    def data_of(study: Study) -> DataSummary:
        return runner_for(study).data

    shard = "-{}-of-{}".format(*placement.shard) if placement.shard else ""
    folder = default_folder(study, name, shard, data_of) if out is None else Path(out).expanduser()
    study = as_begun(study, folder, data_of)
    if not study.command:
        return Sweep(study, runner_for(study), placement.shard), folder
    with suppress(OSError):
        write_file(_approval(study, folder), "")
    return Sweep(study, choose_runner(study, placement, folder=folder), placement.shard), folder


def run_study(
    study: Study | str | Path | None = None,
    out: str | Path | None = None,
    *,
    watch: Callable[[Status], None] | None = None,
    force: bool = False,
    **placement: Any,
) -> "RunTable":
    """Train a study, or continue it, and return its run table.

    `study` is a `Study`, a built-in name or a TOML file. `out` is by default a folder of its own under
    studies/. `force` replaces files there that are not a study's.
    `placement` takes the fields of `Placement`.
    """
    from ..core import read_runs

    settings = study if isinstance(study, Study) else load_study(study)
    name = UNNAMED if isinstance(study, Study) else study_name(study, settings)
    sweep, folder = prepare_sweep(settings, name, out, Placement(**placement))
    sweep.run(folder, watch, force)
    return read_runs(folder)


def confirm_study(
    folder: str | Path,
    at: float | str | None = None,
    *,
    watch: Callable[[Status], None] | None = None,
    **options: Any,
) -> Confirmation:
    """Record a study's forecast at `at` FLOPs, train the model that it recommends, and give both.

    `at` is by default ten times the largest budget. `options` takes the fields of `Placement`, `data` and
    `validation` where those have moved, and the study's own `model` or `command`.
    """
    folder = Path(folder).expanduser()
    again = {name: options.pop(name, None) for name in _GIVEN_AGAIN}
    flops = None if at is None else positive(at)
    study = stored_study(folder, model=again["model"])
    if again["command"]:
        again["directory"] = again["directory"] or "."
    elif study.command not in (None, NONE) and not _approval(study, folder).exists():
        raise InputError(
            f"{folder} stores a command that you have not run there. If you trust it, give it again: "
            f"{option('command', study.command)}"
        )
    given = replace(study, **{name: value for name, value in again.items() if value})
    if (given.script and given.script.words) != (study.script and study.script.words):
        raise InputError(f"{option('command')} must be the study's own, which is: {study.command or NONE}")
    sweep, _ = prepare_sweep(given, UNNAMED, folder, Placement(**options))
    check_corpus(folder, sweep.study, lambda _: sweep.data)
    return sweep.confirm(folder, flops, watch)
