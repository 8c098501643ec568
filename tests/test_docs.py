"""The manual's links and source paths lead somewhere, and it names every page and setting."""

import os
import re
from pathlib import Path

import pytest
from pydantic import BaseModel

from kvspan.core.settings import Settings

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
DOCS = sorted(ROOT.glob("docs/**/*.md"))
SOURCE_SUFFIXES = (".py", ".pyi", ".c", ".h", ".proto", ".js", ".css", ".html", ".md", ".toml")

each_page = pytest.mark.parametrize(
    "page", [README, *DOCS], ids=lambda page: str(page.relative_to(ROOT))
)


@pytest.fixture(scope="module")
def file_names():
    """The name of every file in the project, without its folder."""
    names = set()
    for _, folders, files in os.walk(ROOT):
        folders[:] = [name for name in folders if not name.startswith(".") and name != "build"]
        names.update(files)
    return names


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def code_words(text):
    """Return the words of a page's inline code and code blocks that could be paths."""
    fenced_or_inline = r"^```.*?^```|`[^`]+`"
    indented = r"^ {4}[^\n]+"
    code = re.findall(f"{fenced_or_inline}|{indented}", text, re.M | re.S)
    return [word.rstrip(".") for word in re.findall(r"[\w.*/~-]+", " ".join(code))]


def find_missing_paths(text, file_names):
    """Return the source paths in a page's code that match no file.

    A path with a folder starts at the project's root, and may be a glob. A bare file name may be
    in any folder.
    """
    top_folders = {path.name for path in ROOT.iterdir() if path.is_dir()} - {".venv", "build"}
    missing = []
    for word in code_words(text):
        folder, slash, _ = word.partition("/")
        is_source_file = Path(word).suffix in SOURCE_SUFFIXES
        if slash and (is_source_file or folder in top_folders):
            exists = bool(folder) and any(ROOT.glob(word))
        elif is_source_file:
            exists = any(Path(name).match(word) for name in file_names)
        else:
            continue
        if not exists:
            missing.append(word)
    return missing


@each_page
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


@each_page
def test_source_paths_exist(page, file_names):
    assert find_missing_paths(page.read_text(), file_names) == []


def test_a_stale_source_path_is_noticed(file_names):
    text = (
        "See `core/settings.py`, `settings.py`, `core/`, `tests/test_*.py` and `/v1/models`.\n"
        "But not `core/gone.py`, `gone.py`, `core/gone/` or `gone/settings.py`.\n"
        "```sh\npytest tests/test_gone*.py\n```\n\n"
        "    kvspan serve examples/gone.yaml\n"
    )
    assert find_missing_paths(text, file_names) == [
        "core/gone.py",
        "gone.py",
        "core/gone/",
        "gone/settings.py",
        "tests/test_gone*.py",
        "examples/gone.yaml",
    ]


def test_the_readme_lists_every_page():
    readme = README.read_text()
    paths = [str(page.relative_to(ROOT)) for page in DOCS]
    assert [path for path in paths if f"({path})" not in readme] == []


def test_every_setting_is_described():
    text = (ROOT / "docs" / "configuration.md").read_text()
    keys = set(Settings.model_fields)
    for field in Settings.model_fields.values():
        if isinstance(field.default, BaseModel):
            keys.update(type(field.default).model_fields)
    assert {key for key in keys if not re.search(rf"[`.]{key}[`.]", text)} == set()
