"""From a cell to a job for a user's script: its placeholders filled in, and what its log must show."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ..cache import digest
from ..cell import Cell
from ..study.command import SETTINGS, SHAPE
from ..study.folder import Cost, Folder
from ..study.settings import Study
from .outputs import COUNTING_STEPS, Job, Request

OUTPUTS = "outputs"


def offered_values(cell: Cell) -> dict[str, Any]:
    values = {name: getattr(cell.size if name in SHAPE else cell, name) for name in (*SETTINGS, "seed")}
    return values | {"size": str(cell.size)} | dict(getattr(cell.size, "fields", ()))


def offered_tokens(cell: Cell) -> int:
    """In a step, by the batch and context that the script is told or is said to use."""
    values = offered_values(cell)
    return int(values["batch_size"] * values["block_size"])


def cost_key(cell: Cell) -> str:
    """Shared by the cells that one counting run serves."""
    about = [cell.model, cell.block_size, cell.vocab_size, cell.batch_size]
    return f"{str(cell.size).replace('/', 'x')}-count-{digest(about)[:12]}"


def budgeted_steps(cell: Cell, cost: Cost) -> int:
    return round(cell.flops / (cost.flops_per_token * cost.step_tokens))


class Jobs:
    def __init__(self, study: Study) -> None:
        assert study.script
        self.study, self.command = study, study.script
        self.by_steps = "steps" in self.command.placeholders

    def _is_stated(self, name: str) -> bool:
        return name in self.command.placeholders or bool(getattr(self.study, name))

    @property
    def knows_tokens(self) -> bool:
        """Whether the study can tell a run's tokens without the script's word."""
        return not self.by_steps or self.knows_batch

    @property
    def knows_batch(self) -> bool:
        """Whether the tokens of the script's step are known."""
        return self._is_stated("batch_size") and self._is_stated("block_size")

    def counting(self, cell: Cell, steps: int, folder: Folder) -> Job:
        name = cost_key(cell) + ("" if steps == COUNTING_STEPS else f"-{steps}")
        return self._job(name, "count", cell, Request(steps=steps, counting=True), folder.path / OUTPUTS)

    def timing(self, cell: Cell, steps: int, root: Path) -> Job:
        return self._job(f"timing-{steps}", "timing", cell, Request(steps=steps, counting=True), root)

    def training(self, cell: Cell, kind: str, cost: Cost, steps: int, folder: Folder) -> Job:
        """With other steps than its budget gives, it has a folder of its own, and so resumes no other run."""
        request = Request(
            steps=steps,
            last_step=steps * cost.log_steps or None,
            params=cost.params,
            tokens=steps * cost.step_tokens,
            flops=steps * cost.step_tokens * cost.flops_per_token,
            validates_at_end=cost.validates_at_end,
            log_counts=cost.log_counts,
        )
        name = cell.id if steps == budgeted_steps(cell, cost) else f"{cell.id}-{steps}"
        return self._job(name, kind, cell, request, folder.path / OUTPUTS)

    def _job(self, name: str, kind: str, cell: Cell, request: Request, root: Path) -> Job:
        study, out, steps = self.study, (root / name).absolute(), request.steps
        warmup = cell.recipe.schedule.warmup(steps) if study.warmup is None else min(study.warmup, steps // 2)
        values = offered_values(replace(cell, warmup=warmup))
        context = values["block_size"] if self._is_stated("block_size") else None
        tokens = request.tokens or steps * offered_tokens(cell)
        values |= {"steps": steps, "tokens": round(tokens), "out": str(out), "run": name}
        values = {key: x for key, x in values.items() if key in (*self.command.placeholders, "size", "out")}
        return Job(
            run=name,
            kind=kind,
            out=out,
            values=values,
            command=self.command.fill(values),
            directory=study.directory,
            new=not out.exists(),
            request=replace(request, by_steps=self.by_steps, context=context, pattern=study.log_pattern),
        )
