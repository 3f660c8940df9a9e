"""The rows in use as a DataFrame: our columns, and then the table's others."""

import re
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ...raw.headers import words
from ...study_format import OPTIONAL, TEXT, is_study
from ..reading import Reading
from ..table import MEASURES
from .runs import Runs, seed_column

# Fits and reports act on columns of these names, which only a study is known to mean as they do.
_RESERVED = {*TEXT, *OPTIONAL, "budget", "seed", "vocab_size", "fresh"}
_EMPTY, _NULL = pa.scalar(""), pa.scalar(None, pa.string())


def our_columns(reading: Reading, runs: Runs) -> pd.DataFrame:
    frame: pd.DataFrame = pa.table(_our_columns(reading, runs)).to_pandas(use_threads=False)
    return frame


def _our_columns(reading: Reading, runs: Runs) -> dict[str, Any]:
    raw, values, used = reading.raw, reading.values, np.flatnonzero(reading.used)
    frame: dict[str, Any] = {"row": used + 1, "run": runs.names.take(used)}
    frame |= {role: values[role][used] for role in MEASURES}
    if "budget" in values:
        frame["budget"] = values["budget"][used]
    if "unique_tokens" in values and (values["unique_tokens"][used] > 0).any():
        unique = values["unique_tokens"][used]
        frame["unique_tokens"] = np.where(np.isfinite(unique) & (unique > 0), unique, frame["tokens"])
    if "experts" in values and not _dense_study(reading):
        frame["experts"] = values["experts"][used].astype(np.int64)
    if seed := seed_column(raw):
        frame["seed"] = typed(pc.replace_substring_regex(raw.text(seed).take(used), r"\.0$", ""))
    trunk = next((name for name in raw.names if words(name) in ("trunk", "trunk id", "trunk name")), None)
    if trunk and not (alone := raw.blank(trunk)[used]).all():
        frame["trunk"] = pc.if_else(alone, runs.names.take(used), raw.text(trunk).take(used))
    return frame


def _dense_study(reading: Reading) -> bool:
    """Whether only a study's dense rows are in use, which are then read as a dense study's would be."""
    experts = reading.values.get("experts")
    return experts is not None and is_study(reading.raw.names) and bool(np.all(experts[reading.used] == 1))


def every_column(reading: Reading, runs: Runs) -> pd.DataFrame:
    raw, used, frame = reading.raw, np.flatnonzero(reading.used), _our_columns(reading, runs)
    study = is_study(raw.names)
    reserved = {*frame, *(_RESERVED if not study else ["budget"] if len(used) else [])}
    sources = {role: found.name for role, found in reading.found.items()} | {"run": runs.column}
    rows, mark = pa.array(used), reading.found["loss"].numbers.mark
    others = {}
    for name, column in raw.columns.items():
        if name in frame and sources.get(name, name if name in ("seed", "trunk") else None) == name:
            continue
        if study and name in OPTIONAL and raw.blank(name)[used].all():
            continue
        if name in ("experts", "total_params") and _dense_study(reading):
            continue
        label = name
        while label in reserved or label in others or (label != name and label in raw.columns):
            label = f"table_{label}"
        text = study and name in TEXT
        column = raw.text(name) if text or column.type == pa.string() else column
        column = column if len(used) == len(raw) else column.take(rows)
        others[label] = column if text else typed(column, mark)
    whole: pd.DataFrame = pa.table(frame | others).to_pandas(use_threads=False)
    return whole


def typed(column: pa.Array, mark: str | None = None) -> pa.Array:
    """Text as whole numbers or floats, if every cell is one."""
    if column.type != pa.string():
        return column
    start = " ".join(column[:20].to_pylist())
    if re.search(r"(?:^| )0[\dxX]", start):  # 007 is a name
        return column
    filled = pc.if_else(pc.equal(column, _EMPTY), _NULL, column)
    filled = pc.replace_substring(filled, ",", ".") if mark == "," and "," in start else filled
    for kind in (pa.float64(),) if "." in start else (pa.int64(), pa.float64()):
        with suppress(pa.ArrowInvalid):
            filled[:100].cast(kind)  # Arrow is slow to fail on a long column
            return filled.cast(kind)
    return column
