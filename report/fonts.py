"""The part of a TrueType font that a PDF embeds, cut out once for all figures.

Matplotlib cuts it for each file, which takes longer than drawing. This stands in for one of its private
functions, and where that has changed, figures only take longer.
"""

import io
import string
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import lru_cache, partial
from typing import Any

from matplotlib.font_manager import get_font

_USUAL_TEXT = string.ascii_letters + string.digits + string.punctuation + " −×…·αβ"


@contextmanager
def shared_subsets() -> Iterator[None]:
    """Within the block, a file whose text is all usual gets the subset for the whole of `_USUAL_TEXT`."""
    backend: Any = None
    with suppress(ImportError):
        from matplotlib.backends import _backend_pdf_ps as backend
    if not (hasattr(backend, "get_glyphs_subset") and hasattr(backend, "SubsetResults")):
        yield
        return
    cut = backend.get_glyphs_subset
    backend.get_glyphs_subset = partial(_subset, backend.SubsetResults, cut)
    try:
        yield
    finally:
        backend.get_glyphs_subset = cut


def _subset(result: Callable[..., Any], cut: Callable[..., Any], path: str, glyphs: Collection[int]) -> Any:
    with suppress(Exception):
        from fontTools.ttLib import TTFont  # type: ignore[import-untyped]

        data, new_indices = _usual_subset(cut, path)
        if all(glyph in new_indices for glyph in glyphs):
            return nullcontext(result(TTFont(io.BytesIO(data), recalcTimestamp=False), new_indices))
    return cut(path, glyphs)


@lru_cache(maxsize=8)
def _usual_subset(cut: Callable[..., Any], path: str) -> tuple[bytes, dict[int, int]]:
    """The font's bytes, and where each of its glyphs now is."""
    font, data = get_font(path), io.BytesIO()
    with cut(path, {font.get_char_index(ord(character)) for character in _USUAL_TEXT}) as subset:
        subset.font.save(data)
    return data.getvalue(), subset.glyph_index_map
