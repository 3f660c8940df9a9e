"""Plots and the HTML report. Names load on first use, so that the explorer alone needs no matplotlib."""

from typing import TYPE_CHECKING

from ..core.lazy import lazy_names

if TYPE_CHECKING:
    from .explorer import write_explorer as write_explorer
    from .overlays import comparison_figures as comparison_figures
    from .page import write_comparison as write_comparison
    from .page import write_report as write_report
    from .plots import figures as figures
    from .plots import save_figures as save_figures

_HOMES = {
    "write_explorer": "explorer",
    "write_report": "page",
    "figures": "plots",
    "save_figures": "plots",
    "comparison_figures": "overlays",
    "write_comparison": "page",
}
__all__ = list(_HOMES)
__getattr__, __dir__ = lazy_names(__name__, _HOMES)
