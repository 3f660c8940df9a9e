"""Laws, fits, intervals, sizing and run tables. Never imports torch."""

from typing import TYPE_CHECKING

from .lazy import lazy_names

if TYPE_CHECKING:
    from .analysis import Analysis as Analysis
    from .analysis import analyze as analyze
    from .analysis import load_analysis as load_analysis
    from .architecture import Architecture as Architecture
    from .architecture import Size as Size
    from .comparison.result import Comparison as Comparison
    from .comparison.sides import compare as compare
    from .errors import InputError as InputError
    from .fits.envelope import fit_envelope as fit_envelope
    from .fits.isoflop import find_valleys as find_valleys
    from .fits.isoflop import fit_isoflop as fit_isoflop
    from .fits.power_law import fit_power_law as fit_power_law
    from .fits.repeated import fit_repeated as fit_repeated
    from .fits.surface import fit_surface as fit_surface
    from .fits.valley import find_valley as find_valley
    from .law import PRESETS as PRESETS
    from .law import Law as Law
    from .law import RepeatedLaw as RepeatedLaw
    from .law import chinchilla_loss as chinchilla_loss
    from .sizing.advice import advise as advise
    from .sizing.answer import Sizing as Sizing
    from .sizing.answer import size_model as size_model
    from .sizing.hardware import Hardware as Hardware
    from .sizing.hardware import Rate as Rate
    from .sizing.optimum import compute_optimal as compute_optimal
    from .sizing.optimum import compute_optimal_search as compute_optimal_search
    from .sizing.optimum import inference_aware_optimum as inference_aware_optimum
    from .sizing.optimum import lifetime_optimum as lifetime_optimum
    from .tables.read import read_runs as read_runs
    from .tables.table import RunTable as RunTable
    from .tables.write import write_csv as write_csv

_HOMES = {
    "analyze": "analysis",
    "load_analysis": "analysis",
    "Analysis": "analysis",
    "compare": "comparison.sides",
    "Comparison": "comparison.result",
    "fit_envelope": "fits.envelope",
    "find_valleys": "fits.isoflop",
    "fit_isoflop": "fits.isoflop",
    "fit_power_law": "fits.power_law",
    "fit_repeated": "fits.repeated",
    "fit_surface": "fits.surface",
    "find_valley": "fits.valley",
    "Architecture": "architecture",
    "Size": "architecture",
    "InputError": "errors",
    "PRESETS": "law",
    "Law": "law",
    "RepeatedLaw": "law",
    "chinchilla_loss": "law",
    "advise": "sizing.advice",
    "Sizing": "sizing.answer",
    "size_model": "sizing.answer",
    "Hardware": "sizing.hardware",
    "Rate": "sizing.hardware",
    "compute_optimal": "sizing.optimum",
    "compute_optimal_search": "sizing.optimum",
    "inference_aware_optimum": "sizing.optimum",
    "lifetime_optimum": "sizing.optimum",
    "RunTable": "tables.table",
    "read_runs": "tables.read",
    "write_csv": "tables.write",
}
__all__ = list(_HOMES)
__getattr__, __dir__ = lazy_names(__name__, _HOMES)
