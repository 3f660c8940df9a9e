"""Choosing the run that tests a study's forecast, and recording that forecast before it trains."""

import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ...core import advise, analyze, read_runs, size_model
from ...core.analysis.advice import Advice
from ...core.errors import InputError
from ...core.models.architecture import Size
from ...core.quantities import format_flops
from ...core.tables.confirmations import Confirmation
from ..cache import digest
from ..cell import Cell, Record
from .design import Design, Results
from .folder import Folder
from .grid import PlannedCell, model_label

_SEED = 1000  # past any count of seeds, so that no later study has this cell


class NoForecast(InputError):
    pass


class Trial:
    """One forecast and its test. The same runs and budget give the same trial, so that it can resume."""

    def __init__(
        self, folder: Folder, design: Design, results: Results, flops: Callable[[float], float]
    ) -> None:
        """`flops` gives the budget to test at, from the study's largest."""
        self.folder, self.design, self.results = folder, design, results
        self.table = read_runs(folder.path)
        if not len(frame := self.table.frame):
            raise NoForecast(f"{folder.path} has no finished run to forecast from. Run the study first.")
        self.largest = float(frame.get("budget", frame["flops"]).max())
        self.flops, self.runs = flops(self.largest), sorted(frame["run"])
        self.key = digest([self.runs, self.flops])

    def begin(self, counts: Callable[[Cell], tuple[float, float]]) -> PlannedCell:
        """The cell to train. `counts` gives the parameters and tokens that a cell will really have."""
        stored = self.folder.load_confirmation(self.key)
        sizes = {str(size): size for size in self.design.candidates}
        if stored and (size := sizes.get(stored.size.partition(" ")[0])):
            for entry in (self._entry(size, experts) for experts in self.design.grids):
                if entry.cell.id == stored.run:
                    self.confirmation = stored
                    return entry
        analysis = analyze(self.table)
        if not ((advice := advise(analysis, self.flops)) and advice.answer):
            raise NoForecast(
                f"The runs in {self.folder.path} give no forecast to confirm at {format_flops(self.flops)} "
                "FLOPs. More budgets or sizes would."
            )
        experts, several = advice.answer.experts, len(self.design.grids) > 1
        if (several or experts) and experts not in self.design.grids:
            raise NoForecast(
                f"The runs in {self.folder.path} give no law for experts to confirm. More sizes would."
            )
        entry = self._entry(self._size(advice), experts)
        params, tokens = counts(entry.cell)
        answer = size_model(
            params=params,
            tokens=tokens,
            unique_tokens=entry.cell.unique_tokens,
            experts=experts,
            law=analysis,
        )
        low, high = map(float, answer.intervals.get("loss", (np.nan, np.nan)))
        self.confirmation = Confirmation(
            run=entry.cell.id,
            size=model_label(entry.cell.architecture) if several else str(entry.cell.size),
            flops=self.flops,
            beyond=self.flops / self.largest,
            params=params,
            tokens=tokens,
            fitted_runs=len(self.runs),
            predicted=float(answer.loss),
            interval=(low, high) if np.isfinite(low + high) else None,
            recorded=time.time(),
        )
        self._save()
        return entry

    def end(self, record: Record) -> Confirmation:
        self.confirmation = replace(self.confirmation, status=record.status, loss=record.loss)
        self._save()
        return self.confirmation

    def _save(self) -> None:
        self.folder.save_confirmation(self.key, self.confirmation.to_dict() | {"runs": self.runs})

    def _entry(self, size: Size, experts: int | None) -> PlannedCell:
        seed = _SEED + max(self.design.seeds) * (_SEED in self.design.seeds)
        return self.design.single(size, self.flops, seed, self.results, experts)

    def _size(self, advice: Advice) -> Size:
        """The one that `advise` names. A model that is not ours goes by how its sizes map to ours."""
        design, frame = self.design, self.table.frame
        if advice.build and advice.build.architecture.size in design.candidates:
            return advice.build.architecture.size
        sizes = {str(size): size for size in design.candidates}
        known = {
            n: design.params(sizes[name])
            for name, n in zip(frame["size"], frame["params"], strict=True)
            if name in sizes
        }
        theirs, ours = np.log(sorted(known.items()) or [(1, 1)]).T
        slope = np.polyfit(theirs[-3:], ours[-3:], 1)[0] if len(theirs) > 1 else 1.0
        wanted = np.log(advice.best.params)
        target = np.interp(wanted, theirs, ours) + slope * (wanted - np.clip(wanted, theirs[0], theirs[-1]))
        return min(design.candidates, key=lambda size: abs(np.log(design.params(size)) - target))
