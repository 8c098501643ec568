"""The manual's links lead somewhere, and it names every setting."""

import re
from pathlib import Path

import pytest
from pydantic import BaseModel

from kvspan.core.settings import Settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


def test_every_setting_is_described():
    text = (ROOT / "docs" / "configuration.md").read_text()
    sections = [
        f.default for f in Settings.model_fields.values() if isinstance(f.default, BaseModel)
    ]
    keys = {key for kind in (Settings, *map(type, sections)) for key in kind.model_fields}
    assert {key for key in keys if not re.search(rf"[`.]{key}[`.]", text)} == set()
