"""The manual's pages, and the code that they hold."""

import re
from pathlib import Path
from textwrap import dedent
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    language: str
    text: str
    line: int


def name_of(path):
    return path.name


def blocks(page):
    text = page.read_text()
    return [Block(m[1], dedent(m[2]), text.count("\n", 0, m.start(2))) for m in FENCE.finditer(text)]


def prose(page):
    return FENCE.sub("", page.read_text())


def spans(page):
    """The code within its sentences and tables."""
    return re.findall(r"`([^`]+)`", prose(page))
