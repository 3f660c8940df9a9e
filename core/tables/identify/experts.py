"""The column that counts a mixture's experts."""

import re
from dataclasses import replace

import numpy as np

from ...raw.headers import words
from ..reading import Reading
from .quantities import read_column

_NAME = (
    r"(?:(?:config|model|moe|args) )*"
    r"(?:(?:n|num|number of|total) ?)?(?:local |routed )?(?:experts|expert count)"
)


def find_experts(reading: Reading) -> None:
    """Take it if it holds positive whole numbers. A blank is a dense model, which has one expert."""
    found = []
    for name in (name for name in reading.other_columns() if re.fullmatch(_NAME, words(name))):
        column = read_column(reading, "experts", name)
        given = column.values[reading.used & ~column.numbers.missing]
        if len(given) and np.all((given >= 1) & (given < 2**31) & (given == np.round(given))):
            found.append(replace(column, values=np.where(column.numbers.missing, 1.0, column.values)))
    if found and all(map(found[0].equals, found)):
        reading.found["experts"] = found[0]
