"""Whole columns of numbers as people write them: 12M, 18.9 M, 110,678,115, 3,05, 1.2 × 10^18."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..arrays import Floats, Mask
from ..errors import InputError
from .headers import FLOP_POWERS, PF_DAY, PF_DAYS, POWERS
from .table import RawTable, to_mask

MISSING = ("", "-", "--", "–", "—", "?", "na", "n/a", "#n/a", "<na>", "null", "none", "tbd")

_SUFFIXES = POWERS | FLOP_POWERS | dict.fromkeys(("", "pfdays", "flop", "flops"), 0)
_SUPERSCRIPTS = dict(zip("⁰¹²³⁴⁵⁶⁷⁸⁹", "0123456789", strict=True))
_NUMBER = (
    r"^['~≈]?(?P<digits>[+-]?[\d.,]*\d[.,]?)(?:(?:e|[x×*·]10(?:\^|\*\*))(?P<exponent>[+-]?\d{1,3}))?"
    r"(?P<suffix>[a-z]*?)(?:param(?:eter)?s?|tok(?:en)?s?|nats?|bpb)?$"
)
_GROUPED = r"[1-9]\d{{0,2}}(?:{0}\d{{2,3}})*{0}\d{{3}}"  # groups of two are Indian
_WITH_POINT = rf"^[+-]?(?:{_GROUPED.format(',')}|\d*)(?:\.\d*)?$"
_WITH_COMMA = rf"^[+-]?(?:{_GROUPED.format('[.]')}|\d*)(?:,\d*)?$"
_EITHER = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"


class Numbers(NamedTuple):
    values: Floats  # NaN where a cell holds no number
    missing: Mask  # blank, or a word for blank
    unreadable: Mask
    has_unit: Mask  # the cell names its own multiple, so the header's does not apply
    mark: str | None = None  # the decimal mark, where the cells show it


def read_numbers(raw: RawTable, name: str, mark: str | None = ".", small: bool = False) -> Numbers:
    """A column's numbers.

    1,234 and 1.234 are read as the other cells of the column are, and failing that with the table's
    decimal `mark`. In a column of `small` numbers, such as losses, both are a little over one.
    """
    column = raw.columns[name]
    never = np.zeros(len(column), bool)
    if column.type == pa.bool_():
        return Numbers(np.full(len(column), np.nan), never, ~never, never)
    if column.type != pa.string():
        return Numbers(_floats(column), raw.blank(name), never, never)
    if (mark != "," or small) and not column.null_count:
        with suppress(pa.ArrowInvalid):  # most columns need no trimming, and have no blank
            _floats(column[:100])  # Arrow is slow to fail on a long column
            return Numbers(_floats(column), never, never, never, "." if small else None)
    text, blank = raw.text(name), raw.blank(name)
    if mark != "," or small:
        with suppress(pa.ArrowInvalid):
            _floats(_without(text[:100], blank[:100]))
            return Numbers(_floats(_without(text, blank)), blank, never, never, "." if small else None)
    if (mark == "," or small) and not pc.any(pc.match_substring(text, ".")).as_py():
        with suppress(pa.ArrowInvalid):  # quick, where the decimal comma is the only oddity
            plain = pc.replace_substring(text, ",", ".")
            return Numbers(_floats(_without(plain, blank)), blank, never, never, ",")
    # Sizes and budgets repeat, so each distinct spelling is read once.
    encoded = text.dictionary_encode()
    values, missing, unreadable, has_unit, shown = _read_spellings(encoded.dictionary, name, mark, small)
    rows = encoded.indices.to_numpy()
    return Numbers(values[rows], missing[rows], unreadable[rows], has_unit[rows], shown)


def numeric_columns(raw: RawTable) -> set[str]:
    """The columns that hold more numbers than words, judged by a sample of each."""
    text = [name for name, column in raw.columns.items() if column.type == pa.string()]
    numeric = {name for name, column in raw.columns.items() if column.type not in (pa.string(), pa.bool_())}
    if not text or not len(raw):
        return numeric | set(text)
    # All at once, since a reading takes as long for fifty cells as for thousands.
    rows = pa.array(np.arange(0, len(raw), len(raw) // 50 + 1))
    samples = pa.concat_arrays([raw.columns[name].take(rows) for name in text])
    cells = pc.ascii_lower(samples)
    number, word = _matches(cells, r"^-?\d+(?:\.\d+)?(?:e[+-]?\d\d?)?$"), _matches(cells, "^[a-hj-mo-su-z]")
    if not (number | word | to_mask(pc.equal(cells, ""))).all():  # i, n and t may begin inf, nan and tbd
        read = read_numbers(RawTable(["all"], [samples]), "all", small=True)
        number, word = np.isfinite(read.values), read.unreadable
    surplus = (number.astype(int) - word).reshape(len(text), -1).sum(axis=1)
    return numeric | {name for name, more in zip(text, surplus, strict=True) if more >= 0}


def _read_spellings(cells: pa.Array, name: str, mark: str | None, small: bool) -> Numbers:
    text = _tidy(cells)
    missing = to_mask(pc.is_in(text, pa.array(MISSING)))
    nan, infinite = _matches(text, r"^[+-]?nan$"), _matches(text, r"^[+-]?(inf|infinity|∞)$")
    digits, exponent, suffix = (part.fill_null("") for part in pc.extract_regex(text, _NUMBER).flatten())
    place = pc.index_in(suffix, pa.array(list(_SUFFIXES)))
    known = to_mask(place.is_valid()) & to_mask(pc.not_equal(digits, ""))
    has_unit = to_mask(pc.not_equal(suffix, ""))
    has_exponent = to_mask(pc.not_equal(exponent, ""))

    comma, shown = _decimal_commas(digits, known, has_exponent | small, mark, name)
    known &= np.where(comma, _matches(digits, _WITH_COMMA), _matches(digits, _WITH_POINT))
    as_comma = pc.replace_substring(pc.replace_substring(digits, ".", ""), ",", ".")
    plain = pc.if_else(comma, as_comma, pc.replace_substring(digits, ",", ""))
    # The multiple goes into the exponent, as multiplying would round: 802.8K is exactly 802800.
    power = np.array(list(_SUFFIXES.values()))[place.fill_null(0).to_numpy()]
    power += np.nan_to_num(_floats(_without(exponent, ~has_exponent))).astype(int)
    spelled = pc.binary_join_element_wise(plain, pa.array(power).cast("string"), "e")
    values = _floats(_without(spelled, ~known))
    values[to_mask(pc.equal(suffix, "pfdays"))] *= PF_DAY
    values[infinite] = np.inf
    return Numbers(values, missing, ~(known | missing | nan | infinite), has_unit, shown)


def _tidy(text: pa.Array) -> pa.Array:
    """Lower case, with spaces and apostrophes between digits gone and typeset exponents made plain."""
    text = pc.utf8_lower(text)
    if not pc.any(pc.match_substring_regex(text, r"[^\w.,+-]|day|_")).as_py():
        return text
    text = pc.replace_substring_regex(text, "10([⁰¹²³⁴⁵⁶⁷⁸⁹])", r"10^\1")
    for raised, digit in (_SUPERSCRIPTS | {"−": "-"}).items():
        text = pc.replace_substring(text, raised, digit)
    text = pc.utf8_lower(pc.utf8_normalize(text, "NFKC"))
    for pattern, replacement in (
        # Emphasis in Markdown, HTML or LaTeX, footnote marks, and the spread after a mean.
        (r"^(?:[*_`$]|<(?:b|strong)>|\\\w+\{)+|(?:[*_`$†‡}]|</\w+>)+$", ""),
        (r"(\d)[*_`$}\s]*(?:±|\+/-|\\pm)\s*[\d.,]+$", r"\1"),
        (PF_DAYS, "pfdays"),
        (r"[\s\pZ_'’](\d{3})", r"\1"),
        (r"[\s\pZ]+(\D)|([^\d.,])[\s\pZ]+", r"\1\2"),  # "3 4" keeps its space, and stays unreadable
        (r"[\s\pZ]+10(\^|\*\*)", r"10\1"),
        (r"^10(\^|\*\*)", "1e"),
    ):
        text = pc.replace_substring_regex(text, pattern, replacement)
    return text


def _decimal_commas(
    digits: pa.Array, known: Mask, fractional: Mask, mark: str | None, name: str
) -> tuple[Mask, str | None]:
    """Which cells have a comma for their decimal mark, and the column's mark if it shows one."""
    point, comma = _matches(digits, _WITH_POINT) & known, _matches(digits, _WITH_COMMA) & known
    either = _matches(digits, _EITHER) & known
    has_comma = to_mask(pc.match_substring(digits, ","))
    point &= ~(either & fractional & has_comma)
    comma &= ~(either & fractional & ~has_comma)
    either &= ~fractional
    shows_point, shows_comma = (point & ~comma).any(), (comma & ~point).any()
    if shows_point and shows_comma and either.any():
        value = digits[int(either.argmax())].as_py()
        raise InputError(
            f"Column {name!r} mixes decimal points and decimal commas, so {value!r} could be read two ways. "
            "Write the column one way."
        )
    shown = None if shows_point == shows_comma else "," if shows_comma else "."
    return np.where(either, (shown or mark) == ",", comma & ~point), shown


def _matches(text: pa.Array, pattern: str) -> Mask:
    return to_mask(pc.match_substring_regex(text, pattern))


def _without(text: pa.Array, unwanted: Mask) -> pa.Array:
    return pc.if_else(unwanted, None, text) if unwanted.any() else text


def _floats(column: pa.Array) -> Floats:
    return np.array(column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))
