"""Laws, fits, intervals, sizing and run tables. Never imports torch.

Names load on first use, so that a command pays only for the libraries it needs.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .architecture import Architecture as Architecture
    from .architecture import Size as Size
    from .errors import InputError as InputError
    from .law import PRESETS as PRESETS
    from .law import Law as Law
    from .law import RepeatedLaw as RepeatedLaw
    from .law import chinchilla_loss as chinchilla_loss
    from .tables.read import read_runs as read_runs
    from .tables.table import RunTable as RunTable
    from .tables.write import write_csv as write_csv

_HOMES = {
    "Architecture": "architecture",
    "Size": "architecture",
    "InputError": "errors",
    "PRESETS": "law",
    "Law": "law",
    "RepeatedLaw": "law",
    "chinchilla_loss": "law",
    "RunTable": "tables.table",
    "read_runs": "tables.read",
    "write_csv": "tables.write",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
