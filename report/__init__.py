"""Plots and the HTML report. Names load on first use, so that the explorer alone needs no matplotlib."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .explorer import write_explorer as write_explorer
    from .page import write_report as write_report
    from .plots import figures as figures
    from .plots import save_figures as save_figures

_HOMES = {"write_explorer": "explorer", "write_report": "page", "figures": "plots", "save_figures": "plots"}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)
