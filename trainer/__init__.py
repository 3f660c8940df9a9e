"""Models, data, the training step and studies. Torch is imported only once something trains."""

from typing import TYPE_CHECKING

from ..core.lazy import lazy_names

if TYPE_CHECKING:
    from .benchmark import measure_speed as measure_speed
    from .plan import plan_study as plan_study
    from .single import train_model as train_model
    from .study import Single as Single
    from .study import Study as Study
    from .study import load_study as load_study
    from .sweep import run_study as run_study

_HOMES = {
    "plan_study": "plan",
    "train_model": "single",
    "Single": "study",
    "Study": "study",
    "load_study": "study",
    "run_study": "sweep",
    "measure_speed": "benchmark",
}
__all__ = list(_HOMES)
__getattr__, __dir__ = lazy_names(__name__, _HOMES)
