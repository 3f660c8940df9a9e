"""Sharing the training that warm-up, stable, decay runs have in common.

Until its cool-down such a run does not know its length, so runs that differ only in length are one
trunk up to there. Each starts from the trunk's furthest checkpoint before its own fork, and ends
as it would have alone.
"""

from collections.abc import Callable, Iterable

from ..cell import Cell


def _by_fork(cells: Iterable[Cell]) -> list[Cell]:
    return sorted((cell for cell in cells if cell.trunk), key=lambda cell: cell.fork)


def own_shares(cells: Iterable[Cell]) -> dict[str, float]:
    """For each branch, the share of its steps that no shorter one has trained for it."""
    reached, shares = dict[str | None, int](), dict[str, float]()
    for cell in _by_fork(cells):
        shares.setdefault(cell.id, 1 - reached.get(cell.trunk, 0) / cell.steps)
        reached[cell.trunk] = cell.fork
    return shares


def spent_flops(cells: list[Cell]) -> float:
    shares = own_shares(cells)
    return sum(cell.flops * shares.get(cell.id, 1) for cell in cells)


def waiting(unfinished: Iterable[Cell], grown: Callable[[Cell], int]) -> set[str]:
    """The branches whose trunk a shorter one has yet to grow. `grown` gives a trunk's steps so far."""
    growing, held = set[str | None](), set[str]()
    for cell in _by_fork(unfinished):
        if cell.trunk in growing:
            held.add(cell.id)
        elif grown(cell) < cell.fork:
            growing.add(cell.trunk)
    return held
