import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from isoflop.core.files import decode


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.sampled_from(["loss", "×1e3", "é", "µP", "–", "€", "10²³", "3.5", "“x”", "\n"])))
@example(["run", "loss€"])
def test_short_files_read_alike_in_every_encoding(encoding, cells):
    text = ";".join(cells)
    assert decode(text.encode(encoding)) == text


def test_any_bytes_give_some_text():
    assert len(decode(bytes(range(256)))) == 256
