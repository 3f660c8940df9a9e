"""Training one model, in this process and on all its cores."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path

import safetensors.torch
import torch

from ..core.errors import InputError
from ..core.files import write_file
from ..core.machine import cores
from ..core.study_format import read_stored
from .cell import Cell, Progress, Record
from .data.corpus import Corpus
from .engine.cuda import CardBroken
from .engine.device import ACCELERATIONS, Device, choose_backend, describe, devices
from .engine.loop import Run
from .engine.transformer import inspect_model
from .engine.worker import OUT_OF_MEMORY
from .study import ownership
from .study.folder import Folder
from .study.grid import Grid, open_data
from .study.ownership import as_begun, claim_folder
from .study.training import Single, check_memory

log = logging.getLogger(__name__)


def _save_weights(run: Run, path: Path) -> None:
    cell, state = run.cell, run.step.model.state_dict()
    weights = {name: value.to("cpu", copy=True).contiguous() for name, value in state.items()}
    about = {
        "format": "pt",
        "isoflop_format": "1",
        "size": str(cell.size),
        "block_size": str(cell.block_size),
    }
    for spec in cell.recipe.specs:
        if spec.architecture():
            about |= {name: str(value) for name, value in vars(spec).items()}
    write_file(path, safetensors.torch.save(weights, about))


def _start(cell: Cell, corpus: Corpus | None, hardware: Device, settings: Single) -> Run:
    """A worker would be replaced after a failed capture. This process cannot be, and trains plainly."""
    backend = choose_backend(cell, hardware, cores())
    try:
        return Run(cell, corpus, hardware, backend, settings.model)
    except CardBroken as error:
        log.warning("Trying again without accelerations: %s.", error)
    return Run(cell, corpus, hardware, backend.switched(ACCELERATIONS, False), settings.model)


def train_model(
    settings: Single,
    out: str | Path | None = None,
    *,
    device: str | None = None,
    force: bool = False,
    watch: Callable[[Cell, Progress], None] = lambda cell, progress: None,
) -> Record:
    """Train one model. With `out`, keep its record and weights there, and continue it if it was stopped.

    `force` replaces a study.json there that is not isoflop's.
    """
    check_memory(settings, [settings.size], device)
    size = settings.size
    hardware = describe(devices(device)[0])
    opened = cache(open_data)
    if out:
        out = Path(out).expanduser()
        claim_folder(out, settings, force, tables=False)
        settings = as_begun(settings, out, lambda settings: opened(settings)[1])
    corpus, data = opened(settings)
    grid = Grid(settings, data, count=partial(inspect_model, factory=settings.model))
    cell = grid.cell(size, settings.max_steps, seed=settings.seed)
    repetition = grid.repetition(cell.tokens)
    if repetition:
        log.warning("This run repeats data: %s.", repetition)
    if settings.warmup and cell.warmup < settings.warmup:
        log.warning("The warm-up is cut to %d steps, half of the run.", cell.warmup)

    with Folder.open(Path(out)) if out else nullcontext() as folder:
        if folder and not read_stored(folder.path):
            folder.save_settings(ownership.describe(settings, data))
        record = folder.load(cell) if folder else None
        if folder and record and folder.weights(cell).exists():
            log.info("This run is already finished in %s.", out)
            return record
        threads = torch.get_num_threads()
        try:
            run = _start(cell, corpus, hardware, settings)
            log.info("Training %s with %s.", size, run.backend)
            checkpoint = folder.load_checkpoint(cell) if folder else None
            if checkpoint is not None:
                run.resume(checkpoint)
            save = partial(folder.save_checkpoint, cell) if folder else None
            record = run.train(partial(watch, cell), save)
        except (MemoryError, RuntimeError) as error:
            if hardware.is_out_of_memory(error):
                raise InputError(f"{size} stopped: {OUT_OF_MEMORY}.") from None
            raise
        finally:
            torch.set_num_threads(threads)
        assert record
        if folder:
            weights = folder.weights(cell)
            _save_weights(run, weights)
            folder.save(record)
            log.info("Its record is in %s, and its weights in %s.", folder.path / "cells", weights)
    return record
