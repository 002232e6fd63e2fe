"""Reads the manual's pages, for the tests that run or check them."""

import re

from tests.helpers.support import ROOT

DOCS = ROOT / "docs"
_FENCED = re.compile(r"(?ms)^```(\w*)\n(.*?)^```\n")
_HEADING = re.compile(rf"{_FENCED.pattern}|^#+ ([^\n]+)\n")


def sections(page):
    """Each heading of a page under docs/, with the text up to the next heading of any level."""
    text = (DOCS / page).read_text()
    headings = [found for found in _HEADING.finditer(text) if found[3]]
    ends = [*(each.start() for each in headings[1:]), len(text)]
    return [(each[3], text[each.end() : end]) for each, end in zip(headings, ends, strict=True)]


def blocks(page, language, heading=None):
    """The code blocks in that language: those under one heading, or else all of the page's."""
    text = dict(sections(page))[heading] if heading else (DOCS / page).read_text()
    return [code for marked, code in _FENCED.findall(text) if marked == language]


def example(page, heading=None):
    """The first Python block under a heading, or else the one that the page opens with."""
    return blocks(page, "python", heading)[0]


def prose(page):
    """A page without its code blocks."""
    return _FENCED.sub("", (DOCS / page).read_text())
