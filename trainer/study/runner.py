"""What a study asks of whatever trains its cells."""

from collections.abc import Iterator
from typing import Protocol

from ...core.models.architecture import Architecture
from ..cell import Cell, Counts, Progress, Record
from .data import DataSummary
from .folder import Folder
from .grid import PlannedCell
from .pace import Pace


class Waiting(Exception):
    """From a runner that can do no more until the user has."""


class Runner(Protocol):
    """It starts nothing before there is work. Checkpoints and retries are its own affair."""

    progress: dict[str, Progress]  # of the running cells that have reported any, by name

    @property
    def data(self) -> DataSummary: ...

    @property
    def workers(self) -> int: ...

    def count(self, architecture: Architecture) -> Counts:
        """Of the model that it would train."""

    def usual_budget(self) -> float:
        """FLOPs that suit its hardware, to within a few orders of magnitude."""

    def measure(self, cells: list[Cell]) -> Pace: ...

    def expect(self, cells: list[Cell], complete: bool) -> None:
        """These cells are to come, and if the list is `complete`, no others."""

    def recorded(self, cell: Cell, folder: Folder) -> Record | None:
        """How a cell ended in an earlier start, if it did."""

    def reserve(self, cell: Cell, folder: Folder) -> tuple[float, float]:
        """This cell will have the machine to itself. Gives its real parameters and tokens."""

    def train(self, pending: list[PlannedCell], folder: Folder) -> list[Record]:
        """Start in order what is not running and has room, wait a moment, and give the cells that ended."""

    def interrupt(self, folder: Folder) -> Iterator[Record]:
        """Keep what can be kept of the running cells, and yield those that end meanwhile."""

    def close(self) -> None: ...
