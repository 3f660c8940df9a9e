"""What one file holds: the logs of runs, or a table of some other kind."""

import hashlib
import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

from ..errors import InputError, option
from ..files import decode
from ..raw import records
from ..raw.delimited import read_delimited
from ..raw.files import JSON_SUFFIXES, SUFFIXES, is_json, naming_the_file, open_file, suffix_of, tidied
from ..raw.header_row import HEADER_WITHIN, header_score
from ..raw.headers import HELD_OUT, STEP, TRAINING, says
from ..raw.numbers import read_numbers
from ..raw.table import RawTable
from .exports import read_chart
from .huggingface import as_the_trainer_means, is_state, read_state
from .log import STATED_LOSS, Hints, Log
from .printed import read_printed
from .records import read_record
from .restarts import merge, retries
from .rows import read_rows
from .settings import Settings, flatten

# From the most exact to the least.
Medium: TypeAlias = Literal[
    "study", "Trainer state", "TensorBoard events", "table", "charts", "printed lines"
]

RESULT_FILE = "result.json"
RECORD = "record"  # begins the label of a run that is one of a JSON file's records
_A_PRINTED_LOSS = re.compile(r"(?i)loss['\"]?[:= ]+['\"]?\d+\.\d{2}")
_LAST_NUMBER = re.compile(r"\d+(?:\.(\d*))?$")
_LIMITS = {"params": 1e15, "tokens": 1e18, "flops": 1e32}


@dataclass(frozen=True, kw_only=True)
class Part:
    """One run's log, or a table."""

    content: Log | RawTable
    medium: Medium = "table"
    path: Path | None = None  # a file; or the folder of a study, of a Trainer or of events
    sha256: str | None = None
    label: str = ""  # among several runs in its file
    attempts: int = 1
    settings: Settings = field(default_factory=dict)  # beside a table of one row

    @property
    def log(self) -> Log | None:
        return self.content if isinstance(self.content, Log) else None

    @property
    def is_file(self) -> bool:
        """Whether its run is named by a file, as those of a Trainer, of events and of a study are not."""
        return self.medium in ("table", "printed lines")

    def run_name(self, name: str) -> str:
        """Given the name of its file or folder."""
        return f"{name} {self.label}".strip()


def joint_digest(parts: Iterable[Part]) -> str:
    return hashlib.sha256("".join(part.sha256 or "" for part in parts).encode()).hexdigest()


def most_exact_first(parts: Iterable[Part]) -> list[Part]:
    return sorted(parts, key=lambda part: get_args(Medium).index(part.medium))


def read_file(path: Path, hints: Hints, one_run: bool = False) -> list[Part]:
    """With `one_run`, all that the file holds is known to be of one run."""
    with naming_the_file(path):
        content, sha256 = open_file(path, hints.named)
        if isinstance(content, RawTable):
            parts = [_table(content, path, hints, one_run)]
        else:
            whole = _without_half_a_line(content)
            parts = _text(whole, path, hints, one_run)
            if whole is not content and not any(part.log for part in parts):
                parts = _text(content, path, hints, one_run)
    return [replace(part, path=path, sha256=sha256) for part in parts]


def _without_half_a_line(text: str) -> str:
    """A killed run may leave its last line cut short, in a number that is longer in the lines above."""
    if not text[-1:].isdecimal() and not text.endswith("."):
        return text
    *above, last = text[-20_000:].splitlines()
    shape = re.sub(r"[\d.]+", "", last)
    alike = [line for line in above if re.sub(r"[\d.]+", "", line) == shape]
    decimals = [len(found[1] or "") for line in (*alike, last) if (found := _LAST_NUMBER.search(line))]
    if len(decimals) < 3:
        return text
    usual = min(decimals[:-1]) if decimals[-1] else sorted(decimals)[len(decimals) // 2]
    is_cut = decimals[-1] <= 1 and usual >= 3
    return text.removesuffix(last) if is_cut else text


def _text(text: str, path: Path, hints: Hints, one_run: bool) -> list[Part]:
    if is_json(text, path):
        try:
            value = records.parse_json(text)
        except InputError:
            # A run that was killed leaves half a line, and one that prints JSON prints other lines too.
            if suffix_of(path.name) != ".json" and (logs := _printed(text, hints, one_run)):
                return logs
            if suffix_of(path.name) in JSON_SUFFIXES or not _A_PRINTED_LOSS.search(text[:2000]):
                raise
        else:
            return _json(value, path, hints, one_run)
    logs = [] if _has_header(text, hints) else _printed(text, hints, one_run)
    is_table = suffix_of(path.name) in SUFFIXES
    if logs and (not is_table or any(part.log and part.log.has_loss for part in logs)):
        return [replace(x, content=_named_by_file(x.log, path, hints)) for x in logs if x.log]
    raw = records.read_pairs(text) or read_delimited(text, hints.named)
    if printed := next((name for name in raw.names if _A_PRINTED_LOSS.search(name)), None):
        example = option("log_pattern", "epoch {step} * loss {val_loss}")
        raise InputError(
            f"its lines give a loss, as in {printed[:60]!r}, and no step. Show where the numbers stand, "
            f"as in {example}."
        )
    return [_table(raw, path, hints, one_run)]


def _has_header(text: str, hints: Hints) -> bool:
    """Whether a line near the top names columns, and the next has as many cells and no such names."""
    lines = [line[:2000] for line in text[:50_000].splitlines()[:HEADER_WITHIN] if re.search(r"\w", line)]
    for line, below in pairwise(lines):
        names, cells = (re.split(r"[,;\t|]", x) for x in (line, below))
        steps = [name.strip().casefold() for name in names if says(name, STEP)]
        is_header = header_score(names, [*hints.named, *steps]) >= 2 and not re.search(r"[:= ]\d", line)
        if is_header and len(cells) == len(names):
            return True
    return False


def _printed(text: str, hints: Hints, one_run: bool) -> list[Part]:
    runs: list[list[Log]] = []
    for log in read_printed(text, hints, one_run):
        if runs and (one_run or retries(log, runs[-1][-1])):
            runs[-1].append(log)
        else:
            runs.append([log])
    return [
        Part(
            content=merge(logs),
            medium="printed lines",
            label=f"#{place}" * (len(runs) > 1),
            attempts=len(logs),
        )
        for place, logs in enumerate(runs, 1)
        if one_run or logs[-1].has_loss
    ]


def _json(value: Any, path: Path, hints: Hints, one_run: bool) -> list[Part]:
    if is_state(value):
        return [Part(content=read_state(value, path.parent), medium="Trainer state")]
    if isinstance(value, dict) and (log := read_record(value, hints)):
        return [Part(content=log)]
    found = records.find_records(value, hints.named)
    if isinstance(found, RawTable):
        return [_table(found, path, hints, one_run)]
    nested = [any(isinstance(item, list | dict) for item in record.values()) for record in found[:100]]
    if not any(is_nested and read_record(x, hints) for x, is_nested in zip(found, nested, strict=False)):
        return [_table(records.records_table(found), path, hints, one_run)]
    return [
        Part(content=read_record(record, hints) or records.records_table([record]), label=f"{RECORD} {place}")
        for place, record in enumerate(found, 1)
    ]


def _table(raw: RawTable, path: Path, hints: Hints, one_run: bool) -> Part:
    raw = tidied(raw)
    if len(raw) < 2 or read_chart(raw, path.name, hints.named):
        return Part(content=raw)
    log = read_rows(raw, hints, one_run)
    if log is None:
        return Part(content=raw)
    return Part(content=_named_by_file(as_the_trainer_means(log), path, hints))


def _named_by_file(log: Log, path: Path, hints: Hints) -> Log:
    """The `loss` in val.csv is held out."""
    stem = path.name.partition(".")[0]
    if not says(stem, f"^{HELD_OUT}(?: logs?| metrics| results?| loss(?:es)?)?$") or hints.losses:
        return log

    def named(name: str) -> str:
        return f"val/{name}" if log.is_loss(name) and not says(name, f"{HELD_OUT}|{TRAINING}") else name

    series = {named(name): x for name, x in log.series.items()}
    return replace(log, series=series, summary={named(name): x for name, x in log.summary.items()})


def as_summary(part: Part, hints: Hints) -> Log | None:
    """A table of one row, as what a run stated at its end."""
    raw = part.content
    if not isinstance(raw, RawTable) or len(raw) != 1 or not part.path:
        return None
    if part.path.name == RESULT_FILE:
        return Log(summary=read_result(part.path))
    numbers = {name: read_numbers(raw, name) for name in raw.names if not name.startswith("_")}
    summary = {name: float(x.values[0]) for name, x in numbers.items() if not (x.missing | x.unreadable)[0]}
    settings = flatten({name: raw.cell(name, 0) for name in numbers.keys() - summary.keys()})
    log = Log(summary=summary, settings=settings, named_losses=hints.losses)
    return _named_by_file(as_the_trainer_means(log), part.path, hints)


def is_count(value: float) -> bool:
    """Whether it could be any run's parameters, tokens or FLOPs."""
    return 1 <= value < max(_LIMITS.values())


def read_result(path: Path) -> dict[str, float]:
    """The numbers in a result.json. Its loss and counts must be what their names say."""
    try:
        stated = json.loads(decode(path.read_bytes()))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON ({error}).") from None
    if not isinstance(stated, dict):
        raise InputError(f'{path} is not a JSON object, such as {{"loss": 2.9}}.')
    numbers = {name: value for name, value in flatten(stated).items() if not isinstance(value, str)}
    for name in ("loss", *_LIMITS):
        if stated.get(name) is None:
            continue
        value = numbers.get(name)
        sound = value is not None and (name == "loss" or 1 <= value <= _LIMITS[name])
        if not sound and not (name == "flops" and value == 0):  # which stands for "not counted"
            what = "a number" if name == "loss" else f"a count from 1 to {_LIMITS[name]:.0e}"
            raise InputError(f"{path} gives {json.dumps(stated[name])[:40]} for {name}, which is not {what}.")
    if "loss" in stated:
        numbers[STATED_LOSS] = numbers.pop("loss", math.nan)  # many writers spell NaN as null
    return numbers
