import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from isoflop.core import InputError
from isoflop.core.raw.table import RawTable, read_numbers


def numbers(*cells, **options):
    return read_numbers(RawTable(["x"], [pa.array(cells, pa.string())]), "x", **options)


SPELLINGS = {
    "12M": 12e6,
    "**3.5**": 3.5,
    "3.5 ± 0.1": 3.5,
    "802.8K": 802_800,
    "125m": 125e6,
    "1.4T": 1.4e12,
    "18.9 M": 18.9e6,
    "1,3B": 1.3e9,
    "7 billion": 7e9,
    "~70B": 70e9,
    "300B tokens": 300e9,
    "110,678,115": 110_678_115,
    "110.678.115": 110_678_115,
    "110\u202f678\xa0115": 110_678_115,
    "110'678'115": 110_678_115,
    "110_678_115": 110_678_115,
    "11,06,78,115": 110_678_115,
    "1,234.5": 1234.5,
    "1.234,5": 1234.5,
    "4.47E+16": 4.47e16,
    "4,470E+16": 4.47e16,
    "5.76e23": 5.76e23,
    "576000000000000000000000": 5.76e23,
    "5.76 × 10^23": 5.76e23,
    "5.76×10²³": 5.76e23,
    "10^18": 1e18,
    "3 PFLOPs": 3e15,
    "1e18 FLOPs": 1e18,
    "2 PF-days": 1.728e20,
    "１２": 12,
    "−2": -2,
    ".5": 0.5,
    "-Infinity": np.inf,
}


@pytest.mark.parametrize("text", SPELLINGS)
def test_numbers_are_what_they_say(text):
    assert numbers(text, "1K").values[0] == SPELLINGS[text]


@pytest.mark.parametrize(
    "text", ["3 4", "1.2.3", "1,2,3", "12Q", "5%", "#DIV/0!", "<3", "2024-03-01", "M", "± 1"]
)
def test_other_text_is_never_taken_for_a_number(text):
    read = numbers(text, "1")
    assert read.unreadable.tolist() == [True, False]
    assert np.isnan(read.values[0])


def test_blanks_are_told_from_nan():
    read = numbers("", "n/a", "—", "NaN", "1M")
    assert read.missing.tolist() == [True, True, True, False, False]
    assert not read.unreadable.any()


def test_three_digits_after_a_mark_follow_their_column_then_their_table():
    assert numbers("802,816", "1,200,000", mark=",").values[0] == 802_816
    assert numbers("802,816", "1,5").values[0] == 802.816
    assert numbers("802,816").values[0] == 802_816
    assert numbers("802.816", mark=",").values[0] == 802_816
    assert numbers("802,816", mark=",").values[0] == 802.816
    assert numbers("3,125", "2.875", small=True).values.tolist() == [3.125, 2.875]


def test_a_column_written_both_ways_is_refused_where_that_matters():
    assert numbers("1.5", "2,5").values.tolist() == [1.5, 2.5]
    with pytest.raises(InputError, match="'1,250' could be read two ways"):
        numbers("1.5", "2,5", "1,250")


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.floats(1e-3, 1e26), min_size=1, max_size=6),
    st.sampled_from(["{!r}", "{:,.2f}", "{:.5E}"]),
    st.booleans(),
)
def test_formatted_floats_read_back_in_either_convention(values, style, european):
    cells = [style.format(value) for value in values]
    expected = [float(cell.replace(",", "")) for cell in cells]
    if european:
        cells = [cell.translate(str.maketrans(".,", ",.")) for cell in cells]
    assert numbers(*cells, mark="," if european else ".").values.tolist() == expected


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.text("0123456789.,eE+- MBx^_'", max_size=9) | st.text(max_size=5))
def test_any_cell_is_a_number_or_is_not(text):
    read = numbers(text)
    assert not (np.isfinite(read.values[0]) and (read.unreadable[0] or read.missing[0]))
