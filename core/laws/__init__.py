"""The kinds of law beside the forecast and the classic fits. Each is one file, named in `KINDS`."""

from typing import Any

from .experts import EXPERTS
from .kind import Kind
from .repeated import REPEATED
from .scores import SCORES
from .tuning import TUNING

KINDS: tuple[Kind[Any], ...] = (EXPERTS, REPEATED, TUNING, SCORES)
LAW_COLUMNS = tuple(column for kind in KINDS for column in kind.columns)
