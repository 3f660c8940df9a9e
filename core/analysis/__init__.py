"""From a run table to every fit that it supports. Only `analyze` needs Numba, so a saved fit loads fast."""

from typing import TYPE_CHECKING

from ..lazy import lazy_names

if TYPE_CHECKING:
    from .approaches import analyze as analyze
    from .file import load_analysis as load_analysis
    from .result import Analysis as Analysis

_HOMES = {"analyze": "approaches", "load_analysis": "file", "Analysis": "result"}
__all__ = list(_HOMES)
__getattr__, __dir__ = lazy_names(__name__, _HOMES)
