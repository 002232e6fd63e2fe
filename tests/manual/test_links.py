"""Whatever points into the manual, or out of it to a file, points at something."""

import re

import pytest

from tests.helpers.manual import DOCS, prose, sections
from tests.helpers.support import ROOT

PAGES = sorted([ROOT / "README.md", ROOT / "CHANGELOG.md", *DOCS.rglob("*.md")])
CODE = [path for top in ("src", "examples", "benchmarks") for path in (ROOT / top).rglob("*.py")]


def anchors(page):
    """As GitHub makes them."""
    return {re.sub(r"[^\w -]", "", name.lower()).replace(" ", "-") for name, _ in sections(page)}


def links(page):
    """Each relative link's text, file and anchor."""
    for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        if "://" not in path:
            yield link, (page.parent / path).resolve() if path else page.resolve(), anchor


def exists(target, anchor):
    return target.exists() and (not anchor or anchor in anchors(target))


def broken_links(page):
    return [link for link, target, anchor in links(page) if not exists(target, anchor)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_to_a_file_and_a_heading(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# `A`'s part\n[a](#as-part) [b](gone.md) [c](page.md#comment)\n```sh\n# comment\n```\n"
    )
    assert broken_links(page) == ["gone.md", "page.md#comment"]


def test_the_index_lists_every_page():
    listed = {target for _, target, _ in links(DOCS / "README.md")}
    assert [p for p in PAGES if p.name != "README.md" and p.resolve() not in listed] == []


def test_every_page_that_the_code_names_exists():
    pattern = re.compile(r"\b(docs/[\w/-]+\.md)(?:#([\w-]+))?")
    named = {found for path in CODE for found in pattern.findall(path.read_text())}
    assert ("docs/reference.md", "") in named
    assert [(page, anchor) for page, anchor in named if not exists(ROOT / page, anchor)] == []


def test_pages_and_examples_import_no_private_name():
    private = re.compile(r"\bstepwire(?:\.\w+)*(?:\.| import (?:\w+, )*)_[a-z]")
    assert private.search("from stepwire.gym import BridgeEnv, _pool")
    shown = [*PAGES, *(ROOT / "examples").rglob("*.py")]
    shown.remove(DOCS / "architecture.md")
    assert [path for path in shown if private.search(path.read_text())] == []
