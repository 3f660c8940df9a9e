"""What the other columns are: tuned settings, labels, other settings, or bookkeeping."""

from dataclasses import dataclass

from ...raw.headers import DATE, SCORE, SEED, STEP, read_header, says
from ...raw.numbers import numeric_columns
from ...study_format import KINDS, is_study
from ..reading import Reading

TUNED = (
    r"(?:max|peak|base|min)?lr|learning ?rate|eta|g?bs|bsz|batch(?:size)?|wd|weight ?decay|warm ?up|"
    r"beta ?[12]|momentum|dropout|eps|epsilon|clip|init (?:std|scale)"
)
_MEASURED = "time|seconds|sec|ms|loss|norm|eval|val|per second"
# Losses on different data are not even in the same unit.
DATA = (
    r"^(?:\w+ )?(?:data|dataset|corpus|tokenizer|tokeniser|task|split|language|sheet|digits)"
    r"(?: name| type| mix| path| dir| file| version)?$|tokeni[sz]er"
)
RECIPES = (
    r"^(?:\w+ )?(?:experiment|exp|arch|architecture|family|variant|method|optimizer|optimiser|recipe|study|"
    r"series|model|(?:model|router) type|experts)(?: name| id)?$"
)
# Where, when and by whom a run was made.
_BOOKKEEPING = (
    r"host\w*|node\w*|gpu\w*|devices?|machine|cluster|date|time\w*|created|updated|started|notes?|comments?|"
    r"user|owner|author|path|dir|url|colou?r|commit|status|state|tags?|id|name|trunk"
)
_RESULTS = rf"{_MEASURED}|{SCORE}|\w*time|hours|minutes|duration|elapsed|mfu|throughput|mem|memory|score|cost"


@dataclass(frozen=True)
class Settings:
    tuned: list[str]  # numbers that are searched over: the learning rate, the batch size
    labels: list[str]  # names of what was trained, or on what
    numbers: list[str]  # any other number that may have been set rather than measured
    text: list[str]  # every column of words, bookkeeping included


def _is_bookkeeping(reading: Reading, name: str) -> bool:
    return says(name, f"{_BOOKKEEPING}|size|shape") or any(
        DATE.match(cell) for cell in reading.raw.text(name)[:3].to_pylist()
    )


def find_settings(reading: Reading) -> Settings:
    numeric = numeric_columns(reading.raw)
    kinds = KINDS if is_study(reading.raw.names) else ["digits"]
    found = Settings([], [], [], [])
    for name in reading.other_columns():
        if says(name, SEED) or says(name, STEP):
            continue
        if name not in numeric:
            found.text.append(name)
            if says(name, f"{DATA}|{RECIPES}") or not _is_bookkeeping(reading, name):
                found.labels.append(name)
        elif says(name, TUNED) and not says(name, _MEASURED):
            found.tuned.append(name)
        elif name in kinds or says(name, RECIPES):
            found.labels.append(name)
        elif not says(name, f"{_BOOKKEEPING}|{_RESULTS}") and read_header(name).role not in ("loss", "flops"):
            found.numbers.append(name)
    return found
